"""The doctor's forward passes, on a model that may be in the middle of training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from replay.diagnostics.doctor.precision import is_half, rounding_noise, widened
from replay.diagnostics.doctor.table import Table, tabulate
from replay.models.wrappers import input_device, unwrap
from replay.precision import emulated_half_matmuls
from replay.rollouts import Experience, collate
from replay.scoring import HeadInputs, head_inputs
from replay.scoring.head import LinearHead

_PADDED_TOKENS_AT_ONCE = 4096

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Scored:
    """One sample in one pass. `routes` [T-1, L, K] and `disagreement` [T-1, L] are None for a dense model."""

    table: Table
    routes: Tensor | None
    disagreement: Tensor | None


Pass = dict[int, Scored]


def table_of(scored: Pass) -> Table:
    return Table.concat([scored[sample].table for sample in sorted(scored)])


class Runner:
    """Under FSDP a forward pass is a collective, but how many the doctor needs depends on what it finds.

    So ranks announce each pass, and one that has finished keeps the others company with dummy passes.
    """

    def __init__(self, model: nn.Module, progress: Progress) -> None:
        self.model, self._progress = unwrap(model), progress
        self._sharded = [module for module in self.model.modules() if hasattr(module, "_get_fsdp_state")]

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded)

    @contextmanager
    def session(self) -> Iterator[None]:
        """No dropout, gradient or compilation inside; afterwards the model is as it was."""
        with ExitStack() as stack:
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
            self.model.eval()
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
            with rounding_noise(self.model) if noisy else widened(self.model) if fp32 else nullcontext():
                inputs = self._forward([samples[sample] for sample in members], routes, emulate=not fp32)
            result |= _split(inputs, {sample: samples[sample] for sample in members}, columns, noisy)
        return result

    def _forward(self, experiences: list[Experience], routes: bool, emulate: bool) -> HeadInputs:
        is_slow = emulate and is_half(self.model)
        with emulated_half_matmuls(input_device(self.model)) if is_slow else nullcontext():
            return head_inputs(self.model, collate(map(_unlabelled, experiences)), routes=routes)

    def _dummy_pass(self) -> None:
        experience = Experience(tokens=torch.tensor([3, 4, 5]), prompt_length=2, logprobs=torch.zeros(1))
        self._forward([experience], routes=False, emulate=True)

    def _any_rank_has_work(self, this_one_has: bool) -> bool:
        if not self._sharded:
            return this_one_has
        count = torch.tensor(int(this_one_has), device=input_device(self.model))
        dist.all_reduce(count)
        return bool(count)

    def _wait_for_other_ranks(self) -> None:
        while self._any_rank_has_work(False):
            self._dummy_pass()
        for module in self._sharded:
            module.reshard()


def _unlabelled(experience: Experience) -> Experience:
    """`collate` warns that greedy samples cannot be trained on, which is not the question here."""
    return replace(experience, sampling=None) if experience.sampling and experience.sampling.greedy else experience


def _micro_batches(samples: Mapping[int, Experience]) -> Iterator[list[int]]:
    """In the order given, which keeps a group together so that its prompt is shared."""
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
        result[sample] = Scored(table, routes, disagreement)
        first_row += len(table)
    return result
