"""`score` against each family's own dense forward pass, one sequence at a time."""

import dataclasses

import pytest
import torch

from replay import Experience, ReplayError, Sampling, Support, collate, score
from replay.routing import force_routes
from tests.families.catalog import FAMILIES, REFUSED, shared
from tests.routing.helpers import logits_of, random_routes, random_tokens
from tests.routing.remote_code import XverseBlock, model_with

PROMPT_LENGTH = 4
TEMPERATURE = 0.8
pytestmark = pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")  # families that fall back to padding


def experience(model, length, seed, prompt_seed):
    """Foreign routes, and supports of three tokens that alternate with rows over the whole vocabulary."""
    prompt, completion = random_tokens(1, PROMPT_LENGTH, prompt_seed), random_tokens(1, length - PROMPT_LENGTH, seed)
    routes = torch.cat([random_routes(model, prompt, prompt_seed), random_routes(model, completion, seed)], dim=1)
    rows = [[] if step % 2 else [token, 100 + step, 110] for step, token in enumerate(completion[0].tolist())]
    return Experience(
        tokens=torch.cat([prompt[0], completion[0]]),
        prompt_length=PROMPT_LENGTH,
        logprobs=-torch.ones(len(rows)),
        routed_experts=routes[0, :-1],
        support=Support.from_rows(rows),
        sampling=Sampling(TEMPERATURE),
        logprob_kind="processed",
        group=prompt_seed,
    )


def experiences(model):
    """The last two share a prompt."""
    return [experience(model, 7, 1, 10), experience(model, 9, 2, 20), experience(model, 6, 3, 20)]


def dense_logprobs(model, sample):
    with force_routes(model, sample.routed_experts[None]):
        logits = logits_of(model, sample.tokens[None, :-1])[0, PROMPT_LENGTH - 1 :].double() / TEMPERATURE
    rows = sample.support.ids.long().split(sample.support.counts.tolist())
    return torch.stack(
        [
            row[token] - (row[members] if len(members) else row).logsumexp(dim=0)
            for row, members, token in zip(logits, rows, sample.tokens[PROMPT_LENGTH:], strict=True)
        ]
    )


@pytest.mark.parametrize("name", [*sorted(FAMILIES), "xverse"])
@torch.no_grad()
def test_score_equals_the_models_own_logprobs(name):
    model = model_with(XverseBlock) if name == "xverse" else shared(name)
    samples = experiences(model)
    batch = collate(samples)
    expected = torch.cat([dense_logprobs(model, sample) for sample in samples]).float()
    for layout in ("padded", "auto"):
        scores = score(model, batch, layout=layout)
        torch.testing.assert_close(scores.logprobs[batch.mask], expected, rtol=0, atol=2e-5)
        assert scores.metrics["routing/replayed_share"] == 1
        assert scores.metrics["fallback/own_head"] == 0


@pytest.mark.parametrize("name", sorted(FAMILIES))
@torch.no_grad()
def test_changing_one_sample_never_moves_another(name):
    model = shared(name)
    first, *others = experiences(model)
    changed = dataclasses.replace(experience(model, len(first.tokens), 4, 30), group=first.group)
    before, after = (score(model, collate([sample, *others])).logprobs for sample in (first, changed))
    assert (before[0] - after[0]).abs().max() > 0.01
    torch.testing.assert_close(after[1:], before[1:], rtol=0, atol=5e-6)


@pytest.mark.parametrize("name", REFUSED)
@torch.no_grad()
def test_a_refused_family_is_scored_only_without_routes(name):
    model, batch = shared(name), collate(experiences(shared("qwen3_moe")))
    try:
        logits_of(model, batch.input_ids)
    except TypeError:
        pytest.skip(f"{name} does not run in this version of transformers")
    with pytest.raises(ReplayError, match=name.removesuffix("_text")):
        score(model, batch)
    assert (score(model, batch, routes=False).logprobs[batch.mask] < 0).all()
