import pytest
import torch

from replay.logprobs import LogitAdjustments, Truncation, compute, self_check, sources
from replay.rollouts import Sampling
from tests.logprobs.kernel_cases import CHECKS, scored_by_torch
from tests.logprobs.reference import assert_matches, gradients_of, outputs_of, random_case, softcap

pytestmark = pytest.mark.gpu
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROWS = {"narrow": [1, 5, 33, 2], "wide": [900, 2000], "full": [0], "mixed": [1, 0, 17]}


def large_case(sizes, dtype=torch.bfloat16):
    return random_case(sizes * 128, vocabulary=20_011, width=1024, dtype=dtype, bias=False, device="cuda")


@pytest.mark.parametrize("check", CHECKS)
def test_kernels(check):
    check("cuda")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_self_check_passes(dtype):
    assert self_check.kernels_usable(torch.device("cuda", 0), dtype, dtype, 2048)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("frozen", [False, True])
def test_both_paths_match_float64_and_a_fallback_shows(rows, dtype, frozen):
    case = large_case(ROWS[rows], dtype)
    case.weight.requires_grad_(not frozen)
    for result, fell_back in ((case.score(), False), (scored_by_torch(case), True)):
        assert result.kernel_fallback == fell_back
        assert_matches(result, case.expected(), case.leaves, rounded_terms=True)


@pytest.mark.filterwarnings("error:`loss_hint`")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hinted_loss_matches_float64(monkeypatch, dtype):
    def loss(logprobs):
        return (logprobs + 10).square().mean()

    case = large_case([0] * 8, dtype)
    monkeypatch.setattr(sources, "GPU_TILE", 2**20)
    ours = torch.autograd.grad(loss(case.score(loss_hint=loss).logprobs), case.leaves)
    for mine, exact in zip(ours, torch.autograd.grad(loss(case.expected()[0]), case.leaves), strict=True):
        assert (mine - exact).float().norm() < max(torch.finfo(dtype).eps, 2e-5) * exact.float().norm()


@pytest.mark.parametrize("rows", ROWS)
def test_gradients_are_bitwise_reproducible(rows):
    case = large_case(ROWS[rows])
    first, second = (gradients_of(outputs_of(case.score(entropy_grad=True)), case.leaves) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_host_never_waits(rows, rebuilt):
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
    torch.cuda.set_sync_debug_mode("error")
    try:
        case.score(**options).logprobs.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert case.hidden.grad.isfinite().all()
