"""The rules as a sampler calls them, with one number for each setting."""

import pytest
import torch

from replay.sampling import Sampling, lowest_kept, penalised
from tests.logprobs.engines import adjusted, survivors
from tests.logprobs.test_truncation import SETTINGS


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("sampling", SETTINGS)
def test_the_cut_off_keeps_what_the_engine_keeps(engine, sampling):
    logits = 2 * torch.randn(8, 40, dtype=torch.float64)
    settings = (sampling.top_k, sampling.top_p, sampling.min_p, engine == "sglang")
    kept = logits >= lowest_kept(logits, *settings)
    assert [row.nonzero()[:, 0].tolist() for row in kept] == [sorted(survivors(x, sampling, engine)) for x in logits]
    assert lowest_kept(logits.to("meta"), *settings).shape == (8, 1)


def test_top_p_counts_the_ties_beyond_top_k():
    """The likeliest token holds 0.6 of the first two, but only a third of the four that top-k keeps."""
    logits = torch.tensor([[0.3, 0.2, 0.2, 0.2, 0.1]]).log()
    assert (logits >= lowest_kept(logits, 2, 0.5, 0.0)).sum() == 4


def test_only_sglang_keeps_the_token_after_top_p_is_met_exactly():
    logits = torch.tensor([[1e-30, 0, 0, 0]])  # four equal masses, of which one ranks first
    kept = [(logits >= lowest_kept(logits, None, 0.25, 0.0, sglang)).sum().item() for sglang in (False, True)]
    assert kept == [1, 4]


def test_penalties_follow_vllm():
    sampling = Sampling(repetition_penalty=1.7, presence_penalty=0.6, frequency_penalty=-0.3, logit_bias={3: -4.0})
    logits, prompt, output = torch.randn(8, dtype=torch.float64), [0, 3, 5], [3, 1, 1]
    counts = [torch.tensor(ids).bincount(minlength=8) for ids in (output, prompt)]
    bias = -4.0 * (torch.arange(8) == 3)
    ours = penalised(logits, counts[0], counts[1] > 0, bias=bias, repetition=1.7, frequency=-0.3, presence=0.6)
    torch.testing.assert_close(ours, adjusted(logits, prompt, output, sampling, "vllm"), atol=1e-14, rtol=0)
