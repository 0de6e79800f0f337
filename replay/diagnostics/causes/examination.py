"""`doctor`: choose samples, rescore them, and put the diagnosis together."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from replay.diagnostics.budget import select
from replay.diagnostics.causes import passes
from replay.diagnostics.causes.hypothesis import Hypothesis, predict
from replay.diagnostics.causes.judgement import Judgement, is_ambiguous
from replay.diagnostics.causes.passes import Pass, Progress, Runner, Samples
from replay.diagnostics.causes.records import examine_records, trainer_remedy
from replay.diagnostics.causes.repair import Repair, align, repair_routes
from replay.diagnostics.causes.rounding import Rounding
from replay.diagnostics.causes.search import KINDS_BY_PREFERENCE
from replay.diagnostics.causes.table import assumed_sampling, columns_for
from replay.diagnostics.causes.triage import first_look
from replay.diagnostics.diagnosis import Diagnosis, ScoredSample, worst_of
from replay.diagnostics.gradient.study import Study
from replay.diagnostics.remedies import REPLAYS, Remedy, measure_remedy, sequence_sums
from replay.diagnostics.text import Decode, count, decoder_of
from replay.errors import ReplayError
from replay.losses import Recipe
from replay.models.wrappers import input_device, language_model, unwrap
from replay.rollouts import Batch, Experience
from replay.rollouts.advice import how_to_get
from replay.rollouts.files.loading import Reader
from replay.routing import find_routers
from replay.scoring.validation import check_inputs
from replay.values import integer

_LARGE_MODEL = 10**8
_FIRST_LOOK = 0.2  # of the budget


def doctor(
    model: nn.Module | None,
    rollouts: Iterable[Experience] | Batch | str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    max_tokens: int | None = None,
    stop_early: bool = False,
    routes: bool = True,
    fp32: bool = False,
    gradient: bool = False,
    recipe: Recipe | str | None = None,
    parameters: str | None = None,
    progress: Progress | None = None,
) -> Diagnosis:
    """Say why the sampler's logprobs and routes differ from this model's. `print` the result for a report.

    The model may be in the middle of training, inside PEFT, DDP or FSDP2. Under FSDP every rank must call this, each
    with its own rollouts or with none, and gets a diagnosis of those.

    Args:
        model: None examines the data alone, with the trainer's logprobs if a dump has them.
        rollouts: Experiences, a batch, or a path for `load`. Their settings and kind of logprob may be unknown.
        tokenizer: Shows the worst tokens as text.
        max_tokens: Larger data is sampled down to this many tokens, a shared prompt counting once. The default is
            65,536, or 4,096 for a model of over 100M parameters on a CPU.
        stop_early: For such a model on a CPU, look at a fifth of that or more first, and stop there if the verdict is
            clear. A note then says so. The command does this unless it is given --max-tokens.
        routes: Pass False to ignore the recorded routes.
        fp32: Also measure a half-precision model in fp32. That swaps each layer's weights for a moment, so leave it
            off for a model in training.
        gradient: Also measure what the mismatch does to the gradient, with each replay and with `recipe` ("ppo" by
            default). `parameters` is a regular expression for the names to differentiate, in place of the last layers.
        progress: Called with a line of text before each forward pass.

    Raises:
        ReplayError: If the rollouts cannot have come from this model, or have no token to score.
    """
    if model is None and fp32:
        raise ReplayError("fp32=True measures a model in fp32, and there is none. Pass one, or leave that out.")
    if not gradient and (recipe, parameters) != (None, None):
        raise ReplayError("A recipe and parameters say which gradient to measure. Pass gradient=True too.")
    model = None if model is None else unwrap(model)
    with nullcontext() if model is None else passes.session(model):
        given = _as_sequence(rollouts, None if model is None else language_model(model).config)
        is_slow = model is not None and _is_slow(model)
        budget = integer((4096 if is_slow else 65536) if max_tokens is None else max_tokens, "max_tokens", minimum=1)
        if chosen := select(given, budget):
            chosen = chosen if routes else [replace(each, routed_experts=None) for each in chosen]
            study = Study(model, given, recipe or "ppo", parameters) if gradient else None
            if model is None:
                return examine_records(chosen, tokenizer, len(given))
            check_inputs(model, chosen)
            runner = Runner(model, columns_for(chosen), progress)
            found = _examine(runner, chosen, tokenizer, fp32, len(given), budget if stop_early and is_slow else None)
            return replace(found, gradient=study.run(found, budget, routes, progress)) if study else found
    if model is None or not passes.is_sharded(model):
        raise ReplayError(f"None of the {len(given)} samples has a completion token with a usable logprob.")
    return Diagnosis((), ("This rank has no tokens to examine.",), (), None, (), {}, 0.0, (), (), len(given))


def _as_sequence(rollouts: Any, config: Any) -> Sequence[Experience]:
    if isinstance(rollouts, str | os.PathLike):
        return Reader(rollouts, config, uneven_routes=True).load()
    if isinstance(rollouts, Batch):
        return rollouts.experiences
    if isinstance(rollouts, Sequence):
        return rollouts
    return list(rollouts) if isinstance(rollouts, Iterable) else [rollouts]


def _examine(
    runner: Runner, chosen: list[Experience], tokenizer: Any, fp32: bool, total: int, stop_short_of: int | None
) -> Diagnosis:
    """`stop_short_of` is the budget of tokens, if the examination may end before that is spent."""
    samples, sources = dict(enumerate(chosen)), {}
    for key, each in samples.items():
        if each.routed_experts is not None:
            samples[key], sources[key] = align(each, find_routers(runner.model))
    first = list(samples) if stop_short_of is None else first_look(samples, round(_FIRST_LOOK * stop_short_of))
    own, recorded, repair, judgement = _judge(runner, samples, sources, first)
    samples = {key: samples[key] for key in own}

    notes = list(_assumptions(samples, judgement.kinds))
    if not sources and own[first[0]].routes is not None:
        notes.append(f"No routes were replayed. {how_to_get('routes', chosen[0].engine)}")
    if len(samples) < len(chosen):
        notes.append(
            f"Stopped after {len(samples):,} of {count(total, 'sequence')}, as the verdict on them is clear. The model "
            f"did not score the rest, so a fault in only a few of those can be missed. --max-tokens {stop_short_of} "
            f"examines {'all' if len(chosen) == total else f'{len(chosen):,}'} of them."
        )
    # The fitted kind of logprob stands in for a missing label, as training would be run.
    labels = {key: judgement.kinds[key] for key, each in samples.items() if is_ambiguous(each)}
    kinds = {*(labels or judgement.kinds).values()}

    table = passes.table_of(recorded)
    remedies = [
        _remedy(name, recorded if routes else own, labels, support)
        for name, (routes, support) in REPLAYS.items()
        if (sources or not routes) and (table.truncated.any() or not support)
    ]
    if not passes.is_half(runner.model):
        remedies.append(_remedy("fp32", recorded, labels))
    elif fp32 and passes.can_widen(runner.model) and not (repair.orders or repair.shifts):
        remedies.append(_remedy("fp32", runner.run("Scoring in fp32", samples, fp32=True), labels))
    remedies += filter(None, [trainer_remedy(list(samples.values()))])

    decode = decoder_of(tokenizer)
    shown = [_scored_sample(each, labels.get(key), decode) for key, each in recorded.items()]
    by_layer = passes.disagreement_of(recorded, samples).nanmean(dim=0)
    return Diagnosis(
        findings=judgement.findings,
        undecided=judgement.undecided,
        notes=tuple(notes),
        logprob_kind=kinds.pop() if len(kinds) == 1 else None,
        remedies=tuple(remedies),
        router_disagreement={layer: float(share) for layer, share in enumerate(by_layer) if share.isfinite()},
        single_member_share=float((table.in_support.sum(dim=1) == 1).float().mean()),
        worst_tokens=worst_of(shown),
        samples=tuple(shown),
        total_sequences=total,
    )


def _judge(
    runner: Runner, samples: Samples, sources: Mapping[int, list[int]], first: list[int]
) -> tuple[Pass, Pass, Repair, Judgement]:
    """Judge the `first` samples, and all unless those settle it. The passes are without and with recorded routes."""
    own: Pass = {}
    recorded: Pass = {}
    for look in (first, list(samples)):
        fresh = {key: samples[key] for key in look if key not in own}
        own |= runner.run("Scoring with the model's own routes", fresh, routes=False)
        recorded |= runner.run("Scoring with the recorded routes", {key: fresh[key] for key in fresh if key in sources})
        own, recorded = {key: own[key] for key in look}, {key: recorded.get(key, own[key]) for key in look}
        repair = repair_routes(runner, {key: sources[key] for key in look if key in sources}, own, recorded)
        share = len(look) / len(samples)
        judgement = Judgement(own, recorded, repair, Rounding(runner, own, repair.scored, share))
        if share == 1 or judgement.is_settled(share):
            break
    return own, recorded, repair, judgement


def _remedy(name: str, scored: Pass, labels: Mapping[int, str | None], support: bool = True) -> Remedy:
    log_ratios = (
        predict(each.table, Hypothesis(kind=labels.get(key)), restrict=support) - each.table.sampler_logprobs()
        for key, each in scored.items()
    )
    return measure_remedy(name, [*map(sequence_sums, log_ratios)])


def _scored_sample(scored: passes.SamplePass, kind: str | None, decode: Decode | None) -> ScoredSample:
    mask = scored.experience.action_mask
    trainer = torch.full(mask.shape, torch.nan).masked_scatter(mask, predict(scored.table, Hypothesis(kind=kind)))
    return ScoredSample.of(scored.experience, trainer, scored.disagreement, decode)


def _assumptions(samples: Samples, kinds: Mapping[int, str | None]) -> Iterator[str]:
    """Notes on what the data left unsaid. `kinds` holds the kind of logprob that each sample was found to have."""
    if unknown := sum(each.sampling is None for each in samples.values()):
        yield (
            f"No sampling settings came with {count(unknown, 'sequence')}, so temperature 1 without truncation or "
            "penalties was assumed. Training needs them: pass the request, or sampling=, to load or decode."
        )
    if greedy := sum(each.sampling is not None and each.sampling.greedy for each in samples.values()):
        yield f"{count(greedy, 'greedy sequence')} had to be scored at temperature 1, and cannot be trained on."
    for kind in KINDS_BY_PREFERENCE:
        if found := sum(is_ambiguous(each) and kinds[sample] == kind for sample, each in samples.items()):
            yield (
                f"Nothing in {count(found, 'sequence')} states the kind of logprob. The values fit {kind} ones and "
                f'are scored as such; pass logprob_kind="{kind}" to load or decode.'
            )
    rebuilt = [each for key, each in samples.items() if kinds[key] == "processed" and _lacks_support(each)]
    if rebuilt:
        yield (
            f"The truncation of {count(len(rebuilt), 'sequence')} was not recorded, so it is rebuilt from the "
            f"trainer's logits, as rebuild_support=True does. {how_to_get('support', rebuilt[0].engine)}"
        )


def _lacks_support(experience: Experience) -> bool:
    support = experience.support
    return assumed_sampling(experience).truncates and not (support and support.replayed and len(support.ids))


def _is_slow(model: nn.Module) -> bool:
    return input_device(model).type == "cpu" and sum(each.numel() for each in model.parameters()) > _LARGE_MODEL
