"""Join the turns of an episode into one experience."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from replay.errors import ReplayError, warn_once
from replay.rollouts.advice import how_to_get
from replay.rollouts.batch import numbered, route_shape
from replay.rollouts.experience import Experience, WeightSpan
from replay.rollouts.groups import prompt_label
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.support import Support
from replay.values import brief, first, located


def join(turns: Iterable[Experience]) -> Experience:
    """One experience from consecutive turns, each of whose prompts begins with all the tokens of the turn before.

    The first turn's prompt stays the prompt. Tokens added between turns (tools, users, the template) carry no loss.
    Each position keeps the route of the turn that first ran it, since a later turn may have recomputed it under other
    weights; a turn's last token gets its route from the next. The reward and finish reason are the last turn's, and
    the group is the first's.
    """
    turns = list(turns)
    _check_consecutive(turns)
    start, last = turns[0], turns[-1]
    if len(turns) == 1:
        return start
    sampled = [turn for turn in turns if turn.completion_length] or turns
    with_media = next((turn for turn in reversed(turns) if turn.placeholders or turn.multi_modal_inputs), last)
    logprobs, action_mask = _logprobs_and_action_mask(turns)
    spans: list[WeightSpan] = []
    for turn in turns:
        shift = turn.prompt_length - start.prompt_length
        spans += [WeightSpan(version, begin + shift, end + shift) for version, begin, end in turn.weight_versions]
    # Media from later turns are no part of the prompt, and would tell episodes of one prompt apart.
    own_group = prompt_label(start) if with_media.multi_modal_inputs else None
    return Experience(
        tokens=last.tokens,
        prompt_length=start.prompt_length,
        logprobs=logprobs,
        action_mask=action_mask,
        routed_experts=_routes(turns),
        support=_support(turns),
        weight_versions=tuple(spans),
        sampling=_shared(sampled, "sampling"),
        logprob_kind=_shared(sampled, "logprob_kind"),
        engine=_shared(sampled, "engine"),
        reward=first(*(turn.reward for turn in reversed(turns))),
        group=first(*(turn.group for turn in turns), own_group),
        episode=first(*(turn.episode for turn in turns)),
        finish_reason="nan" if any(turn.finish_reason == "nan" for turn in turns) else last.finish_reason,
        stop_reason=last.stop_reason,
        multi_modal_inputs=with_media.multi_modal_inputs,
        placeholders=with_media.placeholders,
        prompt_embeds=start.prompt_embeds,
        is_token_ids=start.is_token_ids,
        assistant_tokens_mask=start.assistant_tokens_mask,
        info={name: value for turn in turns for name, value in turn.info.items()},
        origin=start.origin,
    )


def _check_consecutive(turns: Sequence[Experience]) -> None:
    if not turns:
        raise ReplayError("join needs at least one turn.")
    for turn in turns:
        if not isinstance(turn, Experience):
            raise ReplayError(f"join takes one experience per turn, not {brief(turn)}. decode returns a list of them.")
    for number, (earlier, turn) in enumerate(pairwise(turns), 1):
        with located(numbered(turn, "Turn", number)):
            _check_extends(earlier.tokens, turn.tokens[: turn.prompt_length])
            embedded = turn.is_token_ids is None or not turn.is_token_ids[turns[0].prompt_length :].all()
            if turn.prompt_embeds is not None and embedded:
                raise ReplayError("It has embeddings beyond the first turn's prompt. Train on such turns one by one.")


def _check_extends(history: Tensor, prompt: Tensor) -> None:
    shared = min(len(history), len(prompt))
    differs = (history[:shared] != prompt[:shared]).nonzero()
    if not len(differs) and shared == len(history):
        return
    position = int(differs[0]) if len(differs) else shared
    found = f"has token {int(prompt[position])}" if position < len(prompt) else "ends"
    raise ReplayError(
        f"Its prompt does not extend the turn before: at position {position} it {found}, where that turn has token "
        f"{int(history[position])}. A chat template may have dropped or re-tokenised earlier text. Build each prompt "
        "from the previous token ids, or start a new sample here."
    )


def _logprobs_and_action_mask(turns: Sequence[Experience]) -> tuple[Tensor, Tensor]:
    length, prompt_length = len(turns[-1].tokens), turns[0].prompt_length
    logprobs, mask = torch.zeros(length, dtype=turns[0].logprobs.dtype), torch.zeros(length, dtype=torch.bool)
    for turn in turns:
        logprobs[turn.prompt_length : len(turn.tokens)] = turn.logprobs
        mask[turn.prompt_length : len(turn.tokens)] = turn.action_mask
        # The template's spans can only take loss away: a token that no turn sampled has no logprob to compare with.
        if turn.assistant_tokens_mask is not None:
            if mask[: turn.prompt_length].any() and not turn.assistant_tokens_mask.any():
                warn_once(
                    "A turn's assistant_tokens_mask is all 0, so the turns before it carry no loss. A chat template "
                    "without {% generation %} blocks gives such a mask: leave it out of the request."
                )
            mask[: turn.prompt_length] &= turn.assistant_tokens_mask
    return logprobs[prompt_length:].clone(), mask[prompt_length:].clone()


def _routes(turns: Sequence[Experience]) -> Tensor | None:
    if (shape := route_shape(turns, "Turn")) is None:
        return None
    routes, filled = torch.full((len(turns[-1].tokens) - 1, *shape), NOT_RECORDED, dtype=torch.int16), 0
    for turn in turns:
        if turn.routed_experts is not None:
            routes[filled : len(turn.tokens) - 1] = turn.routed_experts[filled:]
        elif not turn.completion_length:
            continue
        else:
            cure = how_to_get("routes", turn.engine)
            warn_once(f"Some turns have no routes, so their positions count as not recorded. {cure}")
        filled = len(turn.tokens) - 1
    return routes


def _support(turns: Sequence[Experience]) -> Support | None:
    recorded = [turn.support for turn in turns if turn.support is not None and len(turn.support.ids)]
    if not recorded:
        return None
    replayed = any(support.replayed for support in recorded)
    parts, position = [], turns[0].prompt_length
    for turn in turns:
        parts.append(Support.empty(turn.prompt_length - position))
        if turn.support is not None and turn.support.replayed == replayed:
            parts.append(turn.support)
        else:
            parts.append(Support.empty(turn.completion_length))
            if replayed and turn.completion_length:
                cure = how_to_get("support", turn.engine)
                warn_once(f"Some turns have no sampling mask, so their rows count as not recorded. {cure}")
        position = len(turn.tokens)
    return Support.concat(parts)


def _shared(turns: Sequence[Experience], name: str) -> Any:
    """The value that all turns have. It is unknown for the whole if it is unknown for any."""
    values = list(dict.fromkeys(getattr(turn, name) for turn in turns))
    known = [value for value in values if value is not None]
    if len(known) > 1:
        raise ReplayError(
            f"The turns differ in {name}: {known[0]!r} and {known[1]!r}. One experience has one setting, so sample "
            "every turn alike or train on them one by one."
        )
    return values[0] if len(values) == 1 else None
