"""The shipped Granite rollouts, and longer ones made from their tokens. Needs no tokenizer and no optional package."""

import base64
import io
import json
import lzma
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from replay.rollouts import Experience, Sampling, Support

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROLLOUTS = Path(__file__).parents[1] / "data" / "granite_rollouts.jsonl.xz"
GROUP_SIZE, EXPERTS = 4, 32
# What `trainers.maths:correct` gives each group's completions. It needs the tokenizer, which needs the network.
_REWARDS = "1000 0010 1111 1100 0101 0000 0010 0011 0100 1101 0000 1000 0001 0000 0000 1101"


def experiences(layers: int | None = None) -> list[Experience]:
    """All 64, with their rewards and the routes of the first `layers` layers."""
    with lzma.open(ROLLOUTS) as lines:
        records = [json.loads(line) for line in lines]
    return [
        Experience(
            tokens=record["request"]["token_ids"] + choice["token_ids"],
            prompt_length=len(record["request"]["token_ids"]),
            logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
            routed_experts=np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))[:, :layers],
            support=Support.from_rows(choice["sampling_mask"]),
            sampling=Sampling(1.0, top_k=50, top_p=0.95),
            logprob_kind="processed",
            reward=float(reward),
            group=group,
            info={"answer": record["answer"]},
        )
        for group, (record, rewards) in enumerate(zip(records, _REWARDS.split(), strict=True))
        for choice, reward in zip(record["response"]["choices"], rewards, strict=True)
    ]


def long_experiences(count: int, median: int) -> list[Experience]:
    """The real prompts, each followed by tokens drawn from the real completions with their supports and routes.

    Lengths are log-normal, cut off at twice the median as a sampler's limit would. Every sequence has an advantage.
    """
    real, random = experiences(), np.random.default_rng(0)
    # A completion's last token was never an input, and so has no routes.
    tokens = torch.cat([each.tokens[each.prompt_length : -1] for each in real])
    logprobs = torch.cat([each.logprobs[:-1] for each in real])
    routes = torch.cat([each.routed_experts[each.prompt_length :] for each in real])
    supports = [row for each in real for row in each.support.ids.split(each.support.counts.tolist())[:-1]]
    quantiles = torch.special.ndtri((torch.arange(count) + 0.5) / count)
    lengths = random.permutation((median * (0.5 * quantiles).exp()).clamp(max=2 * median).long().numpy())
    made = []
    for number, (each, length) in enumerate(zip(real[:count], lengths, strict=True)):
        drawn, prompt = torch.from_numpy(random.integers(len(tokens), size=length)), slice(each.prompt_length)
        made.append(
            replace(
                each,
                tokens=torch.cat([each.tokens[prompt], tokens[drawn]]),
                logprobs=logprobs[drawn],
                routed_experts=torch.cat([each.routed_experts[prompt], routes[drawn[:-1]]]),
                support=Support.from_rows([supports[index] for index in drawn.tolist()]),
                action_mask=None,
                reward=float(number % 2),
            )
        )
    return made


def fitted(rollouts: list[Experience], config: Any) -> list[Experience]:
    """The same rollouts for a model with fewer layers, a smaller vocabulary or a multiple of Granite's experts."""
    used = torch.cat([ids for each in rollouts for ids in (each.tokens, each.support.ids.long())]).unique()
    spread = (getattr(config, "num_experts", None) or config.num_local_experts) // EXPERTS

    def renumbered(ids: torch.Tensor) -> torch.Tensor:
        return ids if used[-1] < config.vocab_size else torch.searchsorted(used, ids.long())

    def routes(each: Experience) -> torch.Tensor:
        return each.routed_experts[:, : config.num_hidden_layers] * spread + each.tokens[:-1, None, None] % spread

    return [
        replace(
            each,
            tokens=renumbered(each.tokens),
            routed_experts=routes(each),
            support=Support(renumbered(each.support.ids), each.support.counts),
        )
        for each in rollouts
    ]
