"""Run the doctor's forward passes: as the model is, with rounding noise, or in fp32."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from replay.diagnostics.causes.table import Table, tabulate
from replay.distributed import sum_over_ranks
from replay.models.internals import is_sharded_by_fsdp
from replay.models.overrides import own_forward, replaced_forward
from replay.models.wrappers import input_device, layers_of
from replay.precision import HALF_DTYPES, emulated_half_matmuls, without_autocast
from replay.rollouts import Experience, collate
from replay.scoring import HeadInputs, head_inputs
from replay.scoring.head import LinearHead
from replay.scoring.probe import undisturbed

_PADDED_TOKENS_AT_ONCE = 4096
# One rounding to bf16 has a relative error of about 0.0017. A hooked output stands for the two or three roundings
# (weights, products, sums) that lie between it and the next.
_ROUNDING = 0.0017 * 3**0.5


@dataclass(frozen=True)
class SamplePass:
    """One sample in one pass. `routes` [T-1, L, K] is None for a dense model; `disagreement` is as in ScoredSample."""

    experience: Experience
    table: Table
    routes: Tensor | None
    disagreement: Tensor | None


Pass = dict[int, SamplePass]
Samples = Mapping[int, Experience]
Progress = Callable[[str], None]


def table_of(scored: Pass) -> Table:
    return Table.concat([scored[sample].table for sample in sorted(scored)])


def disagreement_of(scored: Pass, samples: Iterable[int]) -> Tensor:
    """[positions, L] the router disagreement of those `samples` that have routes, end to end."""
    maps = [each for sample in samples if (each := scored[sample].disagreement) is not None]
    return torch.cat(maps) if maps else torch.zeros(0, 0)


@contextmanager
def session(model: nn.Module) -> Iterator[None]:
    """Prepare a model that may be in the middle of training for the passes, and leave it as it was afterwards.

    Under FSDP a pass is a collective, but how many the doctor needs depends on what it finds. So ranks announce each
    pass, and one that has finished runs dummy passes until the others have.
    """
    dummy = Experience(tokens=torch.tensor([3, 4, 5]), prompt_length=2, logprobs=torch.zeros(1))
    with undisturbed(model):
        if is_sharded(model):
            _forward(model, [dummy])  # a model's first pass brings others with it, which check its head and attention
        try:
            yield
        finally:
            while is_sharded(model) and sum_over_ranks(torch.tensor(0)):
                _forward(model, [dummy])


@dataclass(frozen=True)
class Runner:
    """Scores samples inside a `session`, into tables that list `columns` tokens a row."""

    model: nn.Module
    columns: int
    progress: Progress | None = None

    def run(self, title: str, samples: Samples, routes: bool = True, noisy: bool = False, fp32: bool = False) -> Pass:
        result: Pass = {}
        for members in _micro_batches(samples):
            if self.progress:
                self.progress(f"{title}: {len(result)} of {len(samples)} sequences")
            if is_sharded(self.model):
                sum_over_ranks(torch.tensor(1))
            with _rounding_noise(self.model) if noisy else _widened(self.model) if fp32 else nullcontext():
                inputs = _forward(self.model, members.values(), routes, fp32)
            result |= _split(inputs, members, self.columns, noisy)
        return result


def _forward(model: nn.Module, samples: Iterable[Experience], routes: bool = False, fp32: bool = False) -> HeadInputs:
    # `collate` would warn that greedy samples cannot be trained on.
    samples = [replace(each, sampling=None) if each.sampling and each.sampling.greedy else each for each in samples]
    with emulated_half_matmuls(input_device(model)) if is_half(model) and not fp32 else nullcontext():
        return head_inputs(model, collate(samples), routes=routes)


def _micro_batches(samples: Samples) -> list[dict[int, Experience]]:
    """Split the samples in the order given, which keeps a group together so that its prompt is shared."""
    batches: list[dict[int, Experience]] = []
    width = 0
    for sample, experience in samples.items():
        width = max(width, len(experience.tokens))
        if not batches or width * (len(batches[-1]) + 1) > _PADDED_TOKENS_AT_ONCE:
            batches.append({})
            width = len(experience.tokens)
        batches[-1][sample] = experience
    return batches


def _split(inputs: HeadInputs, samples: Samples, columns: int, as_bf16: bool) -> Pass:
    head, first_row, result = inputs.head, 0, {}
    if isinstance(head, LinearHead):
        head = replace(head, weight=head.weight.float())  # once, and not for every sample
    for row, (sample, experience) in enumerate(samples.items()):
        with without_autocast(head.logits(slice(0, 0)).device):
            table = tabulate(experience, sample, head, first_row, columns, as_bf16)
        routes = None if inputs.routes is None else inputs.routes[row, : len(experience.tokens) - 1].cpu()
        recorded, differs = experience.routed_experts, None
        if recorded is not None and inputs.route_disagreement is not None:
            differs = inputs.route_disagreement[row, : len(recorded)].cpu().float()
            differs[recorded[..., 0] < 0] = torch.nan
        result[sample] = SamplePass(experience, table, routes, differs)
        first_row += len(table)
    return result


def is_half(model: nn.Module) -> bool:
    return any(parameter.dtype in HALF_DTYPES for parameter in model.parameters())


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_sharded_by_fsdp, model.modules()))


@contextmanager
def _rounding_noise(model: nn.Module) -> Iterator[None]:
    """Disturb the output of every norm and decoder layer by as much as computing in bf16 would."""
    generator_on = cache(lambda device: torch.Generator(device).manual_seed(0))

    def disturb(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        states = output[0] if isinstance(output, tuple) else output
        if not isinstance(states, Tensor) or not states.is_floating_point():
            return output
        noise = torch.randn(states.shape, generator=generator_on(states.device), device=states.device)
        states = (states * (1 + _ROUNDING * noise)).to(states.dtype)
        return (states, *output[1:]) if isinstance(output, tuple) else states

    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    with ExitStack() as stack:
        for module in (*norms, *layers_of(model)):
            stack.enter_context(module.register_forward_hook(disturb))
        for module in (each for each in model.modules() if type(each).__name__.endswith("Indexer")):
            stack.enter_context(replaced_forward(module, _BrokenTies(generator_on).around(own_forward(module))))
        yield


class _BrokenTies(TorchFunctionMode):
    """A sparse-attention indexer scores many positions exactly 0, and each kernel picks among those in its own way."""

    def __init__(self, generator_on: Callable[[torch.device], torch.Generator]) -> None:
        super().__init__()
        self._generator_on = generator_on

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        return wrapped

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk) and args and (scores := args[0]).is_floating_point():
            noise = torch.randn(scores.shape, generator=self._generator_on(scores.device), device=scores.device)
            args = (scores + (1e-20 * noise).to(scores.dtype), *args[1:])
        return func(*args, **(kwargs or {}))


def can_widen(model: nn.Module) -> bool:
    """Whether an fp32 pass is possible: not if the weights are sharded, offloaded or quantised."""
    return all(
        type(parameter) is nn.Parameter and not parameter.is_meta and parameter.dtype.itemsize > 1
        for parameter in model.parameters()
    )


@contextmanager
def _widened(model: nn.Module) -> Iterator[None]:
    """Compute in fp32, holding only one decoder layer at a time in that precision."""
    stored = {parameter: parameter.data for parameter in model.parameters() if parameter.dtype in HALF_DTYPES}

    def show(parameters: Iterable[nn.Parameter], *, wide: bool) -> None:
        for parameter in stored.keys() & parameters:
            parameter.data = stored[parameter].float() if wide else stored[parameter]

    with ExitStack() as stack:
        stack.callback(show, stored, wide=False)
        show(stored.keys() - {each for layer in layers_of(model) for each in layer.parameters()}, wide=True)
        for layer in layers_of(model):
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: show(layer.parameters(), wide=True)))
            stack.enter_context(layer.register_forward_hook(lambda layer, *_: show(layer.parameters(), wide=False)))
        yield
