"""`Experience`: one sampled sequence and everything recorded about how it was sampled."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from torch import Tensor

from replay.errors import ReplayError
from replay.rollouts.advice import how_to_get
from replay.rollouts.routes import as_routes
from replay.rollouts.support import Support, check_holds_sampled, is_replayed
from replay.sampling import Sampling
from replay.values import any_tensor, as_list, brief, expect, flags, floats, get, integer, located, tensor, token_ids

LogprobKind = Literal["raw", "tempered", "processed"]
Engine = Literal["vllm", "sglang"]

MAX_TOKENS = 2**24
# vLLM's stand-in for -inf and NaN over HTTP. It passes a finiteness check and then overflows the ratio.
LOGPROB_SENTINEL = -9999.0
# The key of `Experience.info` that holds the trainer's own logprob of each completion token, for the doctor.
TRAINER_LOGPROBS = "trainer_logprobs"


class WeightSpan(NamedTuple):
    """Completion tokens `start` up to but not including `end` were sampled by the weights labelled `version`."""

    version: str
    start: int
    end: int

    @property
    def step(self) -> int:
        """The number that ends the label. Engines say "default" until the trainer first sets one: that is step 0."""
        if self.version == "default":
            return 0
        number = re.search(r"(?<![0-9a-zA-Z.])[a-zA-Z]*([0-9]{1,15})$", self.version)
        if number is None:
            raise ReplayError(
                f"Weight version {brief(self.version)} does not end in a step number, so its age is unknown. "
                'Label weights like "12" or "step-12".'
            )
        return int(number[1])


class Placeholder(NamedTuple):
    """`length` tokens from position `offset` stand for one image, clip or sound; `is_embed` says which of them do."""

    offset: int
    length: int
    is_embed: tuple[bool, ...] | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Experience:
    """T tokens, of which the first P are the prompt and the other C the completion.

    Takes lists, arrays or tensors on any device, validates them, and holds host tensors. `dataclasses.replace`
    gives a changed copy and validates again.

    Attributes (docs/rollouts.md has them all):
        tokens: [T] int64.
        logprobs: [C] the sampler's. A null, NaN, infinite or -9999 value is held as NaN, and its token is masked out.
        routed_experts: [T-1, L, K] int16, -1 where not recorded. Row t belongs to input token t. The layer axis is
            the engine's own, in which a layer without a router is all zeros.
        support: one row per completion token.
        action_mask: [C] bool, true for the tokens that carry loss. Defaults to all of them.
        sampling, logprob_kind: None means unknown. "raw" logprobs come before temperature and truncation,
            "tempered" after temperature, "processed" after both.
        group: any label shared by the samples whose rewards are compared with each other.
        episode: a label shared, within a group, by the sequences that earned one reward together.
        prompt_embeds: [P, D], used where `is_token_ids` [P] is false, or everywhere if that is None.
        origin: where the sample was read from. Errors about it quote this.
    """

    tokens: Tensor
    prompt_length: int
    logprobs: Tensor
    routed_experts: Tensor | None = None
    support: Support | None = None
    action_mask: Tensor = None  # type: ignore[assignment]  # None only until validation fills it in.
    sampling: Sampling | None = None
    logprob_kind: LogprobKind | None = None
    reward: float | None = None
    group: str | int | None = None
    episode: str | int | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    weight_versions: tuple[WeightSpan, ...] = ()
    engine: Engine | None = None
    multi_modal_inputs: dict[str, Tensor] | None = None
    placeholders: dict[str, tuple[Placeholder, ...]] | None = None
    prompt_embeds: Tensor | None = None
    is_token_ids: Tensor | None = None
    assistant_tokens_mask: Tensor | None = None
    info: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None

    def __post_init__(self) -> None:
        with located(self.origin):
            for validate in (_tokens, _logprobs, _records, _labels, _weight_versions, _media):
                vars(self).update(validate(self))

    @property
    def completion_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unusable_logprobs(self) -> int:
        """How many tokens are masked out because the sampler reported no usable logprob."""
        return int(np.isnan(self.logprobs.numpy()).sum())

    def truncate(self, max_tokens: int) -> "Experience":
        """The first `max_tokens` tokens, prompt included, with everything recorded about them."""
        if max_tokens >= len(self.tokens):
            return self
        with located(self.origin):
            if max_tokens < self.prompt_length:
                raise ReplayError(
                    f"Cannot truncate to {max_tokens} tokens: the prompt alone has {self.prompt_length}, and the "
                    "completion was sampled from all of it. Raise the limit or drop the sample."
                )
            for modality, spans in (self.placeholders or {}).items():
                if any(span.offset + span.length > max_tokens for span in spans):
                    raise ReplayError(
                        f"Truncating to {max_tokens} tokens would cut a placeholder for {brief(modality)} from its "
                        "multi_modal_inputs. Raise the limit, or join only the turns before it."
                    )
        kept = max_tokens - self.prompt_length
        return replace(
            self,
            tokens=self.tokens[:max_tokens].clone(),
            logprobs=self.logprobs[:kept].clone(),
            action_mask=self.action_mask[:kept].clone(),
            routed_experts=None if self.routed_experts is None else self.routed_experts[: max_tokens - 1].clone(),
            support=None if self.support is None else self.support[:kept],
            weight_versions=tuple(
                span._replace(end=min(span.end, kept)) for span in self.weight_versions if span.start < kept
            ),
            finish_reason="nan" if self.finish_reason == "nan" else "length",
            stop_reason=None,
            info={name: value[:kept] if name == TRAINER_LOGPROBS else value for name, value in self.info.items()},
        )

    def __repr__(self) -> str:
        routes = None if self.routed_experts is None else list(self.routed_experts.shape)
        return (
            f"Experience(prompt_length={self.prompt_length}, completion_length={self.completion_length}, "
            f"routed_experts={routes}, support={self.support}, logprob_kind={self.logprob_kind!r}, "
            f"reward={self.reward}, finish_reason={self.finish_reason!r}, origin={self.origin!r})"
        )


def with_labels(experience: Experience, **labels: Any) -> Experience:
    """A copy with other values in fields that are not tensors. `dataclasses.replace` would check the routes again."""
    labelled = copy.copy(experience)
    vars(labelled).update(labels)
    vars(labelled).update(_labels(labelled))
    return labelled


def _tokens(given: Experience) -> dict[str, Any]:
    tokens = token_ids(given.tokens, "tokens")
    prompt_length = integer(given.prompt_length, "prompt_length", minimum=1)
    if prompt_length > len(tokens):
        raise ReplayError(f"prompt_length is {prompt_length}, but tokens (prompt and completion) has {len(tokens)}.")
    if len(tokens) > MAX_TOKENS:
        raise ReplayError(f"The sample has {len(tokens):,} tokens; the limit is {MAX_TOKENS:,}.")
    return {"tokens": tensor(tokens), "prompt_length": prompt_length}


def _per_token(given: Experience, name: str, convert: Callable[[Any, str], Any], part: str = "completion") -> Any:
    """The field `name`, converted and checked to have one entry per token of the prompt or the completion."""
    if getattr(given, name) is None:
        return None
    values, expected = convert(getattr(given, name), name), getattr(given, f"{part}_length")
    if len(values) != expected:
        raise ReplayError(
            f"{name} has {len(values)} entries for {expected} {part} tokens ({len(given.tokens)} tokens, "
            f"{given.prompt_length} of them prompt). It needs one for each."
        )
    return values


def _logprobs(given: Experience) -> dict[str, Any]:
    logprobs, actions = _per_token(given, "logprobs", floats), _per_token(given, "action_mask", flags)
    if logprobs is None:
        raise ReplayError(f"The sampler's logprobs are missing. {how_to_get('logprobs')}")
    usable = np.isfinite(logprobs) & (logprobs > LOGPROB_SENTINEL)
    mask = usable if actions is None else usable & actions
    return {"logprobs": tensor(np.where(usable, logprobs, np.nan)), "action_mask": tensor(mask)}


def _records(given: Experience) -> dict[str, Any]:
    expect(given.support, Support, "support", "a replay.Support (see Support.from_rows)")
    if is_replayed(support := _per_token(given, "support", lambda support, _: support)):
        check_holds_sampled(support, given.tokens.numpy()[given.prompt_length :])
    routes = given.routed_experts
    return {"routed_experts": None if routes is None else as_routes(routes, len(given.tokens))}


def _labels(given: Experience) -> dict[str, Any]:
    check_choice(given.logprob_kind, LogprobKind, "logprob_kind")
    check_choice(given.engine, Engine, "engine")
    scalars: list[Any] = [given.reward, given.group]
    reward, group = (value.item() if getattr(value, "ndim", None) == 0 else value for value in scalars)
    expect(reward, Real, "reward", "a number")
    expect(group, str | Integral, "group", "a string or an integer")
    expect(given.episode, str | Integral, "episode", "a string or an integer")
    expect(given.sampling, Sampling, "sampling", "a replay.Sampling")
    expect(given.finish_reason, str, "finish_reason", "a string")
    expect(given.stop_reason, str | int, "stop_reason", "a string or a token id")
    expect(given.info, Mapping, "info", "a dict")
    if reward is not None and abs(reward) > 3e38:
        raise ReplayError(f"reward must fit in a float32, not {brief(reward)}. Use None where there is no reward.")
    return {"reward": None if reward is None else float(reward), "group": group, "info": dict(given.info or {})}


def _media(given: Experience) -> dict[str, Any]:
    expect(given.multi_modal_inputs, Mapping, "multi_modal_inputs", "a dict of tensors")
    inputs = {
        str(name): any_tensor(value, f"multi_modal_inputs[{brief(name)}]")
        for name, value in (given.multi_modal_inputs or {}).items()
    }
    embeds = None if given.prompt_embeds is None else any_tensor(given.prompt_embeds, "prompt_embeds")
    if embeds is not None and (embeds.ndim != 2 or len(embeds) != given.prompt_length):
        raise ReplayError(f"prompt_embeds must be [{given.prompt_length}, hidden size], not {list(embeds.shape)}.")
    is_token_ids = _per_token(given, "is_token_ids", flags, "prompt")
    assistant = _per_token(given, "assistant_tokens_mask", flags, "prompt")
    if is_token_ids is not None and embeds is None and not is_token_ids.all():
        raise ReplayError("is_token_ids says that part of the prompt was embeddings: pass them as prompt_embeds.")
    expect(given.placeholders, Mapping, "placeholders", "a dict from a modality to its spans")
    placeholders = {
        str(modality): tuple(_placeholder(span, len(given.tokens)) for span in spans)
        for modality, spans in (given.placeholders or {}).items()
        if as_list(spans, "The placeholders of a modality")
    }
    return {
        "multi_modal_inputs": inputs or None,
        "placeholders": placeholders or None,
        "prompt_embeds": embeds,
        "is_token_ids": None if is_token_ids is None else tensor(is_token_ids),
        "assistant_tokens_mask": None if assistant is None else tensor(assistant),
    }


def check_choice(value: Any, choices: Any, name: str) -> None:
    if value is not None and not (isinstance(value, str) and value in get_args(choices)):
        raise ReplayError(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, not {brief(value)}.")


def _weight_versions(given: Experience) -> dict[str, Any]:
    length = given.completion_length
    result: list[WeightSpan] = []
    for span in as_list(given.weight_versions, "weight_versions"):
        version, start, end = _fields(span, WeightSpan._fields)
        if isinstance(version, bool) or not isinstance(version, str | int):
            raise ReplayError(f"weight_versions needs spans of version, start and end, not {brief(span)}.")
        start, end = integer(start, "A weight span's start"), integer(end, "A weight span's end")
        if not (result[-1].end if result else 0) <= start <= end <= length:
            raise ReplayError(
                f"weight_versions must be in order, without overlap and within the {length} completion "
                f"tokens, but one span is [{start}, {end})."
            )
        if start < end:
            result.append(WeightSpan(str(version), start, end))
    return {"weight_versions": tuple(result)}


def _placeholder(span: Any, num_tokens: int) -> Placeholder:
    offset, length, is_embed = _fields(span, Placeholder._fields)
    offset, length = integer(offset, "A placeholder's offset"), integer(length, "A placeholder's length")
    if offset + length > num_tokens:
        raise ReplayError(
            f"A placeholder covers positions {offset} to {offset + length - 1} of only {num_tokens} tokens. "
            "Use the prompt ids that the engine returned, in which media are expanded."
        )
    if is_embed is not None:
        is_embed = tuple(flags(is_embed, "is_embed").tolist())
        if len(is_embed) != length:
            raise ReplayError(f"A placeholder of {length} tokens has {len(is_embed)} is_embed flags.")
    return Placeholder(offset, length, is_embed)


def _fields(span: Any, names: tuple[str, ...]) -> list[Any]:
    if isinstance(span, list | tuple):
        return [*span, *[None] * len(names)][: len(names)]
    return [get(span, name) for name in names]
