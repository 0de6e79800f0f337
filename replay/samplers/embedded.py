"""A sampler inside the training process."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.precision import avoid_cudnn_attention, emulated_half_matmuls
from replay.rollouts import Experience, Sampling, Support, WeightSpan
from replay.routing import RoutingRun, find_routers, record_routes
from replay.samplers.base import EngineSampler, Lost, Request
from replay.samplers.config import SamplerConfig
from replay.samplers.decoding import CachedBatch, can_pad
from replay.samplers.draw import Penalties, draw
from replay.samplers.weights import Replica, stock_model
from replay.transfer import to_device


class _Completion:
    """What has been drawn for one request so far. `tokens` start with the prompt."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.logprobs: list[float] = []
        self.member_counts: list[int] = []
        self.members: list[tuple[Tensor, ...]] = []  # ids and logprobs, from each batch that it was in
        self.routes: Tensor | None = None
        self.random = np.random.default_rng(request.seed)
        self.ended = False
        self.stop_string: str | None = None


class EmbeddedSampler(EngineSampler):
    """Decodes with transformers on a copy of the policy."""

    def __init__(
        self,
        config: SamplerConfig,
        policy: nn.Module,
        stop_token_ids: Collection[int],
        tokenizer: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__(config, stock_model(policy).config, stop_token_ids)
        self._tokenizer, self.stops_on_strings = tokenizer, tokenizer is not None
        self._replica = Replica(policy, config.embedded.precision, config.embedded.offset, seed)
        self.context_length = getattr(self._model_config.get_text_config(), "max_position_embeddings", None)
        self._records_routes = config.routes and bool(find_routers(self._replica.model))
        self._graphs, self._closed = config.embedded.cuda_graphs, Event()
        avoid_cudnn_attention()

    def push(self, policy: nn.Module, version: int) -> None:
        self.version = None  # a copy that fails half-way must not be sampled from
        self._replica.load(policy)
        self.version = version

    def close(self) -> None:
        self._closed.set()

    def _draw(self, requests: Sequence[Request]) -> list[Experience | Lost]:
        replica, completions = self._replica, [_Completion(request) for request in requests]
        with (
            torch.no_grad(),
            torch.autocast(replica.device.type, enabled=False),
            emulated_half_matmuls(replica.device) if replica.dtype != torch.float32 else nullcontext(),
            record_routes(replica.model) if self._records_routes else nullcontext() as routing,
        ):
            # LongRoPE takes its frequencies from the longest row, so sequences pause at the length where they change.
            # They go on among the long ones, with their keys computed again.
            for longest in (*_rope_switches(self._model_config.get_text_config()), math.inf):
                fitting = [each for each in completions if not each.ended and len(each.tokens) <= longest]
                for batch in _batches(fitting, self._config.embedded.batch_size, pad=can_pad(replica.model)):
                    self._extend(batch, routing, longest)
        return [self._experience(completion) for completion in completions]

    def _extend(self, completions: Sequence[_Completion], routing: RoutingRun | None, longest: float) -> None:
        """Draw until each completion has ended or holds more than `longest` tokens."""
        config, sampling, device = self._config, completions[0].request.sampling, self._replica.device
        steps = max(each.request.max_new_tokens - len(each.logprobs) for each in completions) - 1
        batch = CachedBatch(self._replica.model, [each.tokens for each in completions], routing, steps, self._graphs)
        penalties = _penalties(completions, batch.logits) if sampling.reweights else None
        rows = np.arange(len(completions))
        members, routes = [], []  # they stay on the device until the batch ends

        while not self._closed.is_set():
            running = [completions[row] for row in rows.tolist()]
            logits = penalties.apply(batch.logits, to_device(rows, device)) if penalties else batch.logits
            uniforms = to_device(np.array([each.random.random() for each in running]), device)
            drawn = draw(logits, sampling, uniforms, support=config.support, top_logprobs=config.top_logprobs)
            if penalties:
                penalties.observe(to_device(drawn.tokens, device), to_device(rows, device))
            members.append((rows.repeat(drawn.member_counts.numpy()), drawn.member_ids, drawn.member_logprobs))
            for each, token, logprob, count in zip(running, *(field.tolist() for field in drawn[:3]), strict=True):
                each.tokens.append(token)
                each.logprobs.append(logprob)
                each.member_counts.append(count)
                is_full = len(each.logprobs) == each.request.max_new_tokens
                each.ended = is_full or token in self._stop_token_ids or math.isnan(logprob)
                if each.request.stop and not math.isnan(logprob):
                    each.stop_string = _stop_string(each, self._tokenizer)
                    each.ended |= each.stop_string is not None
            going_on = [index for index, each in enumerate(running) if not each.ended and len(each.tokens) <= longest]
            if not going_on:
                break
            rows = rows[going_on]
            if (taken := batch.feed(going_on, drawn.tokens.numpy()[going_on])) is not None:
                routes.append((rows, taken))
        else:
            raise ReplayError("The sampler was closed.")

        self._graphs &= not batch.capture_failed
        drawn_members, fed = _by_row(members, len(completions)), _by_row(routes, len(completions))
        for row, each in enumerate(completions):
            each.members.append(drawn_members[row])
            if batch.prompt_routes is not None:
                each.routes = torch.cat([batch.prompt_routes[row], *fed[row]])

    def _experience(self, completion: _Completion) -> Experience | Lost:
        request, support = completion.request, None
        if math.isnan(completion.logprobs[-1]):
            return Lost("the sampler's logits were not finite")
        if completion.routes is not None:
            completion.routes[: request.routes_from] = -1
        if any(completion.member_counts):
            ids, logprobs = map(torch.cat, zip(*completion.members, strict=True))
            support = Support(ids, completion.member_counts, logprobs, replayed=request.sampling.truncates)
        has_stopped = completion.stop_string or completion.tokens[-1] in self._stop_token_ids
        return Experience(
            tokens=torch.tensor(completion.tokens),
            prompt_length=len(request.prompt),
            logprobs=torch.tensor(completion.logprobs),
            routed_experts=completion.routes,
            support=support,
            sampling=request.sampling,
            logprob_kind="processed",
            finish_reason="stop" if has_stopped else "length",
            stop_reason=completion.stop_string,
            weight_versions=(WeightSpan(str(self.version), 0, len(completion.logprobs)),),
        )


def _stop_string(completion: _Completion, tokenizer: Any) -> str | None:
    """The stop string that the last token has completed. Like the servers, this reads text without special tokens."""
    tokens, stop = completion.tokens, completion.request.stop
    start = max(len(completion.request.prompt), len(tokens) - max(len(text.encode()) for text in stop) - 4)
    # Decoded alone, the first token might lose its space.
    parts = tokens[max(start - 1, 0) : start], tokens[max(start - 1, 0) :]
    before, whole = (
        tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False) for part in parts
    )
    return next((text for text in stop if text in whole[len(before) :]), None)


