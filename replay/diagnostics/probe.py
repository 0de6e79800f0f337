"""Probe a live vLLM or SGLang: sample from it, examine the samples, and compare what it reports with the model.

Only requests that read or generate are sent, so the server keeps its weights, its label and its state.
"""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from replay.diagnostics.causes import passes
from replay.diagnostics.causes.examination import doctor
from replay.diagnostics.causes.table import columns_for
from replay.diagnostics.diagnosis import Diagnosis, Finding
from replay.diagnostics.routes import DECISIVE, compare_routes, log_likelihood_ratio
from replay.diagnostics.served import Setting, read_settings, setting_findings
from replay.diagnostics.text import count, visible
from replay.errors import ReplayError
from replay.models.wrappers import text_config, unwrap
from replay.rollouts import Experience, Sampling
from replay.routing import find_routers
from replay.samplers import Request, SamplerConfig, derive_seed
from replay.samplers.connection import Client
from replay.samplers.server import attach
from replay.values import integer

_DEFAULT_TOKENS, _NEW_TOKENS, _SHORTEST_PROMPT = 2048, 32, 16
# The engines record a support only with top-k on.
_TRUNCATED = Sampling(top_k=50)
# A healthy engine's kernels may flip this many times the routes that simulated rounding does, plus this share of them.
_TOLERANCE, _SLACK = 3.0, 0.01
# In nats, against rounding itself: enough to suspect a layer that lies just below a proven one.
_SUSPICIOUS = 3.0
_INDEPENDENT_REPEATS = 2
_OUR_FLAGS = {"sampler.server.url": "--url", "set sampler.routes=false": "pass --no-routes"}


@dataclass(frozen=True)
class LayerRoutes:
    """The share of the server's experts that one of the trainer's routers would not choose, and two yardsticks.

    Attributes:
        rounding, chance: that share under bf16's rounding alone, and for unrelated routes.
        evidence: in nats, that `missed` is more than a healthy engine gives.
    """

    layer: int
    missed: float
    rounding: float
    chance: float
    evidence: float


@dataclass(frozen=True)
class Probe:
    """What a server reported, and where its routes part from the trainer's. `layers` is empty without routes."""

    engine: str
    url: str
    model: str | None
    settings: tuple[Setting, ...]
    layers: tuple[LayerRoutes, ...]
    first_layer: int | None

    @property
    def routes(self) -> str:
        if not self.layers:
            return "No routes were compared."
        if self.first_layer is None:
            return f"No layer of {len(self.layers)} was found to part from the trainer's routes by more than rounding."
        return f"Routes first part from the trainer's at layer {self.first_layer}."

    @property
    def title(self) -> str:
        return f"{self.engine} at {self.url}" + (f" serves {self.model!r}" if self.model else "")

    @property
    def rows(self) -> list[tuple[str, str, str, str]]:
        """The settings as a table, under its headings."""
        found = [(each.name, each.server_text, each.model_text, "differs" * each.differs) for each in self.settings]
        return [("setting", "server", "model", ""), *found]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in self.rows]
        return visible("\n".join([self.title, *table, self.routes]))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ServerDiagnosis(Diagnosis):
    """The diagnosis of samples drawn from a server. Its findings begin with those of the probe."""

    server: Probe

    def __str__(self) -> str:
        return f"{self.server}\n\n{super().__str__()}"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"server": json.loads(json.dumps(asdict(self.server)))}


