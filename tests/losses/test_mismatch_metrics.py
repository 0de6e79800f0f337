"""The mismatch metrics against NumPy in float64."""

import math

import numpy as np
import pytest
import torch

import replay
from replay.losses import correct
from tests.losses.steps import RECIPES, Step


@pytest.fixture(scope="module")
def measured():
    generator = torch.Generator().manual_seed(0)
    sampler = -torch.empty(6, 5000).exponential_(0.7, generator=generator)
    logprobs = sampler + 0.05 * torch.randn(6, 5000, generator=generator) * (1 - 2 * sampler) - 0.01
    logprobs[2, 7] = sampler[2, 7] + 3.5
    mask = torch.arange(5000) < torch.tensor([[5000], [4500], [300], [0], [17], [2000]])
    staleness = torch.randint(12, (6, 5000), generator=generator)
    reduced = correct(logprobs, sampler, torch.ones(6), mask, staleness=staleness).metrics.reduce()
    axes = {"position": torch.arange(5000).expand(6, -1), "probability": sampler.exp(), "staleness": staleness}
    return reduced, (logprobs - sampler)[mask].double().numpy(), {name: x[mask].numpy() for name, x in axes.items()}


def test_token_statistics(measured):
    reduced, d, axes = measured
    ratio = np.exp(d)
    expected = {
        "tokens": len(d),
        "k1": -d.mean(),
        "k3": (ratio - 1 - d).mean(),
        "ratio_mean": ratio.mean(),
        "chi2_token": (ratio**2).mean() - 1,
        "ess": ratio.mean() ** 2 / (ratio**2).mean(),
        "ratio_min": ratio.min(),
        "ratio_max": math.exp(3.5),
        "abs_log_ratio_mean": abs(d).mean(),
        "abs_log_ratio_max": abs(d).max(),
        "beyond_2_share": (np.maximum(ratio, 1 / ratio) > 2).mean(),
        "staleness_mean": axes["staleness"].mean(),
        "staleness_max": 11,
    }
    assert {name: reduced[f"mismatch/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_histogram_and_its_quantiles(measured):
    reduced, d, _ = measured
    histogram = reduced.histograms["mismatch/log_ratio"]
    # Bins are closed on the side nearer to 0; NumPy's on the left.
    assert list(histogram.counts) == np.histogram(d * (1 + 1e-12), histogram.edges)[0].tolist()
    for percent in (1, 10, 50, 90, 99):
        assert math.log(reduced[f"mismatch/ratio_p{percent:02d}"]) == pytest.approx(np.percentile(d, percent), rel=0.05)


@pytest.mark.parametrize(
    ("axis", "edges"),
    [
        ("position", [0, 16, 64, 256, 1024, 4096, 9999]),
        ("probability", [0, 0.01, 0.1, 0.5, 0.9, 1]),
        ("staleness", [0, 1, 2, 4, 8, 99]),
    ],
)
def test_buckets(measured, axis, edges):
    reduced, d, axes = measured
    counts = np.histogram(axes[axis], edges)[0]
    k1, k3 = (np.histogram(axes[axis], edges, weights=values)[0] / counts for values in (-d, np.expm1(d) - d))
    for name, expected in {"k1": k1, "k3": k3, "share": counts / len(d)}.items():
        ours = [value for key, value in reduced.items() if key.startswith(f"mismatch_by_{axis}/{name}_")]
        assert ours == pytest.approx(expected.tolist(), rel=1e-4)


def test_extremes_ignore_padding_and_the_histogram_holds_clamped_tokens():
    sampler = torch.tensor([[-1.0, -300.0, -1.0]])
    logprobs = torch.tensor([[-0.5, -1.0, -1.0]])
    reduced = correct(logprobs, sampler, torch.ones(1), torch.tensor([[1, 1, 0]])).metrics.reduce()
    assert reduced["mismatch/ratio_min"] == pytest.approx(math.exp(0.5))
    assert reduced["mismatch/abs_log_ratio_max"] == 299
    assert reduced.histograms["mismatch/log_ratio"].counts[-1] == 1


def test_k3_keeps_its_precision_for_gaps_near_rounding():
    sampler = torch.zeros(1, 100)
    k3 = correct(sampler - 1e-3, sampler, torch.ones(1), torch.ones(1, 100)).metrics["mismatch/k3"]
    assert k3 == pytest.approx(math.expm1(-1e-3) + 1e-3, rel=1e-3)


def test_exact_divergences_cover_the_supports_whose_logprobs_are_complete():
    step = Step()
    step.member_logprobs[1, 2, 3] = math.nan
    covered = step.mask & ~step.member_logprobs.isnan().any(-1)
    p, q = step.logits.detach().gather(-1, step.ids).softmax(-1)[covered], step.member_logprobs.exp()[covered]
    metrics = step.whole(RECIPES["ppo"])[1]
    assert metrics["mismatch/support_kl"] == pytest.approx((q * (q / p).log()).sum(-1).mean().item())
    assert metrics["mismatch/support_tv"] == pytest.approx((p - q).abs().sum(-1).mean().item() / 2)


def test_optional_inputs_do_not_change_the_keys():
    batch = Step().micro_batch()
    bare = replay.policy_loss(batch.logprobs, batch.sampler_logprobs, batch.advantages, batch.mask)
    assert bare.metrics.keys() == batch.loss(RECIPES["score_centering"]).metrics.keys()
