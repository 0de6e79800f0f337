"""`generate`: run a stock `model.generate`, and keep what an engine would have recorded about it."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.models.internals import CRITERIA_BUILDER, PROCESSORS_BUILDER
from replay.models.overrides import Override
from replay.models.wrappers import language_model, unwrap
from replay.rollouts import Experience, Sampling, Support
from replay.rollouts.experience import LOGPROB_SENTINEL
from replay.rollouts.groups import group_siblings
from replay.rollouts.routes import NOT_RECORDED
from replay.routing import RoutingRun, find_routers, record_routes
from replay.sampling import penalised
from replay.scoring.probe import lock_of, routing_refusal
from replay.values import integer

# The processors that `Sampling` describes, and that cannot differ from it: its field, and their attribute.
_PLAIN = {
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}
_DESCRIBED = _PLAIN | {"RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty")}
_LIMITS = ("MaxLengthCriteria", "MaxTimeCriteria")
_REFUSED = ("custom_generate", "inputs_embeds", "position_ids")


def generate(
    model: nn.Module,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    max_support: int = 8192,
    **generate_kwargs: Any,
) -> list[Experience]:
    """Sample with `model.generate`, and return each sequence without padding, with its logprobs, routes and supports.

    The tokens are those that `model.generate` gives from the same seed. `sampling` holds the settings that applied,
    including any from the checkpoint's generation config and transformers' default `top_k` of 50.

    Args:
        model: A transformers model, possibly inside PEFT, DDP, FSDP2 or torch.compile.
        input_ids, attention_mask: [B, P], padded on the left.
        max_support: A token drawn from more ids than this gets no support, with a warning.
        generate_kwargs: As for `model.generate`. A processor's media tensors need a batch of one prompt.

    Raises:
        ReplayError: For what `score` could not replay: beams, assisted decoding, or a logits processor that changes
            the odds by a rule of its own. One that only rules tokens out is fine.
    """
    max_support, stock = integer(max_support, "max_support"), language_model(model)
    media = _checked_media(input_ids, generate_kwargs)
    with lock_of(model), ExitStack() as stack:
        if refusal := routing_refusal(model):
            warn_once(f"generate records no routes. {refusal}")
        run = stack.enter_context(record_routes(model)) if refusal is None and find_routers(model) else None
        record = _Record(stock, run, max_support, generate_kwargs.get("assistant_model"), stack)
        stack.enter_context(_Builder(stock, PROCESSORS_BUILDER, record.watch_processors).installed())
        stack.enter_context(_Builder(stock, CRITERIA_BUILDER, record.watch_criteria).installed())
        # In transformers 5.17, a checkpointed layer in training drops its cache even without gradients.
        for module in (each for each in stock.modules() if getattr(each, "gradient_checkpointing", False) is True):
            stack.callback(setattr, module, "gradient_checkpointing", True)
            module.gradient_checkpointing = False
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        unwrap(model, keep_peft=True).generate(input_ids=input_ids, **masks, **generate_kwargs)
    return group_siblings(record.experiences(media), None)


def _checked_media(input_ids: Tensor, options: dict[str, Any]) -> dict[str, Tensor]:
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not input_ids.numel():
        found = list(input_ids.shape) if isinstance(input_ids, Tensor) else f"a {type(input_ids).__name__}"
        raise ReplayError(f"input_ids must be a tensor [prompts, tokens] with at least one of each, not {found}.")
    refused = [name for name in _REFUSED if options.get(name) is not None]
    if refused or options.get("cache_implementation") == "paged":
        name = refused[0] if refused else 'cache_implementation="paged"'
        raise ReplayError(f"replay.generate cannot record what {name} does. Leave it out.")
    tensors = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    media = {name: value for name, value in tensors.items() if not name.endswith("token_id")}
    # Some tokenizers return token types of 0 for plain text.
    if all(name.endswith("token_type_ids") and not value.any() for name, value in media.items()):
        return {}
    if len(input_ids) > 1:
        raise ReplayError(
            f"Only the model's processor knows which part of {', '.join(media)} belongs to which prompt. Pass one "
            "prompt at a time, with num_return_sequences for its group."
        )
    return media


class _Builder(Override):
    """Hands what a method of `generate` has built to `watch`, with the method's keywords."""

    def __init__(self, module: nn.Module, name: str, watch: Callable[..., Any]) -> None:
        super().__init__(module, name)
        self._watch = watch

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self.original(*args, **kwargs), **kwargs)


