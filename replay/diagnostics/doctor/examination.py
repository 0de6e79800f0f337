"""`doctor`: rescore rollouts, measure what each remedy is worth, and name the cause of what remains."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from replay.diagnostics.doctor.diagnosis import Diagnosis, Remedy
from replay.diagnostics.doctor.hypothesis import AS_DECLARED, predict
from replay.diagnostics.doctor.judgement import judge
from replay.diagnostics.doctor.kinds import assumptions, is_ambiguous
from replay.diagnostics.doctor.passes import Pass, Progress, Runner, table_of
from replay.diagnostics.doctor.precision import can_widen, is_half
from replay.diagnostics.doctor.repair import align, repair_routes
from replay.diagnostics.doctor.rounding import measure_rounding
from replay.diagnostics.doctor.selection import default_budget, select
from replay.diagnostics.doctor.summary import disagreement_by_layer, remedy, scored_sample, worst_tokens
from replay.diagnostics.doctor.table import KINDS, Table, columns_for
from replay.errors import ReplayError
from replay.models.wrappers import language_model
from replay.rollouts import Batch, Experience, load
from replay.rollouts.advice import how_to_get
from replay.routing import find_routers
from replay.scoring.validation import check_inputs
from replay.values import integer


def doctor(
    model: nn.Module,
    rollouts: Iterable[Experience] | Batch | str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    max_tokens: int | None = None,
    routes: bool = True,
    fp32: bool = False,
    progress: Progress | None = None,
) -> Diagnosis:
    """Say why the sampler's logprobs and routes differ from this model's. `print` the result for a report.

    The model may be in the middle of training, inside PEFT, DDP or FSDP2. Under FSDP every rank must call this, each
    with its own rollouts or with none, and gets a diagnosis of those.

    Args:
        rollouts: Experiences, a batch, or a path for `load`. Their settings and kind of logprob may be unknown.
        tokenizer: Shows the worst tokens as text.
        max_tokens: Larger data is sampled down to this many tokens, a shared prompt counting once. The default is
            65,536, or 4,096 for a model of over 100M parameters on a CPU.
        routes: Pass False to ignore the recorded routes.
        fp32: Also measure a half-precision model in fp32. That swaps each layer's weights for a moment, so leave it
            off for a model in training.
        progress: Called with a line of text before each forward pass.

    Raises:
        ReplayError: If the rollouts cannot have come from this model, or have no token to score.
    """
    runner = Runner(model, progress or (lambda _: None))
    with runner.session():
        given = _as_sequence(rollouts, language_model(model).config)
        budget = default_budget(model) if max_tokens is None else integer(max_tokens, "max_tokens", minimum=1)
        chosen = select(given, budget)
        if chosen:
            check_inputs(model, chosen)
            chosen = chosen if routes else [replace(each, routed_experts=None) for each in chosen]
            return _examine(runner, chosen, tokenizer, fp32, len(given))
    if not runner.is_sharded:
        raise ReplayError(f"None of the {len(given)} samples has a completion token with a usable logprob.")
    return Diagnosis((), ("This rank has no tokens to examine.",), (), None, (), {}, 0.0, (), (), len(given))


def _as_sequence(rollouts: Any, config: Any) -> Sequence[Experience]:
    if isinstance(rollouts, str | os.PathLike):
        return load(rollouts, config=config)
    if isinstance(rollouts, Batch):
        return rollouts.experiences
    if isinstance(rollouts, Sequence):
        return rollouts
    return list(rollouts) if isinstance(rollouts, Iterable) else [rollouts]


def _examine(runner: Runner, chosen: list[Experience], tokenizer: Any, fp32: bool, total: int) -> Diagnosis:
    samples, sources, columns = dict(enumerate(chosen)), {}, columns_for(chosen)
    for sample, experience in enumerate(chosen):
        if experience.routed_experts is not None:
            samples[sample], sources[sample] = align(experience, find_routers(runner.model))

    own = runner.run("Scoring with the model's own routes", samples, columns, routes=False)
    routed = {sample: samples[sample] for sample in sources}
    recorded = own | runner.run("Scoring with the recorded routes", routed, columns)
    repair = repair_routes(runner, samples, sources, own, recorded, columns)
    judgement = judge(samples, recorded, repair, measure_rounding(runner, repair.samples, own, columns))

    notes = list(assumptions(samples, judgement.kinds))
    if not routed and (own[0].routes is not None):
        notes.append(f"No routes were replayed. {how_to_get('routes', chosen[0].engine)}")
    passes = {"own": own, "recorded": recorded}
    if not is_half(runner.model):
        passes["fp32"] = recorded
    elif fp32 and can_widen(runner.model) and not (repair.orders or repair.shifts or repair.unrelated_layers):
        passes["fp32"] = _fp32_pass(runner, samples, routed, columns)
    tables = {name: _labelled(table_of(each), samples, judgement.kinds) for name, each in passes.items()}

    table = tables["recorded"]
    trainer = predict(table, AS_DECLARED).split(torch.bincount(table.sample).tolist())
    shown = {key: scored_sample(each, recorded[key], trainer[key], tokenizer) for key, each in samples.items()}
    kinds = {judgement.kinds[key] for key, each in samples.items() if is_ambiguous(each)} or {*judgement.kinds.values()}
    return Diagnosis(
        findings=judgement.findings,
        undecided=judgement.undecided,
        notes=tuple(notes),
        logprob_kind=kinds.pop() if len(kinds) == 1 else None,
        remedies=tuple(_remedies(tables, bool(routed))),
        router_disagreement=disagreement_by_layer(shown),
        single_member_share=float((table.in_mask.sum(dim=1) == 1).float().mean()),
        worst_tokens=worst_tokens(shown),
        samples=tuple(shown.values()),
        total_sequences=total,
    )


def _fp32_pass(
    runner: Runner, samples: Mapping[int, Experience], routed: Mapping[int, Experience], columns: int
) -> Pass:
    unrouted = {sample: each for sample, each in samples.items() if sample not in routed}
    return runner.run("Scoring in fp32", routed, columns, fp32=True) | runner.run(
        "Scoring in fp32", unrouted, columns, fp32=True
    )


def _labelled(table: Table, samples: Mapping[int, Experience], kinds: Mapping[int, str | None]) -> Table:
    """With the kind that was found in place of a missing label, which is how training would be run."""
    found = [kinds[sample] if is_ambiguous(each) else None for sample, each in samples.items()]
    indexes = torch.tensor([-1 if kind is None else KINDS.index(kind) for kind in found])[table.sample]
    return replace(table, kind=torch.where(indexes < 0, table.kind, indexes))


def _remedies(tables: Mapping[str, Table], has_routes: bool) -> Iterator[Remedy]:
    has_support = bool(tables["own"].truncated.any())
    for name, source, restrict, is_possible in (
        ("nothing", "own", False, True),
        ("support", "own", True, has_support),
        ("routes", "recorded", False, has_routes),
        ("both", "recorded", True, has_support and has_routes),
        ("fp32", "fp32", True, "fp32" in tables),
    ):
        if is_possible:
            yield remedy(name, tables[source], predict(tables[source], AS_DECLARED, restrict=restrict))
