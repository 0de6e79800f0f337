"""Before the Triton kernels score anything, they must reproduce the torch path on the device at hand."""

from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from replay.errors import warn_once
from replay.logprobs.plan import SupportPlan
from replay.logprobs.scorer import Scorer
from replay.logprobs.shaping import Shaping

# Wide enough that the size rule gives these supports to the kernels, and no multiple of a block.
_VOCABULARY = 2309
# Free rows, full rows, and supports of less and more than one block.
_SIZES = (1, 0, 2, 21, 0, 5, 3)
# Enough that the id which every row holds fills several runs of the weight gradient.
_REPEATS = 100


def kernels_usable(device: torch.device, hidden: torch.dtype, weight: torch.dtype, width: int = 64) -> bool:
    """Whether to use the kernels for a head of this kind. The first call for each kind waits for the GPU."""
    return device.type == "cuda" and torch.float64 not in (hidden, weight) and passes(device, hidden, weight, width)


@cache
def passes(device: torch.device, hidden: torch.dtype, weight: torch.dtype, width: int) -> bool:
    try:
        # Whatever the caller is inside of (no_grad, inference mode, a checkpoint) must not see or affect the check.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        ):
            _compare(device, hidden, weight, width)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, may not support this GPU, or may be wrong
        reason = " ".join(str(error).split())[:300]
        warn_once(
            f"The Triton logprob kernels failed their self-check on {device} ({type(error).__name__}: {reason}). "
            "Using the torch path, which gives the same results more slowly."
        )
        return False
    return True


def _compare(device: torch.device, hidden_dtype: torch.dtype, weight_dtype: torch.dtype, width: int) -> None:
    from replay.rollouts import Support

    random = np.random.default_rng(0)
    rows = [[0, *(1 + random.choice(_VOCABULARY - 1, size, replace=False))][:size] for size in _SIZES * _REPEATS]
    tokens = torch.tensor([row[-1] if row else _VOCABULARY - 1 for row in rows])
    plan = SupportPlan(tokens, Support.from_rows(rows), np.ones(len(rows), dtype=bool), _VOCABULARY, device)

    def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(std * random.standard_normal(shape, dtype=np.float32)).to(device, dtype)

    hidden = normal(len(rows), width, dtype=hidden_dtype).requires_grad_()
    weight = normal(_VOCABULARY, width, std=2 / width**0.5, dtype=weight_dtype).requires_grad_()
    logits = normal(len(rows), _VOCABULARY, std=2, dtype=hidden_dtype).requires_grad_()
    scale, upstream = normal(len(rows), std=0.2).exp(), normal(2 * len(rows) + plan.num_members)

    def outcome(scorer: Scorer) -> list[Tensor]:
        found = []
        for result, leaves in (
            (scorer.from_head(hidden, weight, None), [hidden, weight]),
            (scorer.from_logits(logits), [logits]),
        ):
            assert result.members is not None
            values = torch.cat([result.logprobs, result.entropy, result.members.logprobs])
            found += [values, *torch.autograd.grad(values, leaves, upstream)]
        return found

    # The user may have allowed TF32, which the torch path then uses on anything but a half-precision head.
    floor = 2e-5 if hidden_dtype == weight_dtype != torch.float32 else 2e-3
    for transform, entropy_grad in product((None, torch.neg), (False, True)):
        shaping = Shaping(transform, None, scale)
        ours, reference = (outcome(Scorer(tokens.shape, plan, shaping, None, entropy_grad, on)) for on in (True, False))
        for actual, expected in zip(ours, reference, strict=True):
            tolerance = max(4 * torch.finfo(actual.dtype).eps, floor) * expected.abs().max().item()
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
