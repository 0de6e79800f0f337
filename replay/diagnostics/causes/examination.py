"""`doctor`: choose samples, rescore them, and put the diagnosis together."""

import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from replay.diagnostics.causes.hypothesis import AS_DECLARED, predict
from replay.diagnostics.causes.judgement import assumptions, is_ambiguous, judge
from replay.diagnostics.causes.passes import (
    Progress,
    Runner,
    SamplePass,
    can_widen,
    disagreement_map,
    is_half,
    table_of,
)
from replay.diagnostics.causes.repair import align, repair_routes
from replay.diagnostics.causes.rounding import measure_rounding
from replay.diagnostics.causes.table import KINDS, Table, columns_for
from replay.diagnostics.diagnosis import Diagnosis, ScoredSample
from replay.diagnostics.remedies import REPLAYS, Remedy, measure_remedy, sequence_sums
from replay.diagnostics.tokens import Decode, decoder_of, token_texts, worst_tokens
from replay.errors import ReplayError
from replay.models.wrappers import input_device, language_model
from replay.rollouts import Batch, Experience, load
from replay.rollouts.advice import how_to_get
from replay.routing import find_routers
from replay.scoring.validation import check_inputs
from replay.values import brief, integer

_WORST_TOKENS, _CONTEXT_TOKENS = 8, 12
_LARGE_MODEL = 10**8
_NEIGHBOURS = 4  # taken together, because a group's samples are stored side by side and share their prompt
_FEWEST_SEQUENCES = 8
_SHORTEST_CUT = 64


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
        budget = _default_budget(model) if max_tokens is None else integer(max_tokens, "max_tokens", minimum=1)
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
    judgement = judge(samples, own, recorded, repair, measure_rounding(runner, repair.samples, own, columns))

    notes = list(assumptions(samples, judgement.kinds))
    if not routed and (own[0].routes is not None):
        notes.append(f"No routes were replayed. {how_to_get('routes', chosen[0].engine)}")
    passes = {"own": own, "recorded": recorded}
    if not is_half(runner.model):
        passes["fp32"] = recorded
    elif fp32 and can_widen(runner.model) and not (repair.orders or repair.shifts):
        passes["fp32"] = runner.run("Scoring in fp32", samples, columns, fp32=True)
    tables = {name: _labelled(table_of(each), samples, judgement.kinds) for name, each in passes.items()}

    table = tables["recorded"]
    trainer = predict(table, AS_DECLARED).split(torch.bincount(table.sample).tolist())
    decode = decoder_of(tokenizer)
    shown = [_scored_sample(each, recorded[key], trainer[key], decode) for key, each in samples.items()]
    maps = [each.route_disagreement for each in shown if each.route_disagreement is not None]
    by_layer = torch.cat(maps).nanmean(dim=0) if maps else torch.zeros(0)
    worst = worst_tokens([each.as_tokens() for each in shown], _WORST_TOKENS, _CONTEXT_TOKENS)
    kinds = {judgement.kinds[key] for key, each in samples.items() if is_ambiguous(each)} or {*judgement.kinds.values()}
    return Diagnosis(
        findings=judgement.findings,
        undecided=judgement.undecided,
        notes=tuple(notes),
        logprob_kind=kinds.pop() if len(kinds) == 1 else None,
        remedies=tuple(_remedies(tables, bool(routed))),
        router_disagreement={layer: float(share) for layer, share in enumerate(by_layer) if share.isfinite()},
        single_member_share=float((table.in_support.sum(dim=1) == 1).float().mean()),
        worst_tokens=tuple(token for token in worst if token.sampler_logprob != token.trainer_logprob),
        samples=tuple(shown),
        total_sequences=total,
    )


def _labelled(table: Table, samples: Mapping[int, Experience], kinds: Mapping[int, str | None]) -> Table:
    """The table with the fitted kind of logprob in place of a missing label, as training would be run."""
    found = [kinds[sample] if is_ambiguous(each) else None for sample, each in samples.items()]
    indexes = torch.tensor([-1 if kind is None else KINDS.index(kind) for kind in found])[table.sample]
    return replace(table, kind=torch.where(indexes < 0, table.kind, indexes))


