"""`from_tensors`, against experiences that the tests lay out as trainers do."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import replay
from replay import Experience, ReplayError, ReplayWarning, Sampling, Support

JUNK = 7
SAMPLING = Sampling(0.7, top_k=3)


def sequences(layers=3, top_k=2):
    """Each has a tool's output in it if it is long enough."""
    made = []
    for number, (prompt, completion) in enumerate([(2, 6), (5, 1), (1, 4)]):
        tokens, actions = torch.randperm(90)[: prompt + completion] + 8, torch.arange(completion) != 2
        rows = [
            [token, 99][: 2 * action] for token, action in zip(tokens[prompt:].tolist(), actions.tolist(), strict=True)
        ]
        made.append(
            Experience(
                tokens=tokens,
                prompt_length=prompt,
                logprobs=-torch.rand(completion) * actions,
                action_mask=actions,
                routed_experts=torch.rand(len(tokens) - 1, layers, 8).argsort()[..., :top_k],
                support=Support.from_rows(rows),
                sampling=SAMPLING,
                logprob_kind="processed",
                reward=float(number),
                group=f"uid-{number // 2}",
            )
        )
    return made


def per_token(each):
    """Index t describes token t, and junk stands wherever nothing is to be read."""
    before = each.prompt_length, 0
    support = torch.full((len(each.tokens), 3), -1)
    support[:, 0] = JUNK
    support[each.prompt_length :][each.action_mask, :2] = each.support.ids.view(-1, 2).long()
    return {
        "input_ids": each.tokens,
        "completion_mask": F.pad(each.action_mask.long(), before),
        "logprobs": F.pad(each.logprobs.masked_fill(~each.action_mask, torch.nan), before, value=JUNK),
        "attention_mask": torch.ones_like(each.tokens),
        "routed_experts": F.pad(each.routed_experts, (0, 0, 0, 0, 0, 1), value=JUNK),
        "support": support,
    }


def labels(experiences):
    groups = np.array([each.group for each in experiences], dtype=object)
    rewards = torch.tensor([each.reward for each in experiences])
    return {"rewards": rewards, "groups": groups, "sampling": SAMPLING, "logprob_kind": "processed"}


def padded(experiences, side="right", width=12):
    tensors = {}
    for row, each in enumerate(experiences):
        length, prompt = len(each.tokens), each.prompt_length
        start = {"right": 0, "left": width - length, "both": 5 - prompt, "between": 0}[side]
        slots = start + torch.arange(length)
        slots[prompt:] += 5 - prompt if side == "between" else 0
        for name, values in per_token(each).items():
            shape, fill = (len(experiences), width, *values.shape[1:]), 0 if name.endswith("mask") else JUNK
            tensors.setdefault(name, values.new_full(shape, fill))[row, slots] = values
    return tensors | labels(experiences)


def packed(experiences, tail=0):
    parts = [per_token(each) for each in experiences]
    tensors = {name: torch.cat([part[name] for part in parts]) for name in parts[0] if name != "attention_mask"}
    tensors = {name: torch.cat([each, each.new_zeros(tail, *each.shape[1:])]) for name, each in tensors.items()}
    offsets = torch.tensor([0, *(len(each.tokens) for each in experiences)]).cumsum(0).int()
    return tensors | labels(experiences) | {"cu_seqlens": offsets}


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        for name in ("tokens", "logprobs", "action_mask", "routed_experts"):
            torch.testing.assert_close(getattr(got, name), getattr(wanted, name), rtol=0, atol=0)
        for name in ("prompt_length", "sampling", "logprob_kind", "reward", "group"):
            assert getattr(got, name) == getattr(wanted, name), name
        assert (got.support is None) == (wanted.support is None)
        if wanted.support is not None:
            assert got.support.ids.equal(wanted.support.ids) and got.support.counts.equal(wanted.support.counts)


@pytest.mark.parametrize("rows", [12, 11])
@pytest.mark.parametrize("side", ["right", "left", "both", "between"])
def test_padding_may_lie_anywhere(side, rows):
    tensors = padded(expected := sequences(), side)
    tensors["routed_experts"] = tensors["routed_experts"][:, :rows]
    assert_same(replay.from_tensors(**tensors), expected)


def test_without_an_attention_mask_a_row_ends_at_its_last_sampled_token_and_left_padding_warns():
    assert_same(replay.from_tensors(**padded(expected := sequences()) | {"attention_mask": None}), expected)
    with pytest.warns(ReplayWarning, match="pass attention_mask"):
        replay.from_tensors(**padded(expected, "left") | {"attention_mask": None, "routed_experts": None})


@pytest.mark.parametrize("tail", [0, 3])
@pytest.mark.parametrize("rows", ["all", "all but the last", "all but each sequence's last", "with a batch axis"])
def test_packed_sequences(rows, tail):
    tensors = packed(expected := sequences(), tail)
    if rows == "all but the last":
        tensors["routed_experts"] = tensors["routed_experts"][:-1]
    elif rows == "all but each sequence's last":
        tensors["routed_experts"] = torch.cat([each.routed_experts for each in expected])
    elif rows == "with a batch axis":
        tensors |= {name: tensors[name][None] for name in per_token(expected[0]) if name in tensors}
    assert_same(replay.from_tensors(**tensors), expected)


