"""Running a model as if at another precision, without a second copy of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from replay.models.wrappers import text_config

_HALF = (torch.bfloat16, torch.float16)
# One rounding to bf16 has a relative error of about 0.0017. A hooked output stands for the two or three roundings
# (weights, products, sums) that lie between it and the next.
_ROUNDING = 0.0017 * 3**0.5


def is_half(model: nn.Module) -> bool:
    return any(parameter.dtype in _HALF for parameter in model.parameters())


@contextmanager
def rounding_noise(model: nn.Module) -> Iterator[None]:
    """Disturb the output of every norm and decoder layer by as much as computing in bf16 would."""
    generators: dict[torch.device, torch.Generator] = {}

    def disturb(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        states = output[0] if isinstance(output, tuple) else output
        if not isinstance(states, Tensor) or not states.is_floating_point():
            return output
        if states.device not in generators:
            generators[states.device] = torch.Generator(states.device).manual_seed(0)
        noise = torch.randn(states.shape, generator=generators[states.device], device=states.device)
        states = (states * (1 + _ROUNDING * noise)).to(states.dtype)
        return (states, *output[1:]) if isinstance(output, tuple) else states

    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    with ExitStack() as stack:
        for module in (*norms, *_decoder_layers(model)):
            stack.enter_context(module.register_forward_hook(disturb))
        yield


def can_widen(model: nn.Module) -> bool:
    """Not if its weights are sharded, offloaded or quantised."""
    return all(
        type(parameter) is nn.Parameter and not parameter.is_meta and parameter.dtype.itemsize > 1
        for parameter in model.parameters()
    )


@contextmanager
def widened(model: nn.Module) -> Iterator[None]:
    """Compute in fp32, holding only one decoder layer at a time in that precision."""
    narrow: dict[nn.Parameter, Tensor] = {}
    # The next layer takes over the last one's buffers. On a CPU, fresh ones would cost a third of the pass.
    spare: dict[torch.Size, list[Tensor]] = defaultdict(list)

    def widen(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter.dtype in _HALF:
                buffers = spare[parameter.shape] if parameter.is_cpu else []
                wide = buffers.pop().copy_(parameter.data) if buffers else parameter.data.float()
                narrow[parameter], parameter.data = parameter.data, wide

    def restore(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter in narrow:
                if parameter.is_cpu:
                    spare[parameter.shape].append(parameter.data)
                parameter.data = narrow.pop(parameter)

    layers = _decoder_layers(model)
    with ExitStack() as stack:
        stack.callback(restore, model.parameters())
        widen(set(model.parameters()) - {parameter for layer in layers for parameter in layer.parameters()})
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: widen(layer.parameters())))
            stack.enter_context(layer.register_forward_hook(lambda layer, *_: restore(layer.parameters())))
        yield


def _decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost list that is as long as the model is deep."""
    depth = getattr(text_config(model), "num_hidden_layers", None)
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(next((stack for stack in stacks if len(stack) == depth), stacks[0] if stacks else []))