def probe_server(
    model: nn.Module,
    url: str,
    *,
    rollouts: Sequence[Experience] = (),
    sampling: Sampling | None = None,
    tokenizer: Any = None,
    max_tokens: int | None = None,
    routes: bool = True,
    fp32: bool = False,
    progress: passes.Progress | None = None,
) -> ServerDiagnosis:
    """Sample from the server at `url`, and say where it differs from `model`. The other arguments are `doctor`'s.

    Args:
        rollouts: Their prompts are sent. Without any, the prompts are random tokens.
        sampling: By default temperature 1, with top-k 50 if the server records supports.
        max_tokens: About how many to examine, prompts included.
    """
    budget = _DEFAULT_TOKENS if max_tokens is None else integer(max_tokens, "max_tokens", minimum=1)
    model, config, notes = unwrap(model), _sampler_config(url, routes), []
    if progress:
        progress("Sampling from the server")

    def draw(settings: Sampling, support: bool) -> list[Experience]:
        with attach(config.model_copy(update={"support": support}), model, ()) as sampler:
            limits = sampler.context_length, getattr(text_config(model), "max_position_embeddings", None)
            longest = max(1, min(filter(None, limits), default=budget) - _NEW_TOKENS)
            prompts = _prompts_of(rollouts) if rollouts else _random_prompts(model, tokenizer, budget, longest)
            drawn = sampler.generate(list(_requests(prompts, settings, budget, longest)))
        return [replace(each, origin=f"probe {number}") for number, each in enumerate(drawn) if each is not None]

    try:
        try:
            samples = draw(sampling or _TRUNCATED, support=True)
        except ReplayError as refusal:  # If more is wrong than that it records no supports, this raises again.
            samples = draw(sampling or Sampling(), support=False)
            notes.append(f"Supports were not checked, and a run that records them would stop with: {refusal}")
    except ReplayError as error:
        raise ReplayError(_in_our_flags(str(error))) from None
    if not samples:
        raise ReplayError(f"The server at {url} finished none of the samples. See its log.")
    with closing(Client(config.server, lambda _: None)) as client:
        engine, served, settings, unreported = read_settings(client, str(samples[0].engine), model)

    options: dict[str, Any] = {"tokenizer": tokenizer, "routes": routes, "fp32": fp32, "progress": progress}
    diagnosis = doctor(model, samples, max_tokens=sum(len(each.tokens) for each in samples), **options)
    layers, parting = _compare_layers(model, samples, progress)
    if not rollouts:
        longest = count(max(len(each.tokens) for each in samples), "token")
        notes.append(
            f"The prompts were random tokens, so your own text will give other means. The longest sequence had "
            f"{longest}. Pass rollouts to send their prompts, and --max-tokens to reach later positions."
        )
    found = {each.name: getattr(diagnosis, each.name) for each in fields(diagnosis)}
    found["findings"] = (*setting_findings(settings), *filter(None, [parting]), *diagnosis.findings)
    found["notes"] = (*unreported, *notes, *diagnosis.notes)
    first_layer = parting.details["layer"] if parting else None
    probe = Probe(engine, config.server.urls[0], served, settings, layers, first_layer)
    return ServerDiagnosis(**found, server=probe)


def _sampler_config(url: str, routes: bool) -> SamplerConfig:
    with suppress(ValidationError):
        config = SamplerConfig.model_validate({"routes": routes, "server": {"url": url, "retries": 1, "timeout": 300}})
        if len(config.server.urls) == 1:
            return config
    raise ReplayError("Write --url as http://HOST:PORT, for one server. A key for it goes in $SAMPLER_API_KEY.")


def _in_our_flags(message: str) -> str:
    for setting, flag in _OUR_FLAGS.items():
        message = message.replace(setting, flag)
    return message


def _prompts_of(rollouts: Sequence[Experience]) -> Iterator[list[int]]:
    if any(each.placeholders for each in rollouts):
        raise ReplayError("The probe sends text alone, and these prompts hold images. Leave out the rollouts.")
    prompts = list(dict.fromkeys(tuple(each.tokens[: each.prompt_length].tolist()) for each in rollouts))
    random.Random(0).shuffle(prompts)
    return map(list, prompts)


