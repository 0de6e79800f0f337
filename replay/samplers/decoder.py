"""A batch of sequences stepping through a transformers model with a KV cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from replay.routing import RoutingRun


class Decoder:
    """Holds the cache and the next-token `logits [B, V]` of the rows that are still running.

    Equal prompts are computed once, so a group's samples also share their prompt's routes. `routing` is
    an open `record_routes` block on the model, if routes are wanted.
    """

    logits: Tensor

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]], routing: RoutingRun | None) -> None:
        self._model = model
        self._routing = routing
        accepted = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in accepted
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        # transformers is renaming the last two to the first.
        self._cache_name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        self._cache: Any = None

        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        sources = [distinct[tuple(prompt)] for prompt in prompts]
        padded = pad_sequence([torch.tensor(prompt) for prompt in distinct], True, -1, "left").to(model.device)
        self._attention_mask = (padded >= 0).long()
        used = self._forward(padded.clamp(min=0))
        self.prompt_routes: list[Tensor] | None = None
        if used is not None:
            used = used.cpu()
            self.prompt_routes = [used[row, -len(prompt) :] for row, prompt in zip(sources, prompts, strict=True)]
        if len(distinct) < len(prompts):
            self.select(torch.tensor(sources, device=model.device))

    def select(self, rows: Tensor) -> None:
        """Go on with these rows only. A row may be named more than once."""
        self._cache.reorder_cache(rows)
        if hasattr(self._cache, "linear_cache"):  # MiniMax keeps recurrent states that its reorder_cache forgets
            self._cache.linear_cache = [state[rows] if len(state) else state for state in self._cache.linear_cache]
        self._attention_mask = self._attention_mask[rows]
        self.logits = self.logits[rows]

    def feed(self, tokens: Tensor) -> Tensor | None:
        """Append `tokens [B]`, and return the routes `[B, L, K]` that they took."""
        self._attention_mask = torch.nn.functional.pad(self._attention_mask, (0, 1), value=1)
        used = self._forward(tokens[:, None])
        return None if used is None else used[:, 0]

    def _forward(self, input_ids: Tensor) -> Tensor | None:
        options = {**self._options, self._cache_name: self._cache}
        if self._takes_positions:
            options["position_ids"] = (self._attention_mask.cumsum(-1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        output = self._model(input_ids=input_ids, attention_mask=self._attention_mask, use_cache=True, **options)
        self._cache = getattr(output, self._cache_name)
        self.logits = output.logits[:, -1].float()
        return None if self._routing is None else self._routing.routes