def test_arrays_lists_and_narrow_types_are_taken_and_nothing_is_shared():
    tensors = padded(expected := sequences())
    converted = {name: value.tolist() if torch.is_tensor(value) else value for name, value in tensors.items()}
    assert_same(replay.from_tensors(**converted), expected)
    tensors |= {
        "routed_experts": tensors["routed_experts"].numpy().astype(np.uint8),
        "groups": ["uid-0"] * 2 + ["uid-1"],
    }
    experiences = replay.from_tensors(**tensors | {"logprobs": tensors["logprobs"].clone().requires_grad_()})
    for name in per_token(expected[0]):
        tensors[name][:] = 0
    assert_same(experiences, expected)


@pytest.mark.parametrize(("layers", "top_k", "kept"), [(3, 2, -1), (8, 1, -1), (2, 1, 0)])
def test_a_row_of_zeros_is_filler_unless_it_could_be_a_route(layers, top_k, kept, recwarn):
    tensors = padded(sequences(layers, top_k))
    tensors["routed_experts"] = tensors["routed_experts"].to(torch.uint8)
    tensors["routed_experts"][0, 3] = 0
    assert replay.from_tensors(**tensors)[0].routed_experts[3].unique().tolist() == [kept]
    assert ["all zeros" in str(each.message) for each in recwarn] == [True] * (kept == -1)


def test_a_sequence_with_nothing_sampled_keeps_its_place_and_an_empty_one_is_left_out():
    tensors = packed(expected := sequences(), tail=3)
    end = int(tensors["cu_seqlens"][-1])
    tensors |= {
        "cu_seqlens": [*tensors["cu_seqlens"].tolist(), end, end + 3],
        "rewards": [0, 1, 2, 3, 4],
        "groups": None,
    }
    *real, padding = replay.from_tensors(**tensors)
    assert_same(real, [replace(each, group=None) for each in expected])
    assert (padding.reward, padding.prompt_length, padding.completion_length) == (4, 3, 0)


def test_the_kind_of_logprob_is_only_assumed_where_all_kinds_agree():
    tensors = [[1, 2]], [[0, 1]], [[0, -1.0]]
    kinds = [replay.from_tensors(*tensors, sampling=each)[0].logprob_kind for each in (Sampling(), SAMPLING, None)]
    assert kinds == ["processed", None, None]


def test_the_trainers_logprobs_survive_saving(tmp_path):
    tensors = padded(expected := sequences(), "both")
    replay.save(replay.from_tensors(**tensors, trainer_logprobs=2 * tensors["logprobs"]), tmp_path)
    for got, wanted in zip(replay.load(tmp_path), expected, strict=True):
        assert got.info["trainer_logprobs"] == (2 * wanted.logprobs).tolist()
        assert got.truncate(got.prompt_length + 1).info["trainer_logprobs"] == got.info["trainer_logprobs"][:1]


@pytest.mark.parametrize(
    ("layout", "name", "change", "message"),
    [
        (padded, "logprobs", lambda x: x[:, 1:], r"logprobs has shape \[3, 11\].*pad on the left"),
        (padded, "logprobs", torch.neg, "Sequence 0: .*above 0"),
        (padded, "input_ids", torch.flatten, "with cu_seqlens"),
        (padded, "input_ids", torch.Tensor.float, "must hold integers"),
        (padded, "completion_mask", lambda x: x.roll(-1, 1), "Sequence 2: .*"),
        (padded, "completion_mask", lambda x: x.roll(1, 1), "Sequence 0: completion_mask marks slot 8"),
        (padded, "completion_mask", lambda x: 2 * x, "only 0 and 1"),
        (padded, "routed_experts", lambda x: x[:, 2:], "12 or 11"),
        (padded, "routed_experts", lambda x: x.long() + 2**16, "Sequence 0: .*names expert"),
        (padded, "rewards", lambda x: x[:2], "each of the 3 sequences"),
        (padded, "sampling", lambda x: {"temperature": 1}, "replay.Sampling"),
        (packed, "cu_seqlens", torch.diff, "must rise from 0"),
        (packed, "cu_seqlens", lambda x: 2 * x, "must rise from 0"),
        (packed, "cu_seqlens", lambda x: x[:-1], "marks tokens after that"),
        (packed, "completion_mask", lambda x: x.roll(-1), "Sequence 2: Its first token is marked"),
        (packed, "routed_experts", lambda x: x[:-2], "16 rows without"),
        (packed, "support", lambda x: x.where(x < 0, x + 100), "Sequence 0: .*outside its recorded support"),
    ],
)
def test_misfits_are_named(layout, name, change, message):
    tensors = layout(sequences())
    if name == "completion_mask":
        tensors |= {"support": None, "logprobs": -torch.ones_like(tensors["logprobs"])}
    with pytest.raises(ReplayError, match=message):
        replay.from_tensors(**tensors | {name: change(tensors[name])})
