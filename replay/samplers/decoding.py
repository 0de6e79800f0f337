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
from transformers.cache_utils import DynamicCache, DynamicLayer

from replay.routing import RoutingRun
from replay.transfer import to_device

# Steps between two copies of the cache. A CUDA graph is captured after each copy, which costs a few steps' time.
_EAGER_STEPS, _GRAPHED_STEPS, _FEWEST_GRAPHED_STEPS = 32, 128, 16
# Without a graph, the rows of finished sequences are dropped once they are this share of the batch.
_IDLE_SHARE = 1 / 8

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
        self._slot, self._last_slot = padded.shape[1], padded.shape[1] + steps
        self._inputs = padded.new_empty(3, 0)  # each row's token, position and slot, where a graph can find them

    def feed(self, sequences: Sequence[int], tokens: np.ndarray) -> Tensor | None:
        """Go on with these sequences only, append a token to each, and return the tokens' routes `[B, L, K]`."""
        self._rows, self._lengths = self._rows[sequences], self._lengths[sequences]
        if self._needs_refit():
            self._refit()
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[0, self._rows], inputs[1, self._rows], inputs[2] = tokens, self._lengths, self._slot
        self._inputs.copy_(to_device(inputs, self._device))
        if self._graphs and self._graph is None:
            if self._last_slot - self._slot >= _FEWEST_GRAPHED_STEPS:
                self._graph = captured(self._step, self._device)
            self._graphs = self._graph is not None
        logits, routes = (self._graph or self._step)()
        self._slot += 1
        self._lengths += 1
        # Indexing also copies the results out of the graph's memory.
        rows = to_device(self._rows, self._device)
        self.logits = logits[rows]
        return None if routes is None else routes[rows, 0]

    def _needs_refit(self) -> bool:
        held = self._inputs.shape[1]
        if not self._has_slots:
            return len(self._rows) != held
        is_full = self._slot == self._attention_mask.shape[1]
        return is_full or (not self._graphs and len(self._rows) <= held * (1 - _IDLE_SHARE))

    def _refit(self) -> None:
        """Copy the cache, to give each sequence one row of its own and, where the cache has slots, free ones."""
        rows = to_device(self._rows, self._device)
        self._rows, self._inputs, self._graph = np.arange(len(rows)), rows.new_empty(3, len(rows)), None
        self._attention_mask = self._attention_mask[rows]
        if not self._has_slots:
            self._cache.reorder_cache(rows)
            if hasattr(self._cache, "linear_cache"):  # MiniMax keeps recurrent states that its reorder_cache forgets
                self._cache.linear_cache = [state[rows] if len(state) else state for state in self._cache.linear_cache]
            return
        width = min(self._slot + (_GRAPHED_STEPS if self._graphs else _EAGER_STEPS), self._last_slot)
        width += -width % 16  # CUDA's attention would otherwise pad the attention mask in every layer
        self._attention_mask = F.pad(self._attention_mask, (0, width - self._attention_mask.shape[1]))
        for index, layer in enumerate(self._cache.layers):
            self._cache.layers[index] = _Slots(layer, rows, width, self._inputs[2, :1])

    def _step(self) -> tuple[Tensor, Tensor | None]:
        tokens, positions, slots = self._inputs
        if self._has_slots:
            self._attention_mask.index_fill_(1, slots[:1], 1)
        elif all(getattr(self._cache, "is_linear", None) or [False]):  # Mamba multiplies its inputs by the mask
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


def _is_plain(kv: Any) -> bool:
    """Whether a cache holds every token's keys and values in every layer, and nothing else."""
    return type(kv) is DynamicCache and all(type(each) is DynamicLayer and each.is_initialized for each in kv.layers)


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


def captured(step: Step, device: torch.device) -> Step | None:
    """Capture `step` as a CUDA graph, which one call launches whole. `None` if the step waits for the device.

    It runs once before the capture, so running it again must change nothing.
    """
    stream, mode = _capture_stream(device), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            step()
    except RuntimeError:  # any other fault comes again when the step runs without a graph
        return None
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream(device).wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = step()

    def replay() -> tuple[Tensor, Tensor | None]:
        graph.replay()
        return outputs

    return replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it meets, so all captures use the same one."""
    return torch.cuda.Stream(device)
