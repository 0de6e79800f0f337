"""Run the doctor's forward passes: as the model is, with rounding noise, or in fp32."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from replay.diagnostics.causes.table import Table, tabulate
from replay.distributed import sum_over_ranks
from replay.models.internals import is_sharded_by_fsdp
from replay.models.wrappers import input_device, text_config, unwrap
from replay.precision import emulated_half_matmuls
from replay.rollouts import Experience, collate
from replay.scoring import HeadInputs, head_inputs
from replay.scoring.head import LinearHead

_PADDED_TOKENS_AT_ONCE = 4096

Progress = Callable[[str], None]
_HALF = (torch.bfloat16, torch.float16)
# One rounding to bf16 has a relative error of about 0.0017. A hooked output stands for the two or three roundings
# (weights, products, sums) that lie between it and the next.
_ROUNDING = 0.0017 * 3**0.5


@dataclass(frozen=True)
class SamplePass:
    """One sample in one pass. `routes` [T-1, L, K] and `disagreement` [T-1, L] are None for a dense model."""

    table: Table
    routes: Tensor | None
    disagreement: Tensor | None


Pass = dict[int, SamplePass]


def table_of(scored: Pass) -> Table:
    return Table.concat([scored[sample].table for sample in sorted(scored)])


def disagreement_map(experience: Experience, scored: SamplePass) -> Tensor:
    """[T-1, L] 1 or 0 where a route was replayed, NaN elsewhere. The sample must have routes."""
    assert experience.routed_experts is not None and scored.disagreement is not None
    return scored.disagreement.float().masked_fill(experience.routed_experts[..., 0] < 0, torch.nan)


class Runner:
    """Runs the passes on a model that may be in the middle of training.

    Under FSDP a pass is a collective, but how many the doctor needs depends on what it finds. So ranks announce each
    pass, and one that has finished runs dummy passes until the others have.
    """

    def __init__(self, model: nn.Module, progress: Progress) -> None:
        self.model, self._progress = unwrap(model), progress
        self._sharded = [module for module in self.model.modules() if is_sharded_by_fsdp(module)]

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Turn off dropout, gradients and compilation, and leave the model as it was afterwards."""
        with ExitStack() as stack:
            # `eval()` may do more than set this flag: transformers also switches to kernels without a backward pass.
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._sharded:
                self._dummy_pass()  # a model's first pass brings others with it, which check its head and attention
                stack.callback(self._wait_for_other_ranks)
            yield

    def run(
        self,
        title: str,
        samples: Mapping[int, Experience],
        columns: int,
        *,
        routes: bool = True,
        noisy: bool = False,
        fp32: bool = False,
    ) -> Pass:
        result: Pass = {}
        for members in _micro_batches(samples):
            self._progress(f"{title}: {len(result)} of {len(samples)} sequences")
            self._any_rank_has_work(True)
            with _rounding_noise(self.model) if noisy else _widened(self.model) if fp32 else nullcontext():
                inputs = self._forward([samples[sample] for sample in members], routes, emulate=not fp32)
            result |= _split(inputs, {sample: samples[sample] for sample in members}, columns, noisy)
        return result

    def _forward(self, experiences: list[Experience], routes: bool, emulate: bool) -> HeadInputs:
        is_slow = emulate and is_half(self.model)
        with emulated_half_matmuls(input_device(self.model)) if is_slow else nullcontext():
            return head_inputs(self.model, collate(map(_hide_greedy, experiences)), routes=routes)

    def _dummy_pass(self) -> None:
        experience = Experience(tokens=torch.tensor([3, 4, 5]), prompt_length=2, logprobs=torch.zeros(1))
        self._forward([experience], routes=False, emulate=True)

    def _any_rank_has_work(self, this_one_has: bool) -> bool:
        return bool(sum_over_ranks(torch.tensor(int(this_one_has)))) if self._sharded else this_one_has

    def _wait_for_other_ranks(self) -> None:
        while self._any_rank_has_work(False):
            self._dummy_pass()
        for module in self._sharded:
            module.reshard()


def _hide_greedy(experience: Experience) -> Experience:
    """Hide greedy sampling from `collate`, which would warn that it cannot be trained on."""
    return replace(experience, sampling=None) if experience.sampling and experience.sampling.greedy else experience


def _micro_batches(samples: Mapping[int, Experience]) -> Iterator[list[int]]:
    """Split the samples in the order given, which keeps a group together so that its prompt is shared."""
    members: list[int] = []
    width = 0
    for sample, experience in samples.items():
        width = max(width, len(experience.tokens))
        if members and width * (len(members) + 1) > _PADDED_TOKENS_AT_ONCE:
            yield members
            members, width = [], len(experience.tokens)
        members.append(sample)
    if members:
        yield members


def _split(inputs: HeadInputs, samples: Mapping[int, Experience], columns: int, round_logits: bool) -> Pass:
    head, first_row, result = inputs.head, 0, {}
    if isinstance(head, LinearHead):
        head = replace(head, weight=head.weight.float())  # once, and not for every sample
    for row, (sample, experience) in enumerate(samples.items()):
        with torch.autocast(head.logits(slice(0, 0)).device.type, enabled=False):
            table = tabulate(experience, sample, head, first_row, columns, round_logits=round_logits)
        routes, disagreement = (
            None if values is None else values[row, : len(experience.tokens) - 1].cpu()
            for values in (inputs.routes, inputs.route_disagreement)
        )
        result[sample] = SamplePass(table, routes, disagreement)
        first_row += len(table)
    return result


def is_half(model: nn.Module) -> bool:
    return any(parameter.dtype in _HALF for parameter in model.parameters())


@contextmanager
def _rounding_noise(model: nn.Module) -> Iterator[None]:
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
    """Whether an fp32 pass is possible: not if the weights are sharded, offloaded or quantised."""
    return all(
        type(parameter) is nn.Parameter and not parameter.is_meta and parameter.dtype.itemsize > 1
        for parameter in model.parameters()
    )


@contextmanager
def _widened(model: nn.Module) -> Iterator[None]:
    """Compute in fp32, holding only one decoder layer at a time in that precision."""
    narrow: dict[nn.Parameter, Tensor] = {}

    def widen(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter.dtype in _HALF:
                narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter in narrow:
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
