"""How fast a run learns, and where its time and memory go."""

import re
import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, get_args

import numpy as np
import torch
from torch import nn

from replay.metrics import Metrics
from replay.models.wrappers import input_device, language_model, layer_config, layers_of, text_config
from replay.rollouts import Experience
from replay.rollouts.formats.arrays import ModelShape
from replay.rollouts.support import is_replayed
from replay.scoring.layouts import input_tokens, pack_shared
from trainers.config.schema import Config
from trainers.policy import Update
from trainers.sizing.outline import is_routed

Phase = Literal["learning", "waiting", "pushing", "saving"]

# Dense bf16 TFLOP/s, by the device's name. The first match counts.
_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H[12]00": 989,
    "A[18]00": 312,
    "L40S": 362,
    "MI3(00|25)X": 1307,
}


class Throughput:
    """Times the loop's phases. A report covers the time since the one before, and so the previous step's save."""

    def __init__(self, config: Config, model: nn.Module) -> None:
        self._config, self._device, self._operations = config, input_device(model), Operations(model)
        is_half_on_gpu = self._device.type == "cuda" and config.model.dtype != "float32"
        self._peak = peak_tflops(torch.cuda.get_device_name(self._device)) if is_half_on_gpu else None
        self._seconds: dict[Phase | None, float] = defaultdict(float)
        self._phase: Phase | None = None
        self._since = time.perf_counter()

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        """A phase inside another stops that one's clock."""
        outer = self._switch(phase)
        try:
            yield
            if phase == "learning" and self._device.type != "cpu":
                torch.accelerator.synchronize()  # the optimiser's kernels are only queued
        finally:
            self._switch(outer)

    def report(self, updates: Sequence[Update], learned: Metrics) -> Metrics:
        """A collective. `learned` is what learning from `updates` measured."""
        self._switch(self._phase)
        seconds, self._seconds, config = self._seconds, defaultdict(float), self._config
        batches = [
            micro.batch.experiences for update in updates for micro in update.micro_batches if not micro.is_filler
        ]
        share = config.batch.epochs / config.parallel.sequence  # a sequence group's ranks hold the same batches
        tokens = share * sum(len(each.tokens) for batch in batches for each in batch)
        work = share * sum(self._operations.of(batch, config.replay.support) for batch in batches) / 1e12
        metrics = Metrics.mean("time/tokens_per_gpu_second", tokens, seconds["learning"])
        metrics += Metrics.mean("time/tflops_per_gpu", work, seconds["learning"])
        if self._peak is not None:
            metrics += Metrics.mean("time/mfu", work, self._peak * seconds["learning"])
        for phase in get_args(Phase):
            metrics += Metrics.mean(f"time/{phase}_share", seconds[phase], sum(seconds.values()))
        if config.parallel.experts > 1 and (counts := learned.reduce().tables.get("routing/expert_counts")):
            metrics += Metrics.max("time/busiest_expert_rank", busiest_rank(counts, config.parallel.experts))
        return metrics + Metrics.max("time/peak_memory_gb", peak_memory(self._device) / 1e9)

    def _switch(self, phase: Phase | None) -> Phase | None:
        now, previous = time.perf_counter(), self._phase
        self._seconds[previous] += now - self._since
        self._phase, self._since = phase, now
        return previous


class Operations:
    """The floating-point operations that a forward and a backward pass cannot do without.

    A shared prefix counts once, a token counts its own experts, and a token with a support needs no head. Padding and
    recomputation do not count. A weight takes 2 operations forward, 2 for its input's gradient and 2 for its own.
    """

    def __init__(self, model: nn.Module) -> None:
        stock, config = language_model(model), text_config(model)
        shape, in_layers = ModelShape.of(config), {each for layer in layers_of(stock) for each in layer.parameters()}
        used = shape.top_k / shape.experts if shape.experts and shape.top_k else 1
        self._per_slot = sum(
            _per_token(each) * (used if is_routed(name, each, shape.experts) else 1)
            for name, each in stock.named_parameters()
            if each in in_layers and each.ndim > 1
        )
        self._head = sum(map(_per_token, stock.get_output_embeddings().parameters()))
        self._per_pair = Counter[int | None]()  # of a query and a key, in all layers, by how far they reach
        for number, kind in enumerate(getattr(config, "layer_types", None) or [None] * (shape.layers or 0)):
            layer = layer_config(config, number)
            if kind in (None, "full_attention", "sliding_attention") and getattr(layer, "num_attention_heads", None):
                width = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
                widths = sum(getattr(layer, name, None) or width for name in ("qk_head_dim", "v_head_dim"))
                reach = None if kind == "full_attention" else getattr(layer, "sliding_window", None) or None
                self._per_pair[reach] += 6 * layer.num_attention_heads * widths

    def of(self, experiences: Sequence[Experience], supports: bool) -> float:
        seen = pack_shared([input_tokens(each).numpy() for each in experiences]).positions + 1
        attention = sum(cost * int(seen.clip(0, reach).sum()) for reach, cost in self._per_pair.items())
        rows = sum(int(each.action_mask.sum()) for each in experiences if not (supports and is_replayed(each.support)))
        return self._per_slot * len(seen) + attention + self._head * rows


def peak_tflops(device_name: str) -> float | None:
    return next((peak for pattern, peak in _PEAKS.items() if re.search(rf"\b{pattern}\b", device_name)), None)


def busiest_rank(counts: list[list[float]], ranks: int) -> float:
    """From each layer's tokens by expert. A rank holds a run of experts, and every layer waits for its own busiest."""
    loads = np.array([[part.sum() for part in np.array_split(layer, ranks)] for layer in counts if any(layer)])
    return float(loads.max(axis=1).sum() / loads.mean(axis=1).sum()) if len(loads) else 1.0


def _per_token(parameter: nn.Parameter) -> int:
    return (6 if parameter.requires_grad else 4) * parameter.numel()


def peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