class _Record:
    """Follows one call step by step. It keeps each step's supports, where `output_scores` would keep a vocabulary."""

    def __init__(self, stock: Any, run: RoutingRun | None, max_support: int, assistant: Any, stack: ExitStack) -> None:
        self._run, self._max_support, self._assistant = run, max_support, assistant
        self._routes: list[Tensor] = []
        self._logprobs: list[Tensor] = []
        self._counts: list[Tensor] = []
        self._members: list[tuple[Tensor, Tensor, Tensor]] = []
        # The prompt may run in several chunks before the first step. Later passes may be compiled, and get no hook.
        self._prefill = stack.enter_context(ExitStack())
        if run is not None:
            self._prefill.enter_context(stock.register_forward_hook(lambda *_: self._routes.append(run.routes)))

    def watch_processors(self, processors: Any, generation_config: Any, model_kwargs: dict[str, Any], **_: Any) -> Any:
        mode = generation_config.get_generation_mode(self._assistant).value
        if generation_config.token_healing or mode not in ("sample", "greedy_search"):
            raise ReplayError(
                f"replay.generate records plain sampling, one token at a time after the given prompt, and not "
                f"{'token healing' if generation_config.token_healing else mode.replace('_', ' ')}. Turn that off."
            )
        self._processors, self._attention_mask = processors, model_kwargs.get("attention_mask")
        self._sampling = _settings(processors) if mode == "sample" else replace(_settings(processors), temperature=0)
        self._to_verify = [type(each).__name__ for each in processors if type(each).__name__ not in _PLAIN]
        return type(processors)([self])

    def watch_criteria(self, criteria: Any, **_: Any) -> Any:
        limits = type(criteria)(each for each in criteria if type(each).__name__ in _LIMITS)
        stops, after_step = type(criteria)(each for each in criteria if each not in limits), self._after_step

        class Watched(type(criteria)):  # type: ignore[misc]
            def __call__(self, input_ids: Tensor, scores: Any) -> Tensor:
                return after_step(input_ids, stops(input_ids, scores), limits(input_ids, scores))

        return Watched(criteria)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Stands in for all the logits processors."""
        if not self._counts:
            self._start(input_ids)
        elif self._run is not None:
            self._routes.append(self._run.routes[:, -1:].clone())  # without a cache, every token ran again
        # First, because a processor may work in place.
        expected = self._as_scored(input_ids, logits) if self._to_verify and not self._sampling.greedy else None
        scores = self._processors(input_ids, logits)
        self._step = scores.log_softmax(-1)
        kept = self._step > LOGPROB_SENTINEL
        if expected is not None:
            self._verify(expected.masked_fill(~kept, -torch.inf).log_softmax(-1), kept)
        counts = kept.sum(1)
        is_restricted = self._active & ((counts < kept.shape[1]) | self._sampling.truncates)
        is_recorded = is_restricted & (counts <= self._max_support)
        self._too_wide |= is_restricted & ~is_recorded
        rows, ids = (kept & is_recorded[:, None]).nonzero().T
        self._counts.append(counts * is_recorded)
        self._members.append((rows.int(), ids.int(), self._step[rows, ids]))
        return scores

    def experiences(self, media: dict[str, Tensor]) -> list[Experience]:
        if not self._logprobs:
            raise ReplayError("This model's generate has a decoding loop of its own, which cannot be recorded.")
        if self._too_wide.any():
            warn_once(
                f"Some tokens were drawn from more than max_support={self._max_support} ids but not from all, and have "
                "no support recorded. Scoring them over the vocabulary biases their ratios: set top_k, or raise that."
            )
        tokens, prompt = self._tokens.cpu(), self._prompt.cpu()
        logprobs, counts = (torch.stack(steps, 1).cpu() for steps in (self._logprobs, self._counts))
        rows, ids, member_logprobs = (torch.cat(parts).cpu() for parts in zip(*self._members, strict=True))
        members = rows.argsort(stable=True).split(counts.sum(1).tolist())
        routes = torch.cat(self._routes, 1).cpu() if self._routes else None
        experiences = []
        for row, (length, stopped) in enumerate(zip(self._lengths.tolist(), self._stopped.tolist(), strict=True)):
            slots, own = F.pad(prompt[row], (0, length), value=True).nonzero()[:, 0], members[row]
            experience = Experience(
                tokens=tokens[row, slots],
                prompt_length=len(slots) - length,
                logprobs=logprobs[row, :length].clone(),
                routed_experts=None if routes is None else routes[row, slots[:-1]],
                support=Support(ids[own], counts[row, :length], member_logprobs[own]) if len(own) else None,
                sampling=self._sampling,
                logprob_kind="processed",
                finish_reason="stop" if stopped else "length",
                multi_modal_inputs={
                    name: value.cpu()[:, prompt[row]] if name.endswith("token_type_ids") else value
                    for name, value in media.items()
                },
            )
            experiences.append(experience)
        return experiences

    def _start(self, input_ids: Tensor) -> None:
        self._prefill.close()
        mask = torch.ones_like(input_ids) if self._attention_mask is None else self._attention_mask
        self._prompt = mask.to(input_ids.device, torch.bool)
        if mask.shape != input_ids.shape:
            raise ReplayError("input_ids must hold the whole prompt, also what a cache already covers.")
        if not self._prompt[:, -1].all():
            raise ReplayError(
                "Some prompts are padded on the right, so the model would continue their padding. Set "
                'tokenizer.padding_side = "left", and pass the attention_mask.'
            )
        if self._routes:
            ran = torch.cat(self._routes, 1)  # all but what the caller's cache held
            self._routes = [F.pad(ran, (0, 0, 0, 0, input_ids.shape[1] - ran.shape[1], 0), value=NOT_RECORDED)]
        self._lengths, self._active = input_ids.new_zeros(len(input_ids)), self._prompt[:, -1].clone()
        self._stopped, self._too_wide = ~self._active, ~self._active

    def _after_step(self, input_ids: Tensor, stopped: Tensor, cut: Tensor) -> Tensor:
        self._tokens = input_ids
        self._logprobs.append(self._step.gather(1, (input_ids[:, -1] * self._active)[:, None])[:, 0])
        self._lengths += self._active
        self._stopped |= self._active & stopped
        self._active &= ~(stopped | cut)
        return stopped | cut

    def _as_scored(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """What `score` will make of these logits, from the settings alone."""
        sampling, bias = self._sampling, logits.new_zeros(logits.shape[1])
        is_token = F.pad(self._prompt, (0, input_ids.shape[1] - self._prompt.shape[1]), value=True)
        is_token = is_token & (input_ids < logits.shape[1])  # a media placeholder may lie past the head
        times_seen = torch.zeros_like(logits).scatter_add_(1, input_ids * is_token, is_token.to(logits.dtype))
        for token, value in dict(sampling.logit_bias).items():
            bias[token] = value
        penalties: Any = {"repetition": sampling.repetition_penalty, "frequency": 0.0, "presence": 0.0}
        return penalised(logits, times_seen, times_seen > 0, bias=bias, **penalties) / sampling.temperature

    def _verify(self, expected: Tensor, kept: Tensor) -> None:
        if (~torch.isclose(self._step, expected, rtol=1e-4, atol=1e-4) & kept & self._active[:, None]).any():
            raise ReplayError(
                f"A logits processor ({', '.join(self._to_verify)}) changes the odds among the tokens that can be "
                "drawn, by a rule that the trainer cannot repeat. Turn it off. Temperature, a repetition penalty, a "
                "bias on single tokens and anything that only rules tokens out are replayed. In transformers 5.17, a "
                "repetition penalty also counts padding, so it needs prompts of one length."
            )


def _settings(processors: list[Any]) -> Sampling:
    """Read from the processors that will run, since the caller's own take the place of a generation config's."""
    settings: dict[str, Any] = {}
    for processor in processors:
        kind = type(processor).__name__
        if kind in _DESCRIBED:
            name, attribute = _DESCRIBED[kind]
            value = getattr(processor, attribute)
            settings[name] = value * settings.get(name, 1) if name == "temperature" else value
        elif kind == "SequenceBiasLogitsProcessor":
            biases = processor.sequence_bias.items()
            settings["logit_bias"] = {ids[0]: bias for ids, bias in biases if len(ids) == 1 and math.isfinite(bias)}
    return Sampling(**settings)
