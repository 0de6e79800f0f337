"""Both sides of a ratio are the same distribution."""

from dataclasses import replace

import pytest
import torch

import replay
from replay import Sampling
from tests.models import tiny_model
from tests.rollout_factory import TRUNCATED, dense_logprobs, sample_experiences


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def experiences(model):
    return sample_experiences(model)


def log_ratios(model, experiences, **options):
    batch = replay.collate(experiences)
    return (replay.score(model, batch, **options).logprobs - batch.sampler_logprobs)[batch.mask]


def test_ratios_are_one_across_temperatures_in_one_batch(model):
    mixed = [
        experience
        for sampling in (Sampling(0.6), Sampling(1.0, top_k=4), Sampling(1.3))
        for experience in sample_experiences(model, prompts=1, sampling=sampling)
    ]
    assert log_ratios(model, mixed).abs().max() < 1e-5


def test_without_the_support_the_ratio_is_the_kept_mass(model, experiences):
    batch = replay.collate(experiences)
    members = replay.score(model, batch, support=False).members
    kept_mass = members.logprobs.exp().view(-1, 6).sum(dim=1)
    assert kept_mass.max() < 0.9
    torch.testing.assert_close(log_ratios(model, experiences, support=False).exp(), kept_mass)


def test_truncation_without_a_mask_is_refused_unless_rebuilt(model, experiences):
    unmasked = [replace(experience, support=None, engine="vllm") for experience in experiences]
    with pytest.raises(replay.ReplayError, match=r"Sample 0: .*--return-sampling-mask.*rebuild_support=True"):
        log_ratios(model, unmasked)
    assert log_ratios(model, unmasked, rebuild_support=True).abs().max() < 1e-5

    batch = replay.collate(unmasked)
    rebuilt = replay.score(tiny_model(seed=5), batch, rebuild_support=True)
    ranks = head_ranks(tiny_model(seed=5), batch)
    assert rebuilt.logprobs.isfinite().all()
    assert rebuilt.metrics["support/rebuilt_share"] == 1
    assert rebuilt.metrics["support/sampled_added_share"] == pytest.approx((ranks >= 6).float().mean().item())


def head_ranks(model, batch):
    with replay.force_routes(model, batch.routes):
        logits = model(input_ids=batch.input_ids).logits
    ranks = (logits[:, :-1] > logits[:, :-1].gather(2, batch.input_ids[:, 1:, None])).sum(dim=2)
    return torch.cat(
        [row[each.prompt_length - 1 : len(each.tokens) - 1] for row, each in zip(ranks, batch.experiences, strict=True)]
    )


@pytest.mark.parametrize(
    ("kind", "stated", "temperature"),
    [("raw", TRUNCATED, 1.0), ("tempered", TRUNCATED, 0.8), ("raw", Sampling(), 1.0)],  # only a mask shows the last
)
def test_logprobs_from_before_truncation_are_scored_the_same_way(model, experiences, kind, stated, temperature):
    batch = replay.collate([replace(each, logprob_kind=kind, sampling=stated) for each in experiences])
    reference = replay.collate([replace(each, support=None, sampling=Sampling(temperature)) for each in experiences])
    with pytest.warns(replay.ReplayWarning, match="processed_logprobs"):
        scores = replay.score(model, batch)
    torch.testing.assert_close(scores.logprobs, dense_logprobs(model, reference).float())
    assert scores.metrics["fallback/inexact_logprob_share"] == 1


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"sampling": None}, "sampling=Sampling"),
        ({"sampling": Sampling(0.7), "logprob_kind": None, "support": None}, "Pass logprob_kind"),
        ({"sampling": Sampling(0.0)}, "greedily"),
    ],
)
@pytest.mark.filterwarnings("ignore::replay.ReplayWarning")
def test_ambiguous_data_is_refused_with_the_cure(model, experiences, changes, cure):
    with pytest.raises(replay.ReplayError, match=f"Sample 1: .*{cure}"):
        log_ratios(model, [experiences[0], replace(experiences[1], **changes)])


def test_neutral_settings_need_no_logprob_kind(model):
    neutral = [replace(each, logprob_kind=None) for each in sample_experiences(model, sampling=Sampling(1.0))]
    assert log_ratios(model, neutral).abs().max() < 1e-5


def test_penalties_and_bias_apply_on_the_trainers_side_and_restart_with_each_turn(model):
    tokens, prompt_length, actions = [7, 8, 9, 9, 7, 9, 30, 9, 9, 8], 3, [1, 1, 1, 0, 1, 1, 1]
    sampling = Sampling(0.7, repetition_penalty=1.4, presence_penalty=0.3, frequency_penalty=0.2, logit_bias={8: 1.5})
    logits = model(input_ids=torch.tensor([tokens])).logits[0].detach().double()
    expected = []
    for position in range(prompt_length, len(tokens)):
        row = logits[position - 1].clone()
        row[8] += 1.5
        for token in set(tokens[:position]):
            row[token] = row[token] / 1.4 if row[token] > 0 else row[token] * 1.4
        this_turn = tokens[3 if position < 7 else 7 : position]
        for token in set(this_turn):
            row[token] -= 0.3 + 0.2 * this_turn.count(token)
        expected.append((row / 0.7).log_softmax(0)[tokens[position]].item())
    experience = replay.Experience(
        tokens=tokens,
        prompt_length=prompt_length,
        logprobs=expected,
        action_mask=actions,
        sampling=sampling,
        logprob_kind="processed",
        engine="vllm",
    )
    assert log_ratios(model, [experience]).abs().max() < 1e-5
    assert log_ratios(model, [replace(experience, sampling=Sampling(0.7))]).abs().max() > 0.5
