"""A sampler inside the training process."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from threading import Event

import numpy as np
import torch
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.precision import emulated_half_matmuls
from replay.rollouts import Experience, Sampling, Support, WeightSpan
from replay.routing import RoutingRun, find_routers, record_routes
from replay.samplers.base import Request
from replay.samplers.config import SamplerConfig
from replay.samplers.decoder import Decoder
from replay.samplers.draw import Draw, Penalties, draw
from replay.samplers.engine import EngineSampler, Lost
from replay.samplers.replica import Replica

# Their cached steps go wrong after left padding, so only prompts of one length share a batch.
_CANNOT_PAD = ("minimax",)


class EmbeddedSampler(EngineSampler):
    """Decodes with transformers on a copy of the policy.

    It differs from the trainer as an engine would: through its precision, its cached one-token steps and its lag.
    """

    def __init__(self, config: SamplerConfig, policy: nn.Module, stop_token_ids: Collection[int]) -> None:
        super().__init__(config, policy, stop_token_ids)
        self._replica = Replica(policy, config.embedded.precision)
        self.context_length = getattr(self._model_config.get_text_config(), "max_position_embeddings", None)
        self._records_routes = config.routes and bool(find_routers(self._replica.model))
        self._closed = Event()

    def push(self, policy: nn.Module, version: int) -> None:
        self.version = None  # a copy that fails half-way must not be sampled from
        self._replica.load(policy)
        self.version = version

    def close(self) -> None:
        self._closed.set()

    def _draw(self, requests: Sequence[Request]) -> list[Experience | Lost]:
        replica = self._replica
        can_pad = self._model_config.model_type not in _CANNOT_PAD
        results: dict[int, Experience | Lost] = {}
        with (
            torch.no_grad(),
            torch.autocast(replica.device.type, enabled=False),
            record_routes(replica.model) if self._records_routes else nullcontext() as routing,
        ):
            for batch in _batches(requests, self._config.embedded.batch_size, pad=can_pad):
                drawn = self._draw_batch([requests[index] for index in batch], routing)
                results.update(zip(batch, drawn, strict=True))
        return [results[index] for index in range(len(requests))]

    def _draw_batch(self, requests: Sequence[Request], routing: RoutingRun | None) -> list[Experience | Lost]:
        replica = self._replica
        with emulated_half_matmuls(replica.device) if replica.dtype != torch.float32 else nullcontext():
            decoder = Decoder(replica.model, [request.prompt for request in requests], routing)
            transcript = self._decode(decoder, requests)
        results = []
        for row, (drawn, fed_routes) in enumerate(transcript.by_sequence()):
            used = None if decoder.prompt_routes is None else torch.cat([decoder.prompt_routes[row], *fed_routes])
            results.append(self._experience(requests[row], drawn, used))
        return results

    def _decode(self, decoder: Decoder, requests: Sequence[Request]) -> "_Transcript":
        sampling, device = requests[0].sampling, self._replica.device
        longest = max(request.max_new_tokens for request in requests)
        uniforms = np.stack([np.random.default_rng(request.seed).random(longest) for request in requests], axis=1)
        limits = torch.tensor([request.max_new_tokens for request in requests], device=device)
        stop_tokens = torch.tensor(self._stop_token_ids, dtype=torch.int64, device=device)
        prompts = [request.prompt for request in requests]
        penalties = Penalties(sampling, prompts, decoder.logits) if sampling.reweights else None
        rows = torch.arange(len(requests), device=device)
        transcript = _Transcript(len(requests))

        for length, uniform in enumerate(torch.from_numpy(uniforms).to(device), start=1):
            if self._closed.is_set():
                raise ReplayError("The sampler was closed.")
            logits = penalties.apply(decoder.logits, rows) if penalties else decoder.logits
            drawn = draw(logits, sampling, uniform[rows], support=self._config.support, head=self._config.top_logprobs)
            transcript.add_draw(rows, drawn)
            if penalties:
                penalties.observe(drawn.tokens, rows)
            ended = torch.isin(drawn.tokens, stop_tokens) | (limits[rows] == length) | drawn.logprobs.isnan()
            running = (~ended).nonzero()[:, 0]
            if len(running) == 0:
                break
            if len(running) < len(rows):
                decoder.select(running)
                rows = rows[running]
            transcript.add_routes(rows, decoder.feed(drawn.tokens[running]))
        return transcript

    def _experience(self, request: Request, drawn: Draw, routes: Tensor | None) -> Experience | Lost:
        if drawn.logprobs[-1].isnan():
            return Lost("the sampler's logits were not finite")
        if routes is not None:
            routes[: request.routes_from] = -1
        support = None
        if len(drawn.member_ids):
            replayed = request.sampling.truncates
            support = Support(drawn.member_ids, drawn.member_counts, drawn.member_logprobs, replayed=replayed)
        return Experience(
            tokens=torch.cat([torch.tensor(request.prompt), drawn.tokens]),
            prompt_length=len(request.prompt),
            logprobs=drawn.logprobs,
            routed_experts=routes,
            support=support,
            sampling=request.sampling,
            logprob_kind="processed",
            finish_reason="stop" if int(drawn.tokens[-1]) in self._stop_token_ids else "length",
            weight_versions=(WeightSpan(str(self.version), 0, len(drawn.tokens)),),
        )


def _batches(requests: Sequence[Request], size: int, *, pad: bool) -> Iterator[list[int]]:
    """Indexes of requests with equal settings and like prompt lengths, equal prompts side by side."""
    by_settings: dict[tuple[Sampling, int], list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        by_settings[request.sampling, 0 if pad else len(request.prompt)].append(index)
    for indexes in by_settings.values():
        indexes.sort(key=lambda index: (len(requests[index].prompt), requests[index].prompt))
        yield from (indexes[start : start + size] for start in range(0, len(indexes), size))


class _Transcript:
    """Collects steps, whose rows thin out as sequences end, and regroups them by sequence on the host."""

    def __init__(self, sequences: int) -> None:
        self._sequences = sequences
        self._draws: list[Draw] = []
        self._draw_rows: list[Tensor] = []
        self._routes: list[Tensor] = []
        self._route_rows: list[Tensor] = []

    def add_draw(self, rows: Tensor, drawn: Draw) -> None:
        self._draws.append(drawn)
        self._draw_rows.append(rows)

    def add_routes(self, rows: Tensor, routes: Tensor | None) -> None:
        if routes is not None:
            self._routes.append(routes)
            self._route_rows.append(rows)

    def by_sequence(self) -> Iterator[tuple[Draw, list[Tensor]]]:
        """Each sequence's draws, and its generated tokens' routes as a list of at most one tensor."""
        joined = Draw(*(torch.cat(field).cpu() for field in zip(*self._draws, strict=True)))
        rows = torch.cat(self._draw_rows).cpu()
        member_rows = rows.repeat_interleave(joined.member_counts)
        per_token = self._regroup(rows, joined.tokens, joined.logprobs, joined.member_counts)
        per_member = self._regroup(member_rows, joined.member_ids, joined.member_logprobs)
        routes = []
        if self._routes:
            routes = self._regroup(torch.cat(self._route_rows).cpu(), torch.cat(self._routes).cpu())
        for row in range(self._sequences):
            yield Draw(*(field[row] for field in (*per_token, *per_member))), [field[row] for field in routes]

    def _regroup(self, rows: Tensor, *fields: Tensor) -> list[Sequence[Tensor]]:
        order = rows.argsort(stable=True)
        sizes = rows.bincount(minlength=self._sequences).tolist()
        # Copies, so that a sample which is kept or saved does not hold on to its whole batch.
        return [[part.clone() for part in field[order].split(sizes)] for field in fields]
