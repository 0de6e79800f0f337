"""Ways in which a trainer's distribution drifts from the sampler's although both have the same logits."""

import pytest
import torch

from replay import ReplayError
from replay.logprobs import LogitAdjustments, Truncation, token_logprobs
from replay.rollouts import Sampling, Support
from tests.logprobs.engines import adjusted, survivors


def sample(tempered, rows):
    """Tokens drawn from each row's ids, their logprobs, and the ids as a mask."""
    kept = torch.zeros_like(tempered, dtype=torch.bool)
    for row, ids in enumerate(rows):
        kept[row, ids] = True
    sampler = torch.distributions.Categorical(logits=tempered.detach().masked_fill(~kept, -torch.inf))
    tokens = sampler.sample()
    return tokens, sampler.log_prob(tokens), kept


def test_top_p_lowers_the_ratio_to_the_kept_mass_unless_the_support_is_replayed():
    logits = torch.randn(16, 50, requires_grad=True)
    rows = [survivors(row, Sampling(1.0, top_p=0.8), "vllm") for row in logits]
    tokens, sampler_logprobs, kept = sample(logits, rows)

    replayed = token_logprobs(logits, tokens, support=Support.from_rows(rows)).logprobs
    torch.testing.assert_close(replayed, sampler_logprobs)
    replayed.sum().backward()
    assert torch.equal(logits.grad != 0, kept)

    ratio = (token_logprobs(logits, tokens).logprobs - sampler_logprobs).exp()
    torch.testing.assert_close(ratio, (logits.softmax(1) * kept).sum(1))


@pytest.mark.parametrize("size", [7, 50])
def test_mixed_temperatures_give_ratio_one(size):
    logits, temperature = 3 * torch.randn(12, 50), torch.tensor([0.6, 1.0, 1.3]).repeat(4)
    rows = logits.topk(size).indices.tolist()
    tokens, sampler_logprobs, _ = sample(logits / temperature[:, None], rows)
    support = Support.from_rows(rows) if size < 50 else None
    result = token_logprobs(logits, tokens, support=support, temperature=temperature)
    torch.testing.assert_close(result.logprobs, sampler_logprobs)


def test_a_recorded_set_is_used_unchanged_though_a_tie_made_it_longer_than_top_k():
    logits = torch.tensor([[2.0, 1.001, 0.999, 0.0]])  # the sampler saw a tie
    truncation = Truncation.for_sequences([([0, 2], 1, [0], Sampling(1.0, top_k=2))])
    result = token_logprobs(logits, torch.tensor([2]), support=Support.from_rows([[0, 1, 2]]), truncation=truncation)
    torch.testing.assert_close(result.logprobs, logits[:, :3].log_softmax(1)[:, 2])
    assert not result.sampled_added.any()


def test_a_token_outside_its_set_raises():
    with pytest.raises(ReplayError, match="not in its support"):
        token_logprobs(torch.zeros(1, 4), torch.tensor([3]), support=Support.from_rows([[0, 1]]))


def test_a_set_of_one_has_no_logprob_entropy_or_gradient():
    logits = torch.randn(2, 4, requires_grad=True)
    result = token_logprobs(logits, torch.tensor([3, 0]), support=Support.from_rows([[3], [0, 1]]), entropy_grad=True)
    (result.logprobs + result.entropy).sum().backward()
    assert result.logprobs[0] == result.entropy[0] == 0
    assert not logits.grad[0].any()
    assert logits.grad[1].any()


def test_a_support_captures_banned_ids():
    logits = torch.randn(8, 20)
    logits[:, 15:] += 5
    rows = [list(range(15))] * 8
    tokens, sampler_logprobs, _ = sample(logits, rows)
    torch.testing.assert_close(
        token_logprobs(logits, tokens, support=Support.from_rows(rows)).logprobs, sampler_logprobs
    )


@pytest.mark.parametrize("setting", [{"repetition_penalty": 1.5}, {"logit_bias": {2: 2.0}}])
def test_a_support_does_not_capture_reweighting_but_adjustments_do(setting):
    logits, sampling, prompt, rows = torch.full((1, 10), 2.0), Sampling(1.0, **setting), [2, 4], [[1, 2, 3, 4]]
    tokens, sampler_logprobs, _ = sample(adjusted(logits[0], prompt, [], sampling, "vllm")[None], rows)
    support = Support.from_rows(rows)
    assert (token_logprobs(logits, tokens, support=support).logprobs - sampler_logprobs).abs() > 0.05
    adjustments = LogitAdjustments.for_sequences([([*prompt, tokens.item()], 2, [0], sampling, "vllm")])
    result = token_logprobs(logits, tokens, support=support, adjustments=adjustments)
    torch.testing.assert_close(result.logprobs, sampler_logprobs)


@pytest.mark.parametrize("masked", [False, True])
def test_bf16_logits_under_autocast_are_scored_in_fp32(real_tiles, masked):
    logits, tokens = (4 * torch.randn(6, 150_000)).bfloat16(), torch.randint(150_000, (6,))
    support = Support(torch.arange(150_000).repeat(6), [150_000] * 6) if masked else None
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = token_logprobs(logits, tokens, support=support, temperature=0.7)
    exact = (logits.double() / 0.7).log_softmax(1)
    assert result.logprobs.dtype == torch.float32
    torch.testing.assert_close(result.logprobs.double(), exact[range(6), tokens], atol=1e-5, rtol=0)
    torch.testing.assert_close(result.entropy.double(), -(exact.exp() * exact).sum(1), atol=1e-5, rtol=0)
