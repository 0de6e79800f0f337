"""Values worked out from the formulas, for what the peers' cases do not reach."""

import math

import numpy as np
import pytest
import torch

import replay
from replay import losses
from replay.losses import Recipe, Reinforce
from tests.losses.steps import RECIPES, Step, assert_close, run


def logs(*rows):
    return torch.tensor(rows, dtype=torch.float64).log()


def test_the_default_is_ppo_against_the_sampler_as_a_token_mean():
    logprobs = logs([0.05, 0.11, 0.15], [0.05, 0.11, 0.9]).requires_grad_()
    out = replay.policy_loss(logprobs, logs([0.1] * 3, [0.1] * 3), torch.tensor([1.0, -2.0]), torch.ones(2, 3))
    out.loss.backward()
    assert_close(out.loss, (-(0.5 + 1.1 + 1.2) + 2 * (0.8 + 1.1 + 9)) / 6)
    assert_close(logprobs.grad * 6, [[-0.5, -1.1, 0], [0, 2.2, 18]])
    assert out.metrics["loss/clip_positive_share"] == out.metrics["loss/clip_negative_share"] == 1 / 6
    assert out.metrics["discarded/objective"] == pytest.approx((1 + 2) / 9)
    assert out.metrics["loss/total"] == pytest.approx(out.loss.item())


def test_only_logprobs_carry_gradient():
    batch = Step().micro_batch().map(lambda x: x.detach().requires_grad_())
    batch.loss(RECIPES["penalised"]).loss.backward()
    constants = batch.sampler_logprobs, batch.old_logprobs, batch.ref_logprobs, batch.advantages
    assert [tensor.grad for tensor in constants] == [None] * 4
    assert_close(batch.entropy.grad, -0.1 / 7 * batch.mask.double())


@pytest.mark.parametrize("name", ["dapo", "gspo", "penalised", "score_centering"])
def test_advantages_may_be_per_sequence_a_column_or_per_token(name):
    step = Step()
    batch = step.micro_batch()
    gradient, metrics = step.whole(RECIPES[name], batch)
    for advantages in (batch.advantages[:, None], batch.advantages[:, None].where(batch.mask, math.nan)):
        batch.advantages = advantages
        assert_close(step.whole(RECIPES[name], batch)[0], gradient)
        assert dict(step.whole(RECIPES[name], batch)[1]) == pytest.approx(dict(metrics))


def test_gspo_has_the_gradient_of_the_sequence_ratio():
    logprobs = logs([0.2, 0.5, 0.4]).requires_grad_()
    sampler = logs([0.25, 0.4, 0.3])
    _, gradient = run(Recipe(objective=losses.GSPO(0.2, 0.2)), logprobs, sampler, [2.0])
    assert_close(gradient, torch.autograd.grad(-2 * (logprobs - sampler).mean().exp(), logprobs)[0])


def test_cis_caps_confident_tokens_hardest():
    out, _ = run(
        Recipe(objective=Reinforce(), weight=losses.CIS()), logs([1, 0.9, 0.1, 0.1]), logs([0.5, 0.5, 0.01, 0.2]), [1]
    )
    assert_close(out.weights, [[1 + 2.3 * 0.005, 1.23, 1 + 2.3 * 0.9, 0.5]])


def test_a_tiny_gap_over_a_long_sequence_fades_the_product_but_not_the_geometric_mean():
    sampler = torch.full((2, 8000), -1.0, dtype=torch.float64)
    mask = torch.arange(8000) < torch.tensor([[8000], [10]])
    product, geometric = (
        run(losses.preset("reinforce", weight={"level": level}), sampler - 0.002, sampler, [1, 1], mask)[0]
        for level in ("sequence", "geometric")
    )
    assert_close(product.weights[:, 0].log(), [-16, -0.02])
    assert_close(geometric.weights[:, 0].log(), [-0.002, -0.002])
    assert product.metrics["weight/lost_by_length_4096-up"] == pytest.approx(1 - math.exp(-16))
    assert product.metrics["weight/lost_by_length_0000-0015"] == pytest.approx(1 - math.exp(-0.02))


def test_the_veto_sees_past_the_clamp():
    out, _ = run(Recipe(reject=[losses.Veto(1e-12)]), [[-30, -1], [-25, -1]], [[-1, -1], [-1, -1]], [1, 1])
    assert out.keep.tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize(("scope", "keep"), [("token", [[0, 1], [1, 1]]), ("sequence", [[0, 0], [1, 1]])])
def test_stale_tokens_are_rejected_and_their_signal_is_reported(scope, keep):
    same = [[-1, -1], [-1, -1]]
    out, gradient = run(Recipe(reject=[losses.Stale(2, scope)]), same, same, [3, -1], staleness=[[3, 2], [0, 0]])
    assert_close(gradient * 4, torch.tensor(keep) * torch.tensor([[-3], [1]]))
    assert out.metrics[f"discarded/by_stale_{scope}"] == (3 / 8 if scope == "token" else 6 / 8)
    assert out.metrics["rejected/sequence_share"] == 0.5


