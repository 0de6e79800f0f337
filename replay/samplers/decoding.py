"""The forward passes of the embedded sampler: a batch of sequences with a KV cache."""

import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import masking_utils
from transformers.cache_utils import DynamicCache, DynamicLayer

from replay.errors import warn_once
from replay.models.internals import reorder_cache
from replay.routing import RoutingRun
from replay.transfer import to_device

# Steps between two copies of the cache. A CUDA graph is captured after each copy, which costs a few steps' time.
_EAGER_STEPS, _GRAPHED_STEPS, _FEWEST_GRAPHED_STEPS = 32, 128, 16
# Without a graph, the rows of finished sequences are dropped once they are this share of the batch.
_IDLE_SHARE = 1 / 8
# cuBLAS keeps a workspace for each stream that it meets, so all captures on a device use the same one.
_capture_stream = cache(torch.cuda.Stream)

Step = Callable[[], tuple[Tensor, Tensor | None]]


class CachedBatch:
    """Sequences that step through a transformers model together. `logits [B, V]` are for their next tokens.

    Equal prompts are computed once, so a group's samples also share their `prompt_routes`. Where every layer has plain
    full attention, the cache gets free slots and keeps the rows of finished sequences for a while. A step then copies
    nothing and changes no shape, so a CUDA graph can replay it. Other models keep their own cache.

    `routing` is an open `record_routes` block on the model, if routes are wanted. At most `steps` steps will follow.
    """

    def __init__(
        self, model: Any, prompts: Sequence[Sequence[int]], routing: RoutingRun | None, steps: int, graphs: bool
    ) -> None:
        self._model, self._routing, self._device = model, routing, model.device
        self._accepted = inspect.signature(model.forward).parameters
        # transformers is renaming the last two to the first.
        self._cache_name = next((n for n in ("cache", "cache_params") if n in self._accepted), "past_key_values")
        self._cache: Any = None

        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        self._rows = np.array([distinct[tuple(prompt)] for prompt in prompts])  # each sequence's row of the cache
        self._lengths = np.array([len(prompt) for prompt in prompts])
        padded = to_device(pad_sequence([torch.tensor(prompt) for prompt in distinct], True, -1, "left"), self._device)
        self._attention_mask = (padded >= 0).long()
        logits, routes = self._forward(padded.clamp(min=0), (self._attention_mask.cumsum(-1) - 1).clamp(min=0))
        self.logits = logits[to_device(self._rows, self._device)]
        self.prompt_routes: list[Tensor] | None = None
        if routes is not None:
            routes = routes.cpu()
            self.prompt_routes = [routes[row, -len(prompt) :] for row, prompt in zip(self._rows, prompts, strict=True)]

        self._has_slots = "position_ids" in self._accepted and model.is_backend_compatible() and _is_plain(self._cache)
        self._graphs = graphs and self._has_slots and may_capture(self._device)
        self._graph: Step | None = None
        self.capture_failed = False
        self._slot, self._last_slot = padded.shape[1], padded.shape[1] + steps
        self._inputs = padded.new_empty(3, 0)  # each row's token, position and slot, where a graph can find them

    def feed(self, sequences: Sequence[int], tokens: np.ndarray) -> Tensor | None:
        """Go on with these sequences only, append a token to each, and return the tokens' routes `[B, L, K]`."""
        self._rows, self._lengths = self._rows[sequences], self._lengths[sequences]
        held = self._inputs.shape[1]
        is_sparse = not self._graphs and len(self._rows) <= held * (1 - _IDLE_SHARE)
        is_full = self._slot == self._attention_mask.shape[1]
        if (is_full or is_sparse) if self._has_slots else len(self._rows) != held:
            self._refit()
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[0, self._rows], inputs[1, self._rows], inputs[2] = tokens, self._lengths, self._slot
        self._inputs.copy_(to_device(inputs, self._device))
        if self._graphs and self._graph is None:
            try:
                self._graph = captured(self._step, self._device)
            except Exception as error:  # a fault that has nothing to do with graphs comes again below
                self._graphs, self.capture_failed = False, True
                warn_once(f"Decoding without CUDA graphs, as sampler.embedded.cuda_graphs=false would: {error}")
        logits, routes = (self._graph or self._step)()
        self._slot += 1
        self._lengths += 1
        # Indexing also copies the results out of the graph's memory.
        rows = to_device(self._rows, self._device)
        self.logits = logits[rows]
        return None if routes is None else routes[rows, 0]

    def _refit(self) -> None:
        """Copy the cache, to give each sequence one row of its own and, where the cache has slots, free ones."""
        rows = to_device(self._rows, self._device)
        self._rows, self._inputs, self._graph = np.arange(len(rows)), rows.new_empty(3, len(rows)), None
        self._attention_mask = self._attention_mask[rows]
        if not self._has_slots:
            reorder_cache(self._cache, rows)
            return
        self._graphs &= self._last_slot - self._slot >= _FEWEST_GRAPHED_STEPS
        width = min(self._slot + (_GRAPHED_STEPS if self._graphs else _EAGER_STEPS), self._last_slot)
        width += -width % 16  # CUDA's attention would otherwise pad the attention mask in every layer
        self._attention_mask = F.pad(self._attention_mask, (0, width - self._attention_mask.shape[1]))
        for index, layer in enumerate(self._cache.layers):
            self._cache.layers[index] = _Slots(layer, rows, width, self._inputs[2, :1])

    def _step(self) -> tuple[Tensor, Tensor | None]:
        tokens, positions, slots = self._inputs
        if self._has_slots:
            self._attention_mask.index_fill_(1, slots[:1], 1)
        elif _is_recurrent(self._cache):  # Mamba multiplies its inputs by the mask
            self._attention_mask = self._attention_mask[:, -1:]
        else:
            self._attention_mask = F.pad(self._attention_mask, (0, 1), value=1)
        return self._forward(tokens[:, None], positions[:, None])

    def _forward(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        optional = {"position_ids": position_ids, "logits_to_keep": 1, "output_router_logits": False}
        options = {name: value for name, value in optional.items() if name in self._accepted}
        options[self._cache_name] = self._cache
        output = self._model(input_ids=input_ids, attention_mask=self._attention_mask, use_cache=True, **options)
        self._cache = getattr(output, self._cache_name)
        return output.logits[:, -1], None if self._routing is None else self._routing.routes


def can_pad(model: Any) -> bool:
    """Whether left padding leaves the model's logits as they are: it must be told each position, or be recurrent."""
    if model.config.model_type == "minimax":  # its cached steps go wrong even so
        return False
    if model.config.model_type == "deepseek_v4":  # without this function, it compresses padding along with the tokens
        return hasattr(masking_utils, "create_compression_mask")
    accepted = inspect.signature(model.forward).parameters
    is_recurrent = set(getattr(model.config, "layer_types", None) or ["attention"]) <= {"linear_attention", "mamba"}
    return "attention_mask" in accepted and ("position_ids" in accepted or is_recurrent)


def _is_plain(kv: Any) -> bool:
    """Whether a cache holds every token's keys and values in every layer, and nothing else."""
    return type(kv) is DynamicCache and all(type(each) is DynamicLayer and each.is_initialized for each in kv.layers)


def _is_recurrent(kv: Any) -> bool:
    """Whether no layer holds keys. transformers 5.17 also calls a layer linear that has a window of them as well."""
    is_linear = getattr(kv, "is_linear", None) or [False]
    return all(is_linear) and not any(isinstance(each, DynamicLayer) for each in kv.layers)


class _Slots(DynamicLayer):
    """One layer's keys and values at a fixed width. `slot [1]`, on the device, says where the next token goes."""

    is_compileable = True  # transformers then builds the attention mask without waiting for the device

    def __init__(self, layer: Any, rows: Tensor, width: int, slot: Tensor) -> None:
        super().__init__()
        free = (0, 0, 0, width - layer.keys.shape[2])
        self.keys, self.values = (F.pad(states.index_select(0, rows), free) for states in (layer.keys, layer.values))
        self.is_initialized, self._width, self._slot = True, width, slot

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self._slot, key_states), self.values.index_copy_(2, self._slot, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._width, 0

    def get_seq_length(self) -> Any:
        return self._slot[0]


def may_capture(device: torch.device) -> bool:
    """A capture can fail if another thread uses the device meanwhile, as the trainer does when sampling runs ahead."""
    return device.type == "cuda" and threading.current_thread() is threading.main_thread()


def captured(step: Step, device: torch.device) -> Step:
    """Capture `step` as a CUDA graph, which one call launches whole. It runs once first, so it must be repeatable."""
    stream, mode, graph = _capture_stream(device), torch.cuda.get_sync_debug_mode(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")  # "error" would raise in other threads too
            step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream(device).wait_stream(stream)
    if any("called a synchronizing" in str(each.message) for each in seen):
        raise RuntimeError("the model's step, or another thread, waits for the device.")
    try:  # the outer block restores the stream, which torch does not after a capture that breaks
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = step()
    except Exception:  # some versions also leave the generator in capture mode, where it refuses to draw
        generator = torch.cuda.default_generators[stream.device_index]
        generator.graphsafe_set_state(generator.clone_state())
        raise

    def replay() -> tuple[Tensor, Tensor | None]:
        graph.replay()
        return outputs

    return replay