def _rope_switches(config: Any) -> list[int]:
    """The lengths past which LongRoPE changes its factors. Dynamic RoPE changes only past the context length."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]
    return sorted({kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"})


def _batches(completions: Sequence[_Completion], size: int, *, pad: bool) -> Iterator[list[_Completion]]:
    """Split into batches of equal settings and like lengths, with equal prompts side by side."""
    alike: dict[tuple[Sampling, int], list[_Completion]] = defaultdict(list)
    for each in sorted(completions, key=lambda each: (len(each.tokens), each.tokens)):
        alike[each.request.sampling, 0 if pad else len(each.tokens)].append(each)
    for group in alike.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _penalties(completions: Sequence[_Completion], logits: Tensor) -> Penalties:
    """Start the penalties' history, which includes what was drawn before a pause."""
    penalties = Penalties(completions[0].request.sampling, [each.request.prompt for each in completions], logits)
    for row, each in enumerate(completions):
        if drawn := each.tokens[len(each.request.prompt) :]:
            penalties.observe(*torch.tensor([drawn, [row] * len(drawn)], device=logits.device))
    return penalties


def _by_row(steps: Sequence[tuple[Any, ...]], rows: int) -> list[tuple[Tensor, ...]]:
    """Regroup each step's `(row of each value, *tensors of values)` into a tuple of host tensors for each row."""
    if not steps:
        return [()] * rows
    owners_by_step, *fields = zip(*steps, strict=True)
    owners = torch.from_numpy(np.concatenate(owners_by_step))
    order, sizes = owners.argsort(stable=True), owners.bincount(minlength=rows).tolist()
    return list(zip(*(torch.cat(field).cpu()[order].split(sizes) for field in fields), strict=True))