def test_the_share_of_signal_that_a_weight_discards():
    out, _ = run("reinforce", logs([0.8, 0.1], [0.1, 0.05]), logs([0.1, 0.1], [0.1, 0.1]), [3, -1])
    assert out.metrics["discarded/weight"] == pytest.approx(3 * (1 - 2 / 8) / 8)
    assert out.metrics["weight/lowered_share"] == 0.25
    assert (out.metrics["weight/min"], out.metrics["weight/max"]) == pytest.approx((0.5, 2))


@pytest.mark.parametrize(("shrink", "expected"), [(False, [-1 / 2, 0.5 / 2]), (True, [-1, 0])])
def test_whether_rejected_tokens_leave_the_denominator_and_the_penalties(shrink, expected):
    recipe = Recipe(reject=[losses.RatioBand()], shrink_denominator=shrink, kl=losses.ReferenceKL(1.0, "k2"))
    _, gradient = run(recipe, [[-1, -1]], [[-1, -3]], [1], ref_logprobs=[[-1, -1.5]])
    assert_close(gradient, [expected])


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token-mean", 10 / 4),
        ("token-sum", 10),
        ("seq-mean-token-mean", (6 / 3 + 4) / 2),
        ("seq-mean-token-sum", 10 / 2),
        ("seq-mean-token-sum-norm", 10 / 2 / 50),
    ],
)
def test_aggregation(aggregation, expected):
    logprobs = [[-1, -2, -3], [-4, -9, -9], [-9, -9, -9]]
    recipe = Recipe(objective=Reinforce(), aggregation=aggregation, max_length=50)
    assert_close(run(recipe, logprobs, logprobs, [1, 1, 1], [[1, 1, 1], [1, 0, 0], [0, 0, 0]])[0].loss, expected)


def test_normalising_skips_weights_that_are_all_zero():
    out, gradient = run(losses.preset("reinforce", weight=losses.Mask(normalize=True)), [[-9.0]], [[-1.0]], [1])
    assert out.loss == 0
    assert gradient == 0


def test_a_users_own_objective_weight_and_rule():
    def short(m):
        return m.lengths <= 1

    recipe = Recipe(
        objective=lambda t: -t.advantages * t.logprobs / t.mask, weight=lambda m: m.ratio.sqrt(), reject=[short]
    )
    out, gradient = run(recipe, logs([0.4, 0.4], [0.4, 0.4]), logs([0.1, 0.1], [0.1, 0.1]), [3, 3], [[1, 0], [1, 1]])
    assert_close(gradient, [[-3 * 2 / 3, 0], [0, 0]])
    assert out.metrics["rejected/by_short"] == 2 / 3


def test_a_nan_from_the_trainer_is_not_hidden():
    out, _ = run("ppo", [[math.nan, -1]], [[-1, -1]], [1])
    assert out.loss.isnan()
    assert math.isnan(out.metrics["mismatch/k3"])


@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("rule", [losses.RatioBand(), losses.Veto(), losses.K3(0.1, "seq_mean")])
def test_rejection_does_not_hide_a_nan_from_the_trainer(rule, shrink):
    recipe, good, bad = Recipe(reject=[rule], shrink_denominator=shrink), [[-1, -1]], [[math.nan, -1]]
    assert run(recipe, bad, good, [1])[0].loss.isnan()
    assert run(recipe, good, good, [1], old_logprobs=bad)[0].loss.isnan()
    assert run(recipe, bad, good, [1], [[0, 1]], old_logprobs=bad)[0].loss == -1


def test_totals_counts_tokens_and_sequences_that_have_any():
    masks = [torch.tensor([[1, 1, 0], [0, 0, 0]]), torch.tensor([[True]])]
    for given in (masks, iter(masks), torch.tensor([[1.0, 1.0], [0.0, 1.0]])):
        totals = replay.totals(given)
        assert (totals.tokens, totals.sequences, totals.ranks) == (3, 2, 1)


@pytest.mark.parametrize(("method", "unit"), [("grpo", 1 / (math.sqrt(2) + 1e-6)), ("dr_grpo", 1.0), ("rloo", 2.0)])
def test_group_advantages(method, unit):
    rewards = torch.tensor([3, 0.1, 5, 0.1, 1, 0.1], dtype=torch.float64)
    advantages = replay.group_advantages(rewards, [-7, 10**12, 4, 10**12, -7, 10**12], method=method)
    assert_close(advantages[[0, 4]], [unit, -unit])
    assert advantages[[1, 2, 3, 5]].tolist() == [0, 0, 0, 0]
    assert replay.group_advantages([5], [0], method=method, singletons="reward").tolist() == [5]
    assert replay.group_advantages([], [], method=method).shape == (0,)


def test_uncentred_advantages_are_the_rewards_even_when_those_are_equal():
    assert replay.group_advantages([3, 3, -1, 2], [0, 0, 1, 2], method="reward").tolist() == [3, 3, -1, 2]


@pytest.mark.parametrize("groups", [["b", "a", "b", "a"], np.array(["b", "a", "b", "a"], dtype=object)])
def test_groups_may_be_named_as_verl_names_them(groups):
    assert replay.group_advantages(np.array([1, 0, 3, 8]), groups, method="dr_grpo").tolist() == [-1, -4, 1, 4]
