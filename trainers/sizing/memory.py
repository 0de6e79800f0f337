"""The memory that a run takes on each GPU, by part, and the settings that lower it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from replay.errors import ReplayError
from replay.logprobs.full import MOST_BLOCKS
from replay.rollouts.formats.arrays import ModelShape
from replay.routing.run import SCORES_AT_ONCE
from trainers.config.layout import Layout
from trainers.config.schema import Config
from trainers.sizing.outline import Outline, Weight

_FP32 = 4
_RESERVE = 0.1
# A forced expert is held as int16 and as int64, beside the router's own choice.
_BYTES_PER_ROUTE = 18
# Its logprob, entropy and ratio, and the indexes of a narrow support.
_BYTES_PER_SCORE = 64


class Memory(NamedTuple):
    """Bytes on the fullest GPU."""

    weights: float
    gradients: float
    optimiser: float
    activations: float
    working: float
    copies: float
    reference: float
    sampler: float

    @property
    def reserve(self) -> float:
        """For CUDA's context, NCCL, fragmentation and uneven experts."""
        return _RESERVE * sum(self)

    @property
    def total(self) -> float:
        return sum(self) + self.reserve


def slots_of(config: Config) -> int:
    """In one rank's largest pass. A sequence above the budget runs alone, and its prompt's length is not known."""
    return max(config.batch.micro_tokens, math.ceil(longest_reply(config) / config.parallel.sequence))


def estimate(config: Config, layout: Layout, outline: Outline, reference: Sequence[Weight] = ()) -> Memory:
    """`reference` holds the weights of a second model, if the run loads one."""
    size = outline.dtype.itemsize
    trained = _held((each for each in outline.weights if each.is_trained), layout)
    frozen = _held((each for each in outline.weights if not each.is_trained), layout)
    activations, working = _activations(config, layout, outline)
    return Memory(
        weights=_FP32 * trained + size * frozen,
        gradients=_FP32 * trained,
        optimiser=2 * _FP32 * trained if config.optimizer.name == "adamw" else 0,
        activations=activations,
        working=working,
        copies=_copies(config, layout, outline),
        reference=size * _held(reference, layout),
        sampler=_sampler(config, layout, outline),
    )


def _held(weights: Iterable[Weight], layout: Layout) -> int:
    """The elements on rank 0. FSDP cuts the first axis, and rounds up."""
    return sum(
        each.shape.numel()
        if each.is_whole or not (layout.is_sharded and each.shape)
        else math.ceil(each.shape[0] / layout.ranks) * each.shape[1:].numel()
        for each in weights
    )


def _activations(config: Config, layout: Layout, outline: Outline) -> tuple[float, float]:
    """What a forward pass leaves for backward, and what one layer or the head needs on top of that."""
    slots, text, shape = slots_of(config), outline.config.get_text_config(), ModelShape.of(outline.config)
    layers = [saved.at(slots) for part, saved in outline.saved.items() if isinstance(part, int)]
    routed = len({each.layer for each in outline.weights if each.is_routed})
    routes, scores = (routed * slots * (count or 0) for count in (shape.top_k, shape.experts))
    kept = outline.saved["outside"].at(slots) + _BYTES_PER_ROUTE * routes + _BYTES_PER_SCORE * slots * layout.sequence
    if layout.sequence > 1:  # Each rank also gets the whole group's routes, as int16.
        kept += 2 * routes * layout.sequence
    if config.loss.load_balancing:
        kept += 3 * _FP32 * scores  # the routers' scores, their probabilities, and those by sequence
    elif scores <= SCORES_AT_ONCE:
        kept += _FP32 * scores
    working = max(layers)  # A layer's gradients take about as much as what it saved.
    if layout.experts > 1:  # A token is copied for each of its experts, once to be sent and once on arrival.
        working += 2 * (shape.top_k or 0) * slots * text.hidden_size * outline.dtype.itemsize
    if config.model.gradient_checkpointing:
        kept, working = kept + outline.saved["inputs"].at(slots), working + max(layers)
    else:
        kept += sum(layers)
    return kept, max(working, _FP32 * slots * text.vocab_size / MOST_BLOCKS)


def _copies(config: Config, layout: Layout, outline: Outline) -> float:
    """Weights in the dtype of the forward pass, and the buffers in which ranks add their gradients."""
    size, is_full, units = outline.dtype.itemsize, not config.model.lora.rank, Counter[int | None]()
    for each in outline.weights:
        units[each.layer] += each.shape.numel() // (layout.experts if each.is_routed else 1)
    outside, largest = units.pop(None), max(units.values())
    if layout.is_sharded:
        # FSDP holds a layer, the next one and a buffer. Training adds the layer's gradient, twice.
        gradients = (size + _FP32) * largest + size * outside if is_full else 0
        return size * (3 * largest + outside) + gradients
    cast = outside + (largest if config.model.gradient_checkpointing else units.total())
    buckets = _FP32 * sum(each.shape.numel() for each in outline.weights if each.is_trained)
    return (size * cast if is_full and size < _FP32 else 0) + (buckets if layout.ranks > 1 else 0)


def _sampler(config: Config, layout: Layout, outline: Outline) -> float:
    if config.data.rollouts or config.sampler.kind != "embedded":
        return 0
    settings, rollout = config.sampler.embedded, config.rollout
    sequences = min(settings.batch_size, math.ceil(rollout.groups / layout.ranks) * rollout.group_size)
    numbers = sum(each.shape.numel() for each in outline.weights) + sequences * longest_reply(config) * outline.cached
    return numbers * (_FP32 if settings.precision == "fp32" else 2)


def longest_reply(config: Config) -> int:
    """The most tokens sampled for one sequence, over all its turns. Recorded rollouts are not read."""
    rollout = config.rollout
    has_turns = rollout.environment or rollout.agent or rollout.tools is not None
    return 0 if config.data.rollouts else rollout.max_new_tokens * (rollout.max_turns if has_turns else 1)


@contextmanager
def explaining_out_of_memory(config: Config) -> Iterator[None]:
    """Turn a failed allocation into an error that names the settings to change."""
    try:
        yield
    except (RuntimeError, ReplayError) as error:
        cause = error.__cause__ if isinstance(error, ReplayError) else error  # loading wraps whatever it meets
        # The host's allocator raises a plain RuntimeError.
        if not isinstance(cause, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(cause):
            raise
        cures = "".join(f"\n  {cure}" for cure in _cures(config))
        raise ReplayError(
            f"Out of memory: {cause}\nThese lower what a rank needs:{cures}\n"
            "Add --dry-run --gpus N --gpu-memory GB to the command to see the memory by part, and settings that fit."
        ) from error


def _cures(config: Config) -> Iterator[str]:
    parallel, sampler = config.parallel, config.sampler
    if not config.model.gradient_checkpointing:
        yield "model.gradient_checkpointing=true, which recomputes activations"
    yield f"batch.micro_tokens below {config.batch.micro_tokens}, which leaves the gradient as it is"
    yield f"parallel.sequence above {parallel.sequence}, if single sequences are longer than batch.micro_tokens"
    yield "more GPUs" + ("" if parallel.shard else ", with parallel.shard=true") + ", to divide weights and optimiser"
    yield f"parallel.experts above {parallel.experts}, so that a rank gathers fewer experts"
    if not config.model.lora.rank:
        yield "model.lora.rank=32, which trains adapters alone"
    if sampler.kind == "embedded" and not config.data.rollouts:
        yield f"sampler.embedded.batch_size below {sampler.embedded.batch_size}, or a server (sampler.kind)"
