import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from replay.rollouts import Sampling
from replay.samplers.draw import Penalties, draw

SETTINGS = [
    Sampling(0.7),
    Sampling(top_k=3),
    Sampling(top_k=99),
    Sampling(1.3, top_p=0.7),
    Sampling(min_p=0.2),
    Sampling(min_p=1.0),
    Sampling(0.8, top_k=6, top_p=0.8, min_p=0.05),
]


def expected_probabilities(logits, sampling):
    logits = logits.double() / sampling.temperature
    logits = MinPLogitsWarper(sampling.min_p)(None, logits)
    logits = TopKLogitsWarper(sampling.top_k or logits.shape[-1])(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)


@pytest.mark.parametrize("sampling", SETTINGS)
def test_tokens_are_drawn_with_the_odds_that_are_recorded(sampling):
    logits, rows = 2 * torch.randn(1, 12), 2000
    expected = expected_probabilities(logits, sampling)[0]
    evenly_spread = torch.arange(rows, dtype=torch.float64) / rows
    drawn = draw(logits.expand(rows, -1), sampling, evenly_spread, support=True, top_logprobs=0)
    assert (drawn.tokens.bincount(minlength=12) / rows - expected).abs().max() <= 1.01 / rows
    torch.testing.assert_close(drawn.logprobs, expected[drawn.tokens].log().float())


@pytest.mark.parametrize("sampling", SETTINGS[1:])
def test_the_support_holds_exactly_the_tokens_that_could_be_drawn(sampling):
    logits = 2 * torch.randn(20, 12)
    drawn = draw(logits, sampling, torch.rand(20, dtype=torch.float64), support=True, top_logprobs=2)
    recorded = torch.zeros(20, 12)
    recorded[torch.arange(20).repeat_interleave(drawn.member_counts), drawn.member_ids] = drawn.member_logprobs.exp()
    expected = expected_probabilities(logits, sampling)
    torch.testing.assert_close(recorded, expected.float())
    assert torch.equal(drawn.member_counts, (expected > 0).sum(-1))


@pytest.mark.parametrize("ties", [2, 40, 400])
@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_every_token_that_ties_with_the_kth_is_kept_and_can_be_drawn(ties, top_p):
    logits, rows = torch.full((500,), -5.0), 4000
    best, *tied = torch.randperm(500)[: 1 + ties].tolist()
    logits[best], logits[tied] = 1.0, 0.5
    expected = logits.double().masked_fill(logits < 0, -torch.inf).softmax(0)
    evenly_spread = torch.arange(rows, dtype=torch.float64) / rows
    sampling = Sampling(top_k=2, top_p=top_p)
    drawn = draw(logits.bfloat16().expand(rows, -1), sampling, evenly_spread, support=True, top_logprobs=0)
    assert drawn.member_ids.view(rows, -1)[0].tolist() == [best, *sorted(tied)]
    assert (drawn.tokens.bincount(minlength=500) / rows - expected).abs().max() <= 1.01 / rows
    torch.testing.assert_close(drawn.logprobs, expected[drawn.tokens].log().float())


def test_a_neighbours_ties_do_not_change_a_rows_token():
    logits, uniforms = torch.randn(50, 300).round(decimals=1), torch.rand(50, dtype=torch.float64)
    alone = draw(logits[1:], Sampling(top_k=9), uniforms[1:], support=True, top_logprobs=0)
    logits[0] = 0
    beside = draw(logits, Sampling(top_k=9), uniforms, support=True, top_logprobs=0)
    assert beside.member_counts.tolist() == [300, *alone.member_counts.tolist()]
    assert torch.equal(beside.tokens[1:], alone.tokens)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(top_k=4)])
def test_the_ends_of_the_unit_interval_never_draw_an_impossible_token(uniform, sampling):
    logits = torch.tensor([[-torch.inf, 0.3, 0.1, -torch.inf]])
    drawn = draw(logits, sampling, torch.tensor([uniform], dtype=torch.float64), support=True, top_logprobs=0)
    assert drawn.tokens.item() == (2 if uniform else 1)


def test_a_row_of_broken_logits_is_marked_and_leaves_the_others_alone():
    logits = torch.tensor([[0.0, torch.nan], [0.0, 0.0], [torch.inf, 0.0], [-torch.inf, -torch.inf]])
    drawn = draw(logits, Sampling(), torch.full((4,), 0.5, dtype=torch.float64), support=True, top_logprobs=0)
    assert drawn.logprobs.isnan().tolist() == [True, False, True, True]


def test_repetition_counts_the_prompt_but_frequency_and_presence_do_not():
    sampling = Sampling(repetition_penalty=2, frequency_penalty=0.25, presence_penalty=0.5, logit_bias={0: 2, 3: 1})
    logits = torch.tensor([[2.0, -2.0, 2.0, 2.0]] * 2)
    penalties = Penalties(sampling, [[3], [0, 1]], logits)
    second = torch.tensor([1])
    penalties.observe(torch.tensor([2]), second)
    penalties.observe(torch.tensor([2]), second)
    assert penalties.apply(logits[:1], second).tolist() == [[(2 + 2) / 2, -2 * 2, 2 / 2 - 2 * 0.25 - 0.5, 2 + 1]]
