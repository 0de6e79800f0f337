"""Replace a router's choice of experts and leave the rest of its arithmetic alone."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Kept = Literal["entropy", "scores", "gradient"]


class Choice:
    """One layer's choice of experts in one forward pass: the routes that it is given, and afterwards what it did.

    Each operation here is a kernel launch in every layer, so whatever can wait is left to `Trace`, which does it for
    all layers at once. It holds no layer number, so that torch.compile can use one graph for all layers.

    Attributes:
        forced: int64 `[N, K]`; a row of -1 is left to the router.
        is_forced: `forced >= 0`, or a bool that holds for all rows.
        kept: What to keep of the router's scores: only `entropy [N]`, `scores [N, E]`, or those with their gradient.
        checkpoint_safe: Whether a second run of the layer during backward will see these routes again.
        own: `[N, K]`, the router's own pick.
        used: `[N, K]`, the ids that the router got back. `None` until it has run.
    """

    def __init__(self, forced: Tensor, is_forced: Tensor | bool, kept: Kept = "scores") -> None:
        self.forced = forced
        self.is_forced = is_forced
        self.kept = kept
        self.checkpoint_safe = True
        self.own: Tensor | None = None
        self.used: Tensor | None = None
        self.entropy: Tensor | None = None
        self.scores: Tensor | None = None
        self.are_logits = True
        self.is_rerun = False

    def needs_own(self) -> bool:
        """Compiled code takes no shortcut, so that forcing, recording and a second run share one graph."""
        return torch.compiler.is_compiling() or not self.is_rerun

    def choose(self, scores: Tensor, own: Tensor | None = None, *, affinities: Tensor | None = None) -> Tensor:
        """The ids `[..., K]` to use, given `scores [..., E]`.

        `affinities` are the router's non-negative scores before any bias or mask. Without them, `scores` are logits.
        """
        self._keep(scores, affinities)
        used = self.forced.to(scores.device)
        if self.needs_own():
            own = self.own = (scores.detach().topk(used.shape[1]).indices if own is None else own).flatten(0, -2).long()
            is_forced = used >= 0 if torch.compiler.is_compiling() else self.is_forced
            if is_forced is False or own.shape != used.shape:  # the caller, who knows the router, reports a wrong shape
                used = own
            elif is_forced is not True:
                used = torch.where(is_forced.to(own.device), used, own)
        self.used = used
        return used if scores.ndim == 2 else used.view(*scores.shape[:-1], -1)

    def pinned(self) -> "Choice":
        """The same choice for a second run, in which a near-tie might otherwise fall the other way."""
        assert self.used is not None
        again = Choice(self.used, True, self.kept)
        again.is_rerun = True
        return again

    def _keep(self, scores: Tensor, affinities: Tensor | None) -> None:
        # An activation with other leading axes is of something other than the tokens.
        if affinities is not None and affinities.shape[:-1].numel() == scores.shape[:-1].numel():
            scores, self.are_logits = affinities[..., : scores.shape[-1]], False
        scores = (scores if self.kept == "gradient" else scores.detach()).flatten(0, -2)
        if self.kept != "entropy":
            self.scores = scores
        elif self.needs_own():
            self.entropy = entropy(probabilities(scores, self.are_logits))


def probabilities(scores: Tensor, are_logits: bool) -> Tensor:
    """The router's distribution over the experts, in fp32 or better."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return scores.softmax(dim=-1) if are_logits else F.normalize(scores, p=1, dim=-1)


def entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities.detach()).sum(dim=-1)


class _TopK(NamedTuple):
    values: Tensor
    indices: Tensor


_TOP_K = (torch.topk, Tensor.topk)
_MASKS = (torch.masked_fill, Tensor.masked_fill)
_ACTIVATIONS = (torch.softmax, Tensor.softmax, F.softmax, torch.sigmoid, Tensor.sigmoid, torch.sqrt, Tensor.sqrt)


class InterceptTopK(TorchFunctionMode):
    """Turn a top-K over all experts into a gather of the chosen ones.

    The family's own code then derives the weights from those ids, so every gating rule works and the router gets its
    gradient. If several calls fit, as with a single expert group, the last one is the choice.
    """

    def __init__(self, choice: Choice, num_experts: int) -> None:
        super().__init__()
        self.choice = choice
        self.num_experts = num_experts
        self.affinities: Tensor | None = None
        self.masked: Tensor | None = None
        self.before_mask: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _TOP_K:
            return self._top_k(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in _MASKS and args and self._spans_experts(result):
            self.masked, self.before_mask = result, self._unmasked(args[0])
        # Inkling scores its shared experts in extra columns.
        elif func in _ACTIVATIONS and result.ndim > 1 and result.shape[-1] >= self.num_experts:
            self.affinities = result
        return result

    def _top_k(self, input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        if k != self.choice.forced.shape[-1] or dim not in (-1, input.ndim - 1) or not self._spans_experts(input):
            return torch.topk(input, k, dim, *args, **kwargs)
        # Detached, because a checkpoint's second run skips this call and must save the same tensors as the first.
        own = torch.topk(input.detach(), k, dim, *args, **kwargs).indices if self.choice.needs_own() else None
        ids = self.choice.choose(input, own, affinities=self.affinities)
        # A group limit masks the experts outside this model's own groups, where a forced expert may well be.
        return _TopK(self._unmasked(input).gather(-1, ids), ids)

    def _spans_experts(self, tensor: Tensor) -> bool:
        return tensor.ndim > 1 and tensor.shape[-1] == self.num_experts

    def _unmasked(self, tensor: Tensor) -> Tensor:
        return self.before_mask if self.before_mask is not None and tensor is self.masked else tensor
