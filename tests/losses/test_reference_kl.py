"""The reference KL over the support and over the vocabulary."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import replay
from replay import ReplayError, Sampling, losses
from replay.step import MicroBatch, UpdateRule
from tests.distributed import run_ranks
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, sample_experiences

FULL = losses.preset(kl={"coef": 0.5, "over": "vocabulary"})
TRUNCATED = Sampling(0.8, top_k=6)


def test_mass_outside_the_support_shows_only_over_the_vocabulary():
    zero, full, reference = torch.zeros(1, 1), torch.zeros(1, 1), torch.tensor([[math.log(0.3)]])

    def measured(estimator, over, **tensors):
        recipe = losses.preset(kl={"coef": 0, "estimator": estimator, "over": over})
        metrics = replay.policy_loss(zero, zero, zero, zero + 1, recipe=recipe, **tensors).metrics
        assert metrics["loss/reference_kl"] == metrics[f"loss/reference_kl_{over}"]
        return metrics["loss/reference_kl"]

    assert measured("k1", "support", ref_logprobs=zero) == 0
    for estimator, value in {"k1": 1.204, "k3": 0.504}.items():
        found = measured(estimator, "vocabulary", ref_logprobs=reference, full_logprobs=full)
        assert found == pytest.approx(value, abs=1e-3)


def gradient(model, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


def expected_gradient(model, reference, batch, advantages):
    """PPO at a ratio of 1 over the support, and k3 over the vocabulary, from dense logits."""
    gaps = dense_logprobs(reference, batch, routes=False, support=False) - dense_logprobs(model, batch, support=False)
    per_token = -advantages[:, None] * dense_logprobs(model, batch) + 0.5 * (gaps.exp() - gaps - 1)
    return gradient(model, per_token.sum() / batch.mask.sum()).float()


def update(model, reference, batch, advantages, **options):
    rule = UpdateRule(FULL, **options)
    return rule.loss(model, MicroBatch(batch, advantages, ref_logprobs=rule.reference_logprobs(reference, batch)), None)


@pytest.mark.filterwarnings("error::replay.errors.ReplayWarning")  # a wrong loss hint would warn
@pytest.mark.parametrize("samplings", [[TRUNCATED], [Sampling(0.8)], [TRUNCATED, Sampling(0.8)]])
def test_an_update_has_the_gradient_of_dense_logits(samplings):
    model, reference = tiny_model(), tiny_model(seed=1)
    batch = replay.collate([each for s in samplings for each in sample_experiences(model, prompts=1, sampling=s)])
    advantages = torch.randn(len(batch))
    expected = expected_gradient(model, reference, batch, advantages)
    out = update(model, reference, batch, advantages)
    torch.testing.assert_close(gradient(model, out.loss), expected, atol=2e-5, rtol=1e-3)
    assert (out.scores.full_logprobs is out.scores.logprobs) == (TRUNCATED not in samplings)

    names = {"replay": replay, "losses": losses, "torch": torch, "advantages": advantages}
    page = (Path(__file__).parents[2] / "docs" / "losses.md").read_text()
    exec(
        re.search(r"(?s)```py\n(.*?)```", page)[1],
        names := names | {"model": model, "reference": reference, "batch": batch},
    )
    assert names["out"].metrics["loss/reference_kl"] == pytest.approx(out.metrics["loss/reference_kl"], rel=1e-5)


def test_a_rebuilt_support_is_lifted_too():
    samples = sample_experiences(model := tiny_model(), prompts=1)
    batch = replay.collate([replace(each, support=None) for each in samples])
    scores = replay.score(model, batch, rebuild_support=True, full_logprobs=True)
    torch.testing.assert_close(scores.logprobs, batch.sampler_logprobs)
    torch.testing.assert_close(scores.full_logprobs, dense_logprobs(model, batch, support=False).float())
    assert replay.score(model, batch, rebuild_support=True).full_logprobs is None


def divided(rank, batch, advantages):
    model, own = tiny_model(), dist.new_subgroups(1)[0]
    options = {"score_options": {"sequence_group": dist.group.WORLD}, "data_group": own}
    return gradient(model, update(model, tiny_model(seed=1), batch, advantages, **options).loss)


@pytest.mark.slow
def test_a_sequence_group_gives_the_same_gradient():
    batch = replay.collate(sample_experiences(model := tiny_model()))
    advantages = torch.randn(len(batch))
    expected = expected_gradient(model, tiny_model(seed=1), batch, advantages)
    torch.testing.assert_close(sum(run_ranks(divided, batch, advantages)) / 2, expected, atol=2e-5, rtol=1e-3)


def test_junk_at_masked_slots_of_full_logprobs_changes_nothing():
    results = []
    for junk in (-1.0, torch.nan):
        full, ones = torch.tensor([[-0.5, junk]], requires_grad=True), torch.ones(1, 2)
        tensors = {"ref_logprobs": -2 * ones, "full_logprobs": full}
        loss = replay.policy_loss(-ones, -ones, ones, torch.tensor([[1, 0]]), recipe=FULL, **tensors).loss
        results.append((loss.item(), torch.autograd.grad(loss, full)[0].tolist()))
    assert results[0] == results[1] and results[0][1][0] == pytest.approx([0.5 * (1 - math.exp(-1.5)), 0])


@pytest.mark.parametrize(
    ("recipe", "given", "message"),
    [
        (FULL, ["ref_logprobs"], "full_logprobs=True"),
        (FULL, ["ref_logprobs", "full_logprobs"], "with gradient"),
        (FULL, ["full_logprobs"], "ref_logprobs: .*support=False"),
        (losses.preset(kl={"coef": 0.5}), ["ref_logprobs", "full_logprobs"], 'over="vocabulary"'),
    ],
)
def test_the_two_kinds_are_not_mixed(recipe, given, message):
    ones = torch.ones(1, 2)
    with pytest.raises(ReplayError, match=message):
        replay.policy_loss((-ones).requires_grad_(), -ones, ones, ones, recipe=recipe, **dict.fromkeys(given, -ones))


def test_full_logprobs_may_be_packed():
    rows = {name: -torch.rand(2, 3) for name in ("logprobs", "sampler_logprobs", "ref_logprobs", "full_logprobs")}
    rows |= {"advantages": torch.randn(2, 3), "mask": torch.ones(2, 3)}
    packed = replay.policy_loss(**{name: x.flatten() for name, x in rows.items()}, recipe=FULL, cu_seqlens=[0, 3, 6])
    torch.testing.assert_close(packed.loss, replay.policy_loss(**rows, recipe=FULL).loss)