def _random_prompts(model: nn.Module, tokenizer: Any, budget: int, longest: int) -> Iterator[list[int]]:
    """Each takes half of what is left: a wrong RoPE shows at late positions, and an interval needs many sequences."""
    size = text_config(model).vocab_size
    # Special tokens, such as an image's placeholder, and the rows that pad a vocabulary lie at its ends.
    ordinary = range(size // 32, min(size, getattr(tokenizer, "vocab_size", size)) * 15 // 16)
    generator = random.Random(0)
    while True:
        length = min(max(budget // 2 - _NEW_TOKENS, _SHORTEST_PROMPT), longest)
        budget -= length + _NEW_TOKENS
        yield generator.choices(ordinary, k=length)


def _requests(prompts: Iterator[list[int]], sampling: Sampling, budget: int, longest: int) -> Iterator[Request]:
    for number, prompt in enumerate(prompts):
        yield Request(prompt=prompt[:longest], sampling=sampling, max_new_tokens=_NEW_TOKENS, seed=derive_seed(number))
        budget -= len(prompt[:longest]) + _NEW_TOKENS
        if budget <= 0:
            return


def _compare_layers(
    model: nn.Module, samples: Sequence[Experience], progress: passes.Progress | None
) -> tuple[tuple[LayerRoutes, ...], Finding | None]:
    """Each MoE layer's misses, and a finding for the first that has more than rounding explains.

    A miss counts only if it shows with the server's routes forced, so a flip below is not blamed on the layers above.
    """
    aligned = {
        key: replace(each, routed_experts=find_routers(model).align(each.routed_experts, str(each.origin)))
        for key, each in enumerate(samples)
        if each.routed_experts is not None
    }
    if not aligned:
        return (), None
    with passes.session(model):
        runner = passes.Runner(model, columns_for(samples), progress)
        own = runner.run("Comparing layers: the model's own routes", aligned, routes=False)
        forced = runner.run("Comparing layers: the server's routes", aligned)
        exact = {key: replace(each, routed_experts=own[key].routes) for key, each in aligned.items()}
        noisy = runner.run("Comparing layers: rounding noise", exact, noisy=True)
    compared = [
        compare_routes(aligned[key], each.routes, passes.disagreement_of(forced, [key]) == 1)
        for key, each in own.items()
        if each.routes is not None
    ]
    missed, chance, pairs = (
        torch.cat([getattr(each, name) for each in compared]) for name in ("missed", "chance", "token_pairs")
    )
    # Repeated text meets the same near-ties again, which is no new evidence.
    _, kinds, repeats = pairs.unique(return_inverse=True, return_counts=True)
    weights = (_INDEPENDENT_REPEATS / repeats[kinds]).clamp(max=1)[:, None] * (chance > 0)
    tokens, top_k = weights.sum(dim=0), compared[0].top_k
    flipped = passes.disagreement_of(noisy, aligned).nan_to_num() / top_k  # Rounding swaps one expert at a time.
    missed, rounding, chance = ((each * weights).sum(dim=0) / tokens for each in (missed, flipped, chance))

    def evidence(tolerance: float) -> list[float]:
        limit = tolerance * (rounding + _SLACK / top_k)
        return (tokens * top_k * log_likelihood_ratio(missed, missed, limit) * (missed > limit)).tolist()

    columns = zip(missed.tolist(), rounding.tolist(), chance.tolist(), evidence(_TOLERANCE), strict=True)
    layers = tuple(LayerRoutes(layer, *values) for layer, values in enumerate(columns) if tokens[layer])
    return layers, _parting(layers, dict(enumerate(evidence(1))))


def _parting(layers: Sequence[LayerRoutes], suspicion: Mapping[int, float]) -> Finding | None:
    at = next((at for at, each in enumerate(layers) if each.evidence >= DECISIVE + math.log(len(layers))), None)
    if at is None:
        return None
    first, start = layers[at], at
    while start and suspicion[layers[start - 1].layer] >= _SUSPICIOUS:
        start -= 1
    evidence = (
        f"Routes first part from the trainer's at layer {first.layer}: its router would choose other experts for "
        f"{first.missed:.1%} of those recorded, against {first.rounding:.1%} from rounding and {first.chance:.0%} by "
        f"chance. That is {first.evidence:.0f} nats of evidence that it is more than {_TOLERANCE:g} times rounding."
    )
    if start < at:
        evidence += f" It may begin as early as layer {layers[start].layer}, where the excess is too small to prove."
    place = (
        "That is the first MoE layer, so compare what leads up to its router: the embeddings, RoPE and attention."
        if at == 0
        else f"Compare what the engine computes from the experts of layer {layers[at - 1].layer} up to the router of "
        f"layer {first.layer}: its weights, its quantisation and its kernels."
    )
    fix = f"{place} Until they agree, replay the routes, so that the gradient reaches the experts that were used."
    return Finding("routes_part", evidence, fix, {"layer": first.layer, "earliest_layer": layers[start].layer})
