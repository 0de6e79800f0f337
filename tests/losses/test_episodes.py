"""Cutting an episode into sequences changes no gradient."""

from dataclasses import replace

import pytest
import torch

import replay
from replay import ReplayError, losses
from tests.losses.steps import RECIPES, Step, assert_close

# Row, and the part of it that one sequence holds. Pieces of one row need not be neighbours.
PIECES = [(1, 0, 7), (0, 0, 20), (3, 0, 2), (1, 7, 9), (4, 0, 20), (3, 2, 20), (1, 9, 20), (2, 0, 20)]


def in_pieces(step, pieces=PIECES):
    """A micro-batch with a row for each piece, and each row's episode."""
    batch = step.micro_batch(rows := [row for row, _, _ in pieces])
    positions = torch.arange(batch.mask.shape[1])
    inside = torch.stack([(start <= positions) & (positions < end) for _, start, end in pieces])
    return replace(batch, mask=batch.mask & inside), rows


def loss_of(batch, recipe, **options):
    extra = {"members": batch.members, "ref_logprobs": batch.ref_logprobs, "entropy": batch.entropy}
    return batch._call(replay.policy_loss, recipe, **extra, **options)


@pytest.mark.parametrize("name", RECIPES)
def test_an_episode_in_pieces_has_the_loss_of_one_sequence(name):
    step, recipe = Step((3, 20, 1, 7, 0)), RECIPES[name]
    whole, (batch, episodes) = step.micro_batch().loss(recipe), in_pieces(step)
    if recipe.needs_prepass:
        totals = replay.totals([batch._call(losses.correct, recipe, episodes=episodes)])
    else:
        totals = replay.totals(batch.mask, episodes=episodes)
    for out in (loss_of(batch, recipe, episodes=episodes, totals=given) for given in (None, totals)):
        assert_close(step.gradient(out.loss), step.gradient(whole.loss))
        assert_close(
            torch.zeros_like(whole.per_token).index_add(0, torch.tensor(episodes), out.per_token), whole.per_token
        )
        for key in ("loss/total", "mismatch/log_ppl_gap", "mismatch/sequence_ess", "rejected/sequence_share"):
            assert out.metrics[key] == pytest.approx(whole.metrics[key]), key

    tokens, spread = step.mask.sum(1), [in_pieces(step, PIECES[start : start + 3]) for start in (0, 3, 6)]
    outs = (loss_of(part, recipe, totals=totals, episode_tokens=tokens[rows]) for part, rows in spread)
    if recipe.needs_whole_episodes:
        with pytest.raises(ReplayError, match="Keep each episode in one call"):
            next(outs)
    else:
        assert_close(sum(step.gradient(out.loss) for out in outs), step.gradient(whole.loss))


def test_packed_sequences_join_too():
    step = Step((3, 20, 1, 7, 0))
    batch, episodes = in_pieces(step)
    tensors = (batch.logprobs.flatten(), batch.sampler_logprobs.flatten(), batch.advantages, batch.mask.flatten())
    out = replay.policy_loss(
        *tensors, recipe="gspo", cu_seqlens=list(range(0, 161, 20)), episodes=torch.tensor(episodes)
    )
    assert_close(step.gradient(out.loss), step.whole(RECIPES["gspo"])[0])
    assert torch.equal(out.keep, batch.mask.flatten())


def test_an_episode_counts_once_in_its_group():
    rewards, groups, episodes = [1.0, 1.0, 0.0, 1.0, 5.0, 3.0], [0, 0, 0, 0, 1, 1], ["a", "a", "b", "a", None, None]
    assert replay.group_advantages(rewards, groups, method="dr_grpo", episodes=episodes).tolist() == [
        0.5,
        0.5,
        -0.5,
        0.5,
        1,
        -1,
    ]
    for wrong, message in ((["a"] * 6, "one reward and one group"), (["a"], "one id for each of 6")):
        with pytest.raises(ReplayError, match=message):
            replay.group_advantages(rewards, groups, episodes=wrong)