def _remedies(tables: Mapping[str, Table], has_routes: bool) -> Iterator[Remedy]:
    has_support = bool(tables["own"].truncated.any())
    rows = {
        name: (tables["recorded" if routes else "own"], support)
        for name, (routes, support) in REPLAYS.items()
        if (has_routes or not routes) and (has_support or not support)
    }
    for name, (table, support) in (rows | ({"fp32": (tables["fp32"], True)} if "fp32" in tables else {})).items():
        log_ratios = predict(table, AS_DECLARED, restrict=support) - table.sampler_logprobs()
        yield measure_remedy(name, [*map(sequence_sums, log_ratios.split(torch.bincount(table.sample).tolist()))])


def _scored_sample(
    experience: Experience, scored: SamplePass, trainer_logprobs: Tensor, decode: Decode | None
) -> ScoredSample:
    ids, mask = tuple(experience.tokens.tolist()), experience.action_mask
    return ScoredSample(
        origin=str(experience.origin),
        token_ids=ids,
        texts=tuple(token_texts(decode, ids, 0, len(ids))),
        prompt_length=experience.prompt_length,
        sampler_logprobs=experience.logprobs.float().masked_fill(~mask, torch.nan),
        trainer_logprobs=torch.full(mask.shape, torch.nan).masked_scatter(mask, trainer_logprobs),
        route_disagreement=None if experience.routed_experts is None else disagreement_map(experience, scored),
    )


def _default_budget(model: nn.Module) -> int:
    is_slow = input_device(model).type == "cpu" and sum(each.numel() for each in model.parameters()) > _LARGE_MODEL
    return 4096 if is_slow else 65536


def select(experiences: Sequence[Experience], budget: int) -> list[Experience]:
    """Every sample with a token to score, if they fit in `budget` tokens, and otherwise a fixed random choice.

    A prompt counts once however many samples share it. Each sample that comes back has an `origin`.
    """
    everything, is_complete = _fill(_usable(experiences, range(len(experiences))), budget)
    if is_complete:
        return [experience for _, experience in everything]
    starts = list(range(0, len(experiences), _NEIGHBOURS))
    random.Random(0).shuffle(starts)
    order = (index for start in starts for index in range(start, min(start + _NEIGHBOURS, len(experiences))))
    longest = max(_SHORTEST_CUT, budget // min(_FEWEST_SEQUENCES, len(experiences)))
    chosen, _ = _fill(((index, _cut(each, longest)) for index, each in _usable(experiences, order)), budget)
    return [experience for _, experience in sorted(chosen, key=lambda pair: pair[0])]


def _usable(experiences: Sequence[Experience], order: Iterable[int]) -> Iterator[tuple[int, Experience]]:
    for index in order:
        experience = experiences[index]
        if not isinstance(experience, Experience):
            raise ReplayError(f"The doctor takes experiences or a path, not {brief(experience)}. Use replay.decode.")
        if experience.action_mask.any():
            yield index, experience if experience.origin else replace(experience, origin=f"sample {index}")


def _fill(candidates: Iterable[tuple[int, Experience]], budget: int) -> tuple[list[tuple[int, Experience]], bool]:
    """The candidates up to the budget, but at least one, and whether all of them fitted."""
    chosen: list[tuple[int, Experience]] = []
    prompts: set[bytes] = set()
    for index, experience in candidates:
        prompt = experience.tokens[: experience.prompt_length].numpy().tobytes()
        budget -= experience.completion_length if prompt in prompts else len(experience.tokens)
        if budget < 0:
            return chosen or [(index, experience)], False
        chosen.append((index, experience))
        prompts.add(prompt)
    return chosen, True


def _cut(experience: Experience, tokens: int) -> Experience:
    """Shorten a sample, since a few long ones would use up the budget and give no interval."""
    if experience.placeholders:
        return experience
    return experience.truncate(experience.prompt_length + int(experience.action_mask.int().argmax()) + tokens)
