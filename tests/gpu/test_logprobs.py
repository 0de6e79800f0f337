from contextlib import ExitStack

import pytest
import torch

from benchmarks.timing import sized
from replay.logprobs import LogitAdjustments, Truncation, compute, self_check, sources
from replay.rollouts import Sampling
from tests.logprobs.kernel_cases import CHECKS, always_gathered, scored_by_torch
from tests.logprobs.reference import assert_matches, gradients_of, outputs_of, random_case, softcap

pytestmark = pytest.mark.gpu
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROWS = {"narrow": [1, 5, 33, 2], "wide": sized([900, 2000], [40, 55]), "full": [0], "mixed": [1, 0, 17]}


@pytest.fixture
def large_case(device, monkeypatch):
    """Makes cases that the kernels score. A rehearsal has to insist on them."""
    size = {"vocabulary": sized(20_011, 61), "width": sized(1024, 24), "bias": False, "device": device}
    with ExitStack() as stack:
        if device.type == "cpu":
            monkeypatch.setattr(compute, "kernels_usable", lambda *_: True)
            stack.enter_context(always_gathered())
        yield lambda sizes, dtype=torch.bfloat16: random_case(sizes * sized(128, 1), dtype=dtype, **size)


@pytest.mark.parametrize("check", CHECKS)
def test_kernels(check, device):
    check(device.type)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_self_check_passes(dtype, device, monkeypatch):
    for name, value in sized({}, {"_VOCABULARY": 13, "_SIZES": (1, 0, 9, 2), "_REPEATS": 1}).items():
        monkeypatch.setattr(self_check, name, value)
    assert sized(self_check.kernels_usable, self_check.passes)(device, dtype, dtype, sized(2048, 16))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("frozen", [False, True])
def test_both_paths_match_float64_and_a_fallback_shows(rows, dtype, frozen, large_case):
    case = large_case(ROWS[rows], dtype)
    case.weight.requires_grad_(not frozen)
    for result, fell_back in ((case.score(), False), (scored_by_torch(case), case.hidden.is_cuda)):
        assert result.kernel_fallback == fell_back
        assert_matches(result, case.expected(), case.leaves, rounded_terms=True)


@pytest.mark.filterwarnings("error:`loss_hint`")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hinted_loss_matches_float64(monkeypatch, dtype, large_case):
    def loss(logprobs):
        return (logprobs + 10).square().mean()

    case = large_case([0] * 8, dtype)
    monkeypatch.setattr(sources, sized("GPU_TILE", "CPU_TILE"), sized(2**20, 200))
    ours = torch.autograd.grad(loss(case.score(loss_hint=loss).logprobs), case.leaves)
    for mine, exact in zip(ours, torch.autograd.grad(loss(case.expected()[0]), case.leaves), strict=True):
        assert (mine - exact).float().norm() < max(torch.finfo(dtype).eps, 2e-5) * exact.float().norm()


@pytest.mark.parametrize("rows", ROWS)
def test_gradients_are_bitwise_reproducible(rows, large_case):
    case = large_case(ROWS[rows])
    first, second = (gradients_of(outputs_of(case.score(entropy_grad=True)), case.leaves) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_host_never_waits(rows, rebuilt, large_case, on_waiting):
    case, options = large_case(ROWS[rows]), {}
    if rebuilt:
        tokens, sampling = torch.cat([case.tokens[:1], case.tokens]), Sampling(1.0, top_k=9, presence_penalty=1.0)
        sequences = [(tokens, 1, range(len(case.tokens)), sampling)]
        options = {
            "logit_transform": softcap,
            "adjustments": LogitAdjustments.for_sequences(sequences),
            "truncation": Truncation.for_sequences(sequences),
        }
    assert compute.kernels_usable(case.hidden.device, torch.bfloat16, torch.bfloat16, 1024)
    with on_waiting("error"):
        case.score(**options).logprobs.sum().backward()
    assert case.hidden.grad.isfinite().all()
