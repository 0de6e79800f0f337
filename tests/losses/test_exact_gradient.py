"""`score` and the losses against the true gradients of a tiny MoE whose sequences can all be listed."""

from dataclasses import replace

import pytest
import torch

from benchmarks.enumeration import enumeration, expected_reward
from benchmarks.exact_gradient import Moments
from replay import losses

UNBIASED = losses.Recipe(objective=losses.Reinforce(), weight=losses.Ratio(level="sequence"))


def distance(gradient, truth):
    return ((gradient - truth).norm() / truth.norm()).item()


def test_the_true_gradient_is_the_slope_of_the_expected_reward():
    world = enumeration(noise=0.05, top_p=0.8)
    model, step = world.sampler, 1e-3
    truth, weights = world.true_gradient(model), torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert world.probabilities.sum().item() == pytest.approx(1)
    assert expected_reward(model, 0.8).item() == pytest.approx((world.probabilities @ world.rewards).item())
    ends = []
    for sign in (1, -1):
        torch.nn.utils.vector_to_parameters(weights + sign * step * truth / truth.norm(), model.parameters())
        ends.append(expected_reward(model, 0.8).item())
    assert (ends[0] - ends[1]) / (2 * step) == pytest.approx(truth.norm().item(), rel=1e-3)


def test_without_mismatch_replay_gives_the_true_gradient_and_a_missing_support_does_not():
    world = enumeration(top_p=0.8)
    truth = world.true_gradient(world.trainer)
    assert distance(world.expected_gradient("ppo", world.rewards), truth) < 1e-5
    assert distance(world.expected_gradient("ppo", world.rewards, support=False), truth) > 0.1


def test_sequence_weights_give_the_trainers_gradient_only_under_its_own_routes():
    world = enumeration(noise=0.05)
    truth = world.true_gradient(world.trainer)
    assert distance(world.expected_gradient(UNBIASED, world.rewards, routes=False), truth) < 1e-5
    assert distance(world.expected_gradient(UNBIASED, world.rewards), truth) > 0.1


@pytest.mark.parametrize(
    ("name", "routes", "support"),
    [("score_centering", True, True), pytest.param("tis", False, False, marks=pytest.mark.slow)],
)
def test_the_benchmarks_moments_are_those_of_one_backward_pass_for_each_sequence(name, routes, support):
    world, recipe = enumeration(noise=0.1, top_p=0.5), losses.preset(name, aggregation="token-sum")
    mean, variance = Moments(world, routes)(recipe, world.rewards, support)
    alone = [replace(world, experiences=[each], probabilities=torch.ones(1)) for each in world.experiences]
    gradients = torch.stack(
        [
            each.expected_gradient(recipe, reward, routes=routes, support=support)
            for each, reward in zip(alone, world.rewards, strict=True)
        ]
    )
    assert distance(mean, world.probabilities @ gradients) < 1e-5
    assert variance == pytest.approx((world.probabilities @ (gradients - mean).square().sum(1)).item(), rel=1e-5)
