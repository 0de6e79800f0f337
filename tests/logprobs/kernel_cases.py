"""Checks of the Triton kernels that run alike on a GPU and, with this module as a script, in Triton's interpreter."""

import warnings
from unittest.mock import patch

import torch

from replay.logprobs import Truncation, compute, restricted, self_check, sources
from replay.rollouts import Sampling
from tests.logprobs.reference import assert_matches, gradients_of, outputs_of, random_case, softcap


def always_gathered():
    return patch.multiple(restricted, GPU_COST=1, CPU_BACKWARD_COST=1)


def scored_by_kernels(case, entry="linear", **options):
    with patch.object(compute, "kernels_usable", return_value=True), always_gathered():
        return case.score(entry, **options)


def scored_by_torch(case, entry="linear", **options):
    with patch.object(compute, "kernels_usable", return_value=False):
        return case.score(entry, **options)


def assert_both_paths_match(case, logits=None, *, rounded_terms=False, **options):
    result = scored_by_kernels(case, **options)
    torch.testing.assert_close(outputs_of(result), outputs_of(scored_by_torch(case, **options)), atol=2e-5, rtol=0)
    assert_matches(result, case.expected(logits), case.leaves, rounded_terms=rounded_terms)


def fused_support(device):
    for dtype, width, entropy_grad in (
        (torch.float32, 520, True),
        (torch.bfloat16, 24, False),
        (torch.float16, 8, True),
    ):
        case = random_case([2, 1, 8, 19, 1], vocabulary=21, width=width, dtype=dtype, bias=False, device=device)
        assert_both_paths_match(case, entropy_grad=entropy_grad)


def support_with_bias_and_transform(device):
    case = random_case([2, 1, 9], vocabulary=11, dtype=torch.float32, device=device)
    assert_both_paths_match(case, softcap(case.logits()), logit_transform=softcap, entropy_grad=True)


def support_with_one_input_frozen_and_strided(device):
    for frozen in ("hidden", "weight"):
        case = random_case([2, 1, 9], vocabulary=11, dtype=torch.float32, bias=False, device=device)
        case.hidden = case.hidden.detach().repeat(1, 2)[:, :24].requires_grad_(frozen != "hidden")
        case.weight = case.weight.detach().T.contiguous().T.requires_grad_(frozen != "weight")
        assert_both_paths_match(case)


def weight_gradient_in_runs(device):
    """Each id's members begin and end inside a run, and hold more than one block of whole runs."""
    from replay.logprobs import kernels

    case = random_case([3, 4] * 17 + [2], vocabulary=4, dtype=torch.float32, bias=False, device=device)
    with patch.object(kernels, "SHORTEST_RUN", 3):
        assert_both_paths_match(case)


def full_vocabulary(device):
    """Two tiles, the first of two blocks; one head spans two blocks of picks."""
    with patch.multiple(sources, NARROWEST_TILE=1100, CPU_TILE=1, GPU_TILE=1):
        for dtype, entropy_grad in ((torch.float32, True), (torch.bfloat16, False)):
            case = random_case([0, 40, 3], heads=(1, 2), vocabulary=1300, dtype=dtype, device=device)
            assert_both_paths_match(case, entropy_grad=entropy_grad, rounded_terms=True)
        case = random_case([0, 0], vocabulary=1300, dtype=torch.float32, bias=False, device=device)
        case.weight.requires_grad_(False)
        assert_both_paths_match(case, softcap(case.logits()), logit_transform=softcap)


def hinted_loss(device):
    """Blocks of two rows and of one, each with two tiles and with top logprobs."""

    def loss(logprobs):
        return (logprobs + 4).square().sum()

    case = random_case([0, 3, 0, 2, 4], heads=range(5), vocabulary=45, dtype=torch.float32, device=device)
    with patch.multiple(sources, NARROWEST_TILE=32, CPU_TILE=20, GPU_TILE=20), warnings.catch_warnings():
        warnings.filterwarnings("error", "`loss_hint`")
        ours = torch.autograd.grad(loss(scored_by_kernels(case, loss_hint=loss).logprobs), case.leaves)
    torch.testing.assert_close(ours, torch.autograd.grad(loss(case.expected()[0]), case.leaves), atol=1e-4, rtol=1e-5)


def banned_and_truncated_logits(device):
    logits = torch.randn(2, 4, 70, device=device).bfloat16()
    logits[..., :40] = -torch.inf
    logits.requires_grad_()
    tokens = torch.randint(40, 70, (2, 2))
    for truncation in (None, Truncation.for_sequences([(range(5), 1, range(4), Sampling(1.0, top_k=5))])):
        found = []
        for usable in (True, False):
            with (
                patch.object(compute, "kernels_usable", return_value=usable),
                patch.multiple(sources, NARROWEST_TILE=32, CPU_TILE=1, GPU_TILE=1),
            ):
                result = compute.token_logprobs(logits[:, 1:3], tokens, entropy_grad=True, truncation=truncation)
                found.append((outputs_of(result), gradients_of(outputs_of(result), [logits])))
        torch.testing.assert_close(*found)


def self_check_accepts_these_kernels_and_rejects_wrong_ones(device):
    from replay.logprobs import kernels

    def passes():
        with (
            patch.multiple(self_check, _VOCABULARY=13, _SIZES=(1, 0, 9, 2), _REPEATS=1),
            always_gathered(),
            warnings.catch_warnings(record=True) as caught,
            torch.inference_mode(),
        ):
            warnings.simplefilter("always")
            verdict = self_check.passes.__wrapped__(torch.device(device), torch.float32, torch.float32, 16)
        return verdict, " ".join(str(warning.message) for warning in caught if "self-check" in str(warning.message))

    state = torch.random.get_rng_state()
    assert passes() == (True, "")
    assert torch.equal(torch.random.get_rng_state(), state)
    honest = kernels._weight_gradient
    with patch.object(kernels, "_weight_gradient", lambda *args: 1.02 * honest(*args)):
        verdict, warning = passes()
    assert not verdict
    assert "not close" in warning


CHECKS = [
    fused_support,
    support_with_bias_and_transform,
    support_with_one_input_frozen_and_strided,
    weight_gradient_in_runs,
    full_vocabulary,
    hinted_loss,
    banned_and_truncated_logits,
    self_check_accepts_these_kernels_and_rejects_wrong_ones,
]

if __name__ == "__main__":
    for check in CHECKS:
        torch.manual_seed(0)
        check("cpu")
        print("passed", check.__name__, flush=True)
