"""`score` and the losses against the true gradients of a tiny MoE whose sequences can all be listed."""

import pytest
import torch

from benchmarks.enumeration import enumeration, expected_reward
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
