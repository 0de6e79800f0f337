"""Gradients of some of a model's parameters, as short vectors with the same inner products."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.models.internals import is_sharded_by_fsdp
from replay.models.wrappers import language_model, layers_of
from replay.values import brief

# Only these keep their activations and run backward.
_LAST_LAYERS = 4
_MATRIX_ENTRIES = 2**18


class Subset:
    """The parameters whose names match `pattern`, or else those that train in the last layers.

    Of each large matrix a fixed random choice of entries is kept, scaled so that inner products are unbiased.
    """

    def __init__(self, model: nn.Module, pattern: str | None) -> None:
        if any(map(is_sharded_by_fsdp, model.modules())):
            raise ReplayError(
                "The gradient cannot be measured under FSDP, which would reduce it into the training gradients. "
                "Run replay doctor --gradient on a checkpoint."
            )
        self._model = model
        self._parameters = _in_last_layers(model) if pattern is None else _matching(model, pattern)
        if not self._parameters or any(each.is_meta for each in self._parameters):
            raise ReplayError(
                "The gradient needs parameters that are neither quantised nor offloaded. Name some with --parameters, "
                "or load the model as your trainer does."
            )
        self.size = sum(each.numel() for each in self._parameters)
        roots = sum(math.sqrt(each.numel()) for each in self._parameters if each.ndim > 1)
        generator = torch.Generator().manual_seed(0)

        def entries(parameter: Tensor) -> Tensor:
            size = parameter.numel()
            # A vector is kept whole, because a few outlying channels can hold most of its gradient.
            is_whole = parameter.ndim < 2 or self.size <= _MATRIX_ENTRIES
            kept = size if is_whole else min(size, math.ceil(_MATRIX_ENTRIES * math.sqrt(size) / roots))
            offsets = torch.rand(kept, generator=generator, dtype=torch.float64)
            return ((torch.arange(kept) + offsets) * (size / kept)).long().to(parameter.device)

        self._entries = list(map(entries, self._parameters))
        self.kept = sum(map(len, self._entries))

    @contextmanager
    def differentiated(self) -> Iterator[None]:
        """Let only these parameters ask for a gradient, and put every flag back afterwards."""
        chosen = set(self._parameters)
        with ExitStack() as stack, torch.enable_grad():
            for parameter in self._model.parameters():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(parameter in chosen)
            yield

    def gradient(self, loss: Tensor) -> Tensor:
        """[kept] on the host. The graph stays, and no `.grad` is read or written."""
        if not loss.requires_grad:
            raise ReplayError("The logprobs do not depend on the chosen parameters. Name others with --parameters.")
        pieces = [torch.zeros(len(entries)) for entries in self._entries]

        def keep(number: int, gradient: Tensor) -> Tensor:
            entries = self._entries[number]
            pieces[number] = gradient.take(entries).float() * math.sqrt(gradient.numel() / len(entries))
            # Autograd holds on to what this returns, so only one tensor's whole gradient exists at a time.
            return gradient.new_zeros(()).expand_as(gradient)

        with ExitStack() as stack:
            for number, parameter in enumerate(self._parameters):
                stack.enter_context(parameter.register_hook(partial(keep, number)))
            torch.autograd.grad(loss, self._parameters, retain_graph=True, allow_unused=True)
        flat = torch.cat([piece.cpu() for piece in pieces])
        if not flat.isfinite().all():
            raise ReplayError("The model's gradient is not finite. If it runs in float16, use --dtype bfloat16.")
        return flat


def _differentiable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: each
        for name, each in model.named_parameters()
        if each.is_floating_point() and each.dtype.itemsize > 1 and each.numel()
    }


def _in_last_layers(model: nn.Module) -> list[nn.Parameter]:
    named = _differentiable(model)
    # An adapter that was loaded for inference is frozen along with its base.
    adapters = [each for name, each in named.items() if "lora_" in name]
    trained = [each for each in named.values() if each.requires_grad] or adapters or list(named.values())
    layers = [set(layer.parameters()) for layer in layers_of(language_model(model).get_decoder())]
    last = set().union(*[layer for layer in layers if not layer.isdisjoint(trained)][-_LAST_LAYERS:])
    return [each for each in trained if each in last] or trained


def _matching(model: nn.Module, pattern: str) -> list[nn.Parameter]:
    named = _differentiable(model)
    try:
        found = [each for name, each in named.items() if re.search(pattern, name)]
    except (re.error, TypeError) as error:
        raise ReplayError(f"--parameters {brief(pattern)} is not a regular expression: {error}.") from None
    if named and not found:
        raise ReplayError(f"--parameters {brief(pattern)} matches no name. They look like {[*named][len(named) // 2]}.")
    return found
