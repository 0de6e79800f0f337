"""`--dry-run`: the memory a GPU from the model's config alone, and settings that fit."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal

from replay.errors import ReplayError
from trainers import quickstart
from trainers.config.layout import Layout, check_layout, layout_of
from trainers.config.preflight import build_rule
from trainers.config.schema import Config
from trainers.loading import build_skeleton, compute_dtype, load_config
from trainers.parallel import launcher_shards
from trainers.sizing.memory import Memory, estimate, longest_reply, slots_of
from trainers.sizing.outline import Outline, Weight, outline_of, weights_of

_LABELS = {
    "weights": "Weights",
    "gradients": "Gradients",
    "optimiser": "Optimiser",
    "activations": "Saved activations",
    "working": "Working memory",
    "copies": "Gathered and cast weights",
    "reference": "Reference model",
    "sampler": "Embedded sampler",
    "reserve": "Reserve",
    "total": "Total",
}
_GROUPS = (2, 4, 8)  # within a host
_PASS_SIZES = (65536, 32768, 16384, 8192, 4096, 2048)
_MOST_GPUS = 1024


class Sizer(NamedTuple):
    """Estimates for one model under any layout."""

    outline: Outline
    reference: Sequence[Weight]

    @staticmethod
    def of(config: Config) -> "Sizer":
        model, other = config.model, config.loss.reference
        dtype, has_reference = compute_dtype(model, torch.device("cuda")), build_rule(config).recipe.needs_ref_logprobs
        model_config = quickstart.small_moe().config if model.name is None else load_config(model.name, model)
        outline = outline_of(model_config, model, dtype)
        if has_reference and other is not None:
            return Sizer(outline, weights_of(build_skeleton(load_config(other, model), model, dtype)))
        return Sizer(outline, outline.weights if has_reference and not model.lora.rank else ())

    def layout(self, config: Config, gpus: int) -> Layout:
        layout = layout_of(config, gpus, launcher_shards())
        check_layout(layout, config, self.outline.config, config.model.name or "The quick start's model")
        return layout

    def memory(self, config: Config, gpus: int) -> Memory:
        return estimate(config, self.layout(config, gpus), self.outline, self.reference)

    def fit(self, config: Config, gpus: int, limit: float) -> tuple[dict[str, Any], float] | None:
        """The cheapest changes of settings that bring a GPU within `limit` bytes, and its bytes then."""
        for changes in _savings(config):
            with suppress(ReplayError):  # the model cannot have this layout
                if (total := self.memory(_changed(config, changes), gpus).total) <= limit:
                    return changes, total
        return None


def dry_run(config: Config, gpus: int | None, gigabytes: float) -> Iterator[str]:
    """The report's lines. `gpus` defaults to the launcher's ranks, or else to the fewest that the settings allow."""
    gpus = gpus or int(os.environ.get("WORLD_SIZE") or math.lcm(config.parallel.experts, config.parallel.sequence))
    sizer, limit = Sizer.of(config), gigabytes * 1e9
    layout, memory, weights = sizer.layout(config, gpus), sizer.memory(config, gpus), sizer.outline.weights
    count = sum(each.shape.numel() for each in weights)
    trained = sum(each.shape.numel() for each in weights if each.is_trained)
    yield f"{config.model.name or 'The quick start'}: {count:,} parameters, {trained:,} of them trained"
    yield (
        f"{_gpus(gpus)} of {gigabytes:g} GB, {'sharded' if layout.is_sharded else 'a whole model on each'}, "
        f"parallel.experts={layout.experts} parallel.sequence={layout.sequence}, {slots_of(config):,} slots a pass"
    )
    yield ""
    yield "Memory on each GPU"
    for part, label in _LABELS.items():
        if size := round(getattr(memory, part)):
            yield f"  {label:<26}{decimal(size):>10}"
    if sizer.outline.is_eager:
        yield "Eager attention adds its scores, which grow with the square of the length. Set model.attention."
    yield ""
    yield f"A sequence of more than {slots_of(config) * layout.sequence:,} tokens, prompt included, takes more."
    yield from ["This layout fits."] if memory.total <= limit else _advice(sizer, config, gpus, limit)


def _advice(sizer: Sizer, config: Config, gpus: int, limit: float) -> Iterator[str]:
    yield "This layout does not fit."
    for count in (gpus, *(2**power for power in range(gpus.bit_length(), _MOST_GPUS.bit_length()))):
        if found := sizer.fit(config, count, limit):
            settings = " ".join(f"{key}={str(value).lower()}" for key, value in found[0].items())
            yield f"It fits on {_gpus(count)}, at {decimal(round(found[1]))} each" + (
                f", with: {settings}" if settings else "."
            )
            return
    yield "No layout does. Try LoRA (model.lora.rank), a server (sampler.kind) or a lower rollout.max_new_tokens."


def _savings(config: Config) -> Iterator[dict[str, Any]]:
    """Changes of settings, in the order of what they cost in speed: sharding, recomputation, then smaller passes."""
    shard: dict[str, Any] = {"parallel.shard": True}
    divisions = [{}, shard, *(shard | {"parallel.experts": ranks} for ranks in reversed(_GROUPS))]
    recomputation: list[dict[str, Any]] = [{}, {"model.gradient_checkpointing": True}]
    passes: list[dict[str, Any]] = [{}]
    for slots in (size for size in _PASS_SIZES if size < slots_of(config)):
        # A pass can be shorter than the longest reply only if ranks divide it.
        if ranks := next((size for size in (1, *_GROUPS) if size * slots >= longest_reply(config)), None):
            smaller = {"batch.micro_tokens": min(slots, config.batch.micro_tokens)}
            passes.append(smaller | {"parallel.sequence": max(ranks, config.parallel.sequence)})
    for parts in product(passes, recomputation, divisions):
        yield {key: value for part in parts[::-1] for key, value in part.items() if attrgetter(key)(config) != value}


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    for key, value in changes.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def _gpus(count: int) -> str:
    return f"{count} GPU{'s' * (count > 1)}"
