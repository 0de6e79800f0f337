"""Packed tensors give what the same sequences give as rows."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import replay
from replay import ReplayError, losses
from tests.losses.steps import MEMBERS, RECIPES, Step

PER_TOKEN = ("sampler_logprobs", "mask", "old_logprobs", "ref_logprobs", "staleness")


def packed(step, rows, recipe, tail=0, batch_axis=False):
    """The arguments of `policy_loss`, scored from packed logits. The tail repeats the first token, masked."""
    at = [(row, column) for row in rows for column in range(step.lengths[row])]
    at = tuple(
        torch.tensor([*at, *[(0, 0)] * tail]).T[:, None] if batch_axis else torch.tensor([*at, *[(0, 0)] * tail]).T
    )
    counts = torch.full((at[0].numel(),), MEMBERS)
    support = replay.Support(step.ids[at].flatten(), counts, step.member_logprobs[at].flatten())
    scored = replay.token_logprobs(step.logits[at], step.tokens[at], support=support, entropy_grad=True)
    arguments = {name: getattr(step, name)[at] for name in PER_TOKEN}
    arguments["mask"][..., len(counts) - tail :] = False
    return at, arguments | {
        "logprobs": scored.logprobs,
        "entropy": scored.entropy,
        "members": scored.members,
        "advantages": step.advantages[at[0]] if batch_axis else step.advantages[rows],
        "route_drift": step.route_drift[rows],
        "old_logprobs": arguments["old_logprobs"] if recipe.needs_old_logprobs else None,
        "cu_seqlens": F.pad(torch.tensor([step.lengths[row] for row in rows]).cumsum(0), (1, 0)).int(),
        "recipe": recipe,
    }


@pytest.mark.parametrize("name", RECIPES)
def test_packed_micro_batches_give_the_gradient_and_metrics_of_rows(name):
    step, recipe = Step(), RECIPES[name]
    whole = step.micro_batch().loss(recipe)
    packs = [packed(step, [0, 1, 2], recipe), packed(step, [3, 4, 5, 6, 7], recipe, tail=2, batch_axis=True)]
    if recipe.needs_prepass:
        unread = ("entropy", "members", "ref_logprobs")
        totals = replay.totals([losses.correct(**{k: v for k, v in x.items() if k not in unread}) for _, x in packs])
    else:
        totals = replay.totals([x["mask"] for _, x in packs], cu_seqlens=[x["cu_seqlens"] for _, x in packs])
    outs = [replay.policy_loss(**x, totals=totals) for _, x in packs]
    torch.testing.assert_close(step.gradient(outs[0].loss + outs[1].loss), step.gradient(whole.loss))
    assert dict((outs[0].metrics + outs[1].metrics).reduce()) == pytest.approx(dict(whole.metrics.reduce()))
    for out, (at, x) in zip(outs, packs, strict=True):
        for part in ("per_token", "weights", "keep"):
            torch.testing.assert_close(getattr(out, part), getattr(whole, part)[at] * x["mask"])


def test_without_cu_seqlens_a_packed_row_is_one_sequence():
    mask, offsets = torch.ones(1, 5), [0, 2, 5]
    assert (replay.totals(mask).sequences, replay.totals(mask, cu_seqlens=offsets).sequences) == (1, 2)
    tensors = -mask, -mask, torch.tensor([[1.0, 1, 0, 0, 0]]), mask
    assert replay.policy_loss(*tensors, recipe="grpo").loss == pytest.approx(-2 / 5)
    assert replay.policy_loss(*tensors, recipe="grpo", cu_seqlens=offsets).loss == pytest.approx(-1 / 2)


def test_correct_returns_packed_weights():
    logprobs = torch.tensor([-1.0, -1.5, -2.0])
    recipe = losses.preset("reinforce", weight=losses.Ratio(level="sequence"))
    out = losses.correct(logprobs, -torch.ones(3), torch.ones(2), torch.ones(3), recipe=recipe, cu_seqlens=[0, 2, 3])
    torch.testing.assert_close(out.weights, torch.tensor([-0.5, -0.5, -1.0]).exp())


def test_offsets_on_the_host_need_no_value_from_the_device():
    values = torch.zeros(5, device="meta")
    assert replay.policy_loss(values, values, values, values, cu_seqlens=[0, 2, 5]).per_token.shape == (5,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": None}, "need cu_seqlens"),
        ({"cu_seqlens": [3, 20, 1]}, "must rise from 0 to the 24"),
        ({"cu_seqlens": [0, 3, 23]}, "marks tokens after that"),
        ({"advantages": torch.ones(2)}, "advantages has shape .* 3 sequences"),
        ({"ref_logprobs": torch.ones(3)}, "ref_logprobs has shape"),
        ({"mask": torch.ones(2, 12)}, r"\[N\] or \[1, N\]"),
        ({"members": replace(Step().micro_batch().members, shape=(8, 20))}, "members belong to"),
    ],
)
def test_misfits_are_named(change, message):
    with pytest.raises(ReplayError, match=message):
        replay.policy_loss(**packed(Step(), [0, 1, 2], RECIPES["ppo"])[1] | change)


def test_totals_needs_the_offsets_of_each_mask():
    with pytest.raises(ReplayError, match="offsets of each"):
        replay.totals([torch.ones(5)] * 2, cu_seqlens=torch.tensor([0, 2, 5]))
