"""The samples that data/trainer_dumps.tar.xz holds in each trainer's layout."""

import json
import lzma
from dataclasses import replace
from pathlib import Path

import torch

import replay


def dumped_samples():
    """Three of Granite's rollouts, cut short. The first has a tool's output in it."""
    with lzma.open(Path(__file__).parents[2] / "data" / "granite_rollouts.jsonl.xz") as file:
        records = [json.loads(next(file)) for _ in range(2)]
    first, second = (replay.decode(record["response"], request=record["request"]) for record in records)
    samples = []
    for number, (each, length) in enumerate([(first[0], 9), (first[1], 4), (second[0], 6)]):
        each, actions = each.truncate(each.prompt_length + length), torch.arange(length) != 6
        rows = each.support.ids.split(each.support.counts.tolist())
        support = replay.Support.from_rows([row.tolist() * int(act) for row, act in zip(rows, actions, strict=True)])
        fields = {"logprobs": each.logprobs * actions, "action_mask": actions, "support": support}
        samples.append(replace(each, **fields, reward=float(number), group=number // 2))
    return samples
