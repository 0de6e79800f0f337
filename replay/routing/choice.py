"""Replace a router's choice of experts and leave the rest of its arithmetic alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Choice:
    """One layer's choice in one forward pass: what is asked of it, and afterwards what it did.

    It holds no layer number, so that torch.compile can use one graph for all layers.

    Attributes:
        forced: int16 `[N, K]`; a row of -1 is left to the router.
        checkpoint_safe: Whether a second run of the layer during backward will see these routes again.
        own: int16 `[N, K]`, the router's own pick. `None` until it has picked.
        entropy: `[N]`, of the router's distribution over experts.
        probabilities: That distribution, `[N, E]` with gradient, if `keep_probabilities`.
    """

    def __init__(self, forced: Tensor, *, keep_probabilities: bool = False, checkpoint_safe: bool = True) -> None:
        self.forced = forced
        self.keep_probabilities = keep_probabilities
        self.checkpoint_safe = checkpoint_safe
        self.own: Tensor | None = None
        self.entropy: Tensor | None = None
        self.probabilities: Tensor | None = None

    def choose(self, scores: Tensor, own: Tensor | None = None, *, affinities: Tensor | None = None) -> Tensor:
        """The ids `[..., K]` to use, given `scores [..., E]`.

        `affinities` are the router's non-negative scores before any bias or mask. Without them, `scores` are logits.
        """
        if own is None:
            own = scores.detach().topk(self.forced.shape[-1]).indices
        self.own = own.reshape(-1, own.shape[-1]).to(torch.int16)
        self._observe(scores, affinities)
        if self.own.shape != self.forced.shape:
            return own  # the caller reports this, and knows the router's name
        forced = self.forced.to(own.device).view(own.shape)
        return torch.where(forced >= 0, forced, own)

    def pinned(self) -> "Choice":
        """The same choice for a second run, in which a near-tie might otherwise fall the other way."""
        assert self.own is not None
        forced = self.forced.to(self.own.device)
        return Choice(torch.where(forced >= 0, forced, self.own), keep_probabilities=self.keep_probabilities)

    def _observe(self, scores: Tensor, affinities: Tensor | None) -> None:
        num_experts = scores.shape[-1]
        if affinities is not None and affinities.shape[:-1].numel() != scores.shape[:-1].numel():
            affinities = None  # an activation of something other than the tokens
        source = scores if affinities is None else affinities[..., :num_experts]
        source = source if self.keep_probabilities else source.detach()
        source = source.reshape(-1, num_experts).to(torch.promote_types(source.dtype, torch.float32))
        probabilities = source.softmax(dim=-1) if affinities is None else F.normalize(source, p=1, dim=-1)
        self.entropy = torch.special.entr(probabilities.detach()).sum(dim=-1)
        if self.keep_probabilities:
            self.probabilities = probabilities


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
        result = func(*args, **kwargs)
        if func in _TOP_K:
            return self._replace(result, *args, **kwargs)
        if func in _MASKS and args and self._spans_experts(result):
            self.masked, self.before_mask = result, self._unmasked(args[0])
        # Inkling scores its shared experts in extra columns.
        elif func in _ACTIVATIONS and result.ndim > 1 and result.shape[-1] >= self.num_experts:
            self.affinities = result
        return result

    def _replace(self, own: Any, /, input: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> Any:
        if k != self.choice.forced.shape[-1] or dim not in (-1, input.ndim - 1) or not self._spans_experts(input):
            return own
        ids = self.choice.choose(input, own[1], affinities=self.affinities)
        # A group limit masks the experts outside this model's own groups, where a forced expert may well be.
        return _TopK(self._unmasked(input).gather(-1, ids), ids)

    def _spans_experts(self, tensor: Tensor) -> bool:
        return tensor.ndim > 1 and tensor.shape[-1] == self.num_experts

    def _unmasked(self, tensor: Tensor) -> Tensor:
        return self.before_mask if self.before_mask is not None and tensor is self.masked else tensor
