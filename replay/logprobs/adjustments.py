"""Repetition, presence and frequency penalties and logit bias, as the sampler applied them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.logprobs.sequences import SampledSequence, per_row
from replay.logprobs.tensors import offsets_of, to_device
from replay.sampling import penalised

_END_KEY = np.iinfo(np.int64).max


@dataclass(frozen=True)
class LogitAdjustments:
    """Changes to the logits that depend on a row's history. Build it with `for_sequences`.

    Listing each row's penalised ids would take memory quadratic in the length. Instead the sequences are laid end to
    end, and every token is stored once under the key `id * stride + position`. How often an id occurs in a row's
    history is then the distance between two binary searches.

    | Engine | Order | Repetition penalty covers |
    |---|---|---|
    | vLLM | bias, repetition, frequency and presence | prompt and output |
    | SGLang | frequency and presence, repetition, bias | output |
    """

    ids: np.ndarray  # ascending: every id that some row adjusts
    stride: int
    history_keys: Tensor
    bias_keys: Tensor  # id * stride + the position at which the sequence starts
    bias_values: Tensor
    positions: Tensor  # [rows, 3]: start of the sequence, start of the turn's output, the row's own token
    penalties: Tensor  # [rows, 3]: repetition, frequency, presence
    from_sglang: Tensor  # [rows]

    @classmethod
    def for_sequences(cls, sequences: Iterable[SampledSequence | tuple[Any, ...]]) -> "LogitAdjustments | None":
        """Adjustments for all the sequences' rows, in order; `None` if no sequence had a penalty or a bias."""
        listed = [SampledSequence(*sequence) for sequence in sequences]
        if not any(sequence.sampling is not None and sequence.sampling.reweights for sequence in listed):
            return None
        starts = offsets_of(np.array([len(sequence.tokens) for sequence in listed]))
        stride = int(starts[-1]) + 1
        placed = list(zip(listed, starts[:-1].tolist(), strict=True))
        history_keys = np.sort(np.concatenate([_history_keys(*each, stride) for each in placed]))
        biases = sorted(item for each in placed for item in _biases(*each, stride))
        bias_keys = np.array([key for key, _ in biases], dtype=np.int64)
        return cls(
            ids=np.unique(np.concatenate([history_keys, bias_keys]) // stride),
            stride=stride,
            # A closing key lets every search land on an entry.
            history_keys=torch.from_numpy(np.append(history_keys, _END_KEY)),
            bias_keys=torch.from_numpy(np.append(bias_keys, _END_KEY)),
            bias_values=torch.tensor([*(value for _, value in biases), 0.0], dtype=torch.float64),
            positions=torch.from_numpy(np.concatenate([start + _positions(sequence) for sequence, start in placed])),
            penalties=torch.from_numpy(per_row(listed, [_penalties(sequence) for sequence in listed], np.float64)),
            from_sglang=torch.from_numpy(per_row(listed, [sequence.from_sglang for sequence in listed], np.bool_)),
        )

    def __len__(self) -> int:
        return len(self.positions)

    def to(self, device: torch.device) -> "LogitAdjustments":
        moved: dict[str, Any] = {
            name: to_device(value, device) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **moved)

    def apply(self, logits: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        """Adjust `logits`, whose row and vocabulary indexes `rows` and `ids` broadcast to its shape."""
        start, output_start, position = self.positions[rows].unbind(-1)
        repetition, frequency, presence = self.penalties[rows].to(logits.dtype).unbind(-1)
        keys = ids * self.stride

        before_sequence, before_output, before_row = (
            torch.searchsorted(self.history_keys, keys + place) for place in (start, output_start, position)
        )
        slot = torch.searchsorted(self.bias_keys, keys + start)
        return penalised(
            logits,
            times_generated=before_row - before_output,
            in_prompt=before_output > before_sequence,
            bias=torch.where(self.bias_keys[slot] == keys + start, self.bias_values[slot], 0.0).to(logits.dtype),
            repetition=repetition,
            frequency=frequency,
            presence=presence,
            from_sglang=self.from_sglang[rows],
        )

    def apply_to_tile(self, logits: Tensor, rows: Tensor, columns: slice) -> Tensor:
        """Adjust `logits [len(rows), columns]`, visiting only the columns that can change."""
        first, last = np.searchsorted(self.ids, [columns.start, columns.stop])
        if first == last:
            return logits
        ids = to_device(self.ids[first:last], logits.device)
        local = ids - columns.start
        return logits.index_copy(1, local, self.apply(logits.index_select(1, local), rows[:, None], ids))


def _penalties(sequence: SampledSequence) -> tuple[float, float, float]:
    sampling = sequence.sampling
    if sampling is None:
        return 1.0, 0.0, 0.0
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty


def _history_keys(sequence: SampledSequence, start: int, stride: int) -> np.ndarray:
    if _penalties(sequence) == (1.0, 0.0, 0.0):
        return np.zeros(0, dtype=np.int64)
    tokens = np.asarray(sequence.tokens).astype(np.int64)
    return tokens * stride + start + np.arange(len(tokens))


def _biases(sequence: SampledSequence, start: int, stride: int) -> list[tuple[int, float]]:
    biases = dict(sequence.sampling.logit_bias) if sequence.sampling is not None else {}
    return [(int(token) * stride + start, float(value)) for token, value in biases.items()]


def _positions(sequence: SampledSequence) -> np.ndarray:
    scored = np.asarray(sequence.scored).astype(np.int64)
    length = len(sequence.tokens) - sequence.prompt_length
    if len(scored) and (scored.min() < 0 or scored.max() >= length):
        found = f"{scored.min()} to {scored.max()}"
        raise ReplayError(f"`scored` must hold completion indexes, from 0 to {length - 1}; found {found}.")
    turn_starts = np.union1d([0], np.asarray(sequence.turn_starts)).astype(np.int64)
    output_start = turn_starts[np.searchsorted(turn_starts, scored, side="right") - 1]
    prompt = sequence.prompt_length
    return np.stack([np.zeros_like(scored), prompt + output_start, prompt + scored], axis=1)
