"""The steps between the head's output and the softmax: `replay.sampling`'s rules, applied to many sequences' rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.logprobs.plan import Picks, offsets_of
from replay.sampling import Sampling, lowest_kept, penalised
from replay.transfer import to_device

Integers = Tensor | np.ndarray | Sequence[int]
_END_KEY = np.iinfo(np.int64).max


class SampledSequence(NamedTuple):
    """One sequence's share of the rows to score. Sequences are listed in the order of those rows."""

    tokens: Integers  # [T] prompt and completion, on the host
    prompt_length: int
    scored: Integers  # the completion index of each of this sequence's rows
    sampling: Sampling | None  # None counts as neutral
    engine: str | None = None  # "vllm" or "sglang"; None follows vLLM
    turn_starts: Integers = ()  # completion indexes at which a new request began, with all before as its prompt

    @property
    def from_sglang(self) -> bool:
        if self.engine not in ("vllm", "sglang", None):
            raise ReplayError(f"Unknown engine {self.engine!r}: its sampling rules must be 'vllm' or 'sglang'.")
        return self.engine == "sglang"


@dataclass(frozen=True)
class Truncation:
    """Each row's top-k, top-p and min-p, to rebuild where no support was recorded. Build it with `for_sequences`."""

    top_k: np.ndarray  # 0 is off
    top_p: np.ndarray
    min_p: np.ndarray
    from_sglang: np.ndarray

    @classmethod
    def for_sequences(cls, sequences: Iterable[SampledSequence | tuple[Any, ...]]) -> "Truncation | None":
        """Filters for all the sequences' rows, in order; `None` if no sequence was truncated."""
        listed = [SampledSequence(*sequence) for sequence in sequences]
        settings = [sequence.sampling or Sampling() for sequence in listed]
        if not any(each.truncates for each in settings):
            return None
        return cls(
            top_k=_per_row(listed, [each.top_k or 0 for each in settings], np.int64),
            top_p=_per_row(listed, [each.top_p for each in settings], np.float64),
            min_p=_per_row(listed, [each.min_p for each in settings], np.float64),
            from_sglang=_per_row(listed, [sequence.from_sglang for sequence in listed], np.bool_),
        )

    def __len__(self) -> int:
        return len(self.top_k)

    def __getitem__(self, rows: np.ndarray | slice) -> "Truncation":
        return Truncation(self.top_k[rows], self.top_p[rows], self.min_p[rows], self.from_sglang[rows])

    @property
    def active(self) -> bool:
        return bool(((self.top_k > 0) | (self.top_p < 1) | (self.min_p > 0)).any())

    def cutoffs(self, logits: Tensor) -> Tensor:
        """Find for each row of tempered `logits [rows, V]` a value that separates the kept from the dropped.

        It lies midway between the two, so that it still separates them when the logits are computed again in tiles of
        another shape and round differently.
        """
        kept = logits >= lowest_kept(logits, self.top_k, self.top_p, self.min_p, self.from_sglang)
        last_kept = logits.masked_fill(~kept, torch.inf).amin(1)
        first_dropped = logits.masked_fill(kept, -torch.inf).amax(1)
        midway = (last_kept + first_dropped) / 2
        return torch.where(midway < last_kept, midway, first_dropped)  # neighbouring floats have no value between them


@dataclass(frozen=True)
class LogitAdjustments:
    """Each row's penalties and logit bias. Build it with `for_sequences`.

    Listing each row's penalised ids would take memory quadratic in the length. Instead the sequences are laid end to
    end, and every token is stored once under the key `id * stride + position`. How often an id occurs in a row's
    history is then the distance between two binary searches.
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
        settings = [sequence.sampling or Sampling() for sequence in listed]
        if not any(each.reweights for each in settings):
            return None
        starts = offsets_of(np.array([len(each.tokens) for each in listed]))
        stride = int(starts[-1]) + 1
        penalties = [(each.repetition_penalty, each.frequency_penalty, each.presence_penalty) for each in settings]
        history, biases, positions = [np.zeros(0, dtype=np.int64)], [], []
        for sequence, sampling, penalty, start in zip(listed, settings, penalties, starts[:-1].tolist(), strict=True):
            if penalty != (1, 0, 0):
                tokens = np.asarray(sequence.tokens).astype(np.int64)
                history.append(tokens * stride + start + np.arange(len(tokens)))
            biases += [(token * stride + start, bias) for token, bias in dict(sampling.logit_bias).items()]
            positions.append(start + _positions(sequence))
        history_keys, biases = np.sort(np.concatenate(history)), sorted(biases)
        bias_keys = np.array([key for key, _ in biases], dtype=np.int64)
        return cls(
            ids=np.unique(np.concatenate([history_keys, bias_keys]) // stride),
            stride=stride,
            # A closing key lets every search land on an entry.
            history_keys=torch.from_numpy(np.append(history_keys, _END_KEY)),
            bias_keys=torch.from_numpy(np.append(bias_keys, _END_KEY)),
            bias_values=torch.tensor([*(value for _, value in biases), 0.0], dtype=torch.float64),
            positions=torch.from_numpy(np.concatenate(positions)),
            penalties=torch.from_numpy(_per_row(listed, penalties, np.float64)),
            from_sglang=torch.from_numpy(_per_row(listed, [sequence.from_sglang for sequence in listed], np.bool_)),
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


@dataclass(frozen=True)
class Shaping:
    """The model's own transform, then the sampler's adjustments, then temperature.

    Temperature is left to the softmax, which scales by `inverse_temperature [N]` as it reads the logits.
    """

    transform: Callable[[Tensor], Tensor] | None
    adjustments: LogitAdjustments | None
    inverse_temperature: Tensor

    @property
    def is_identity(self) -> bool:
        return self.transform is None and self.adjustments is None

    def of_picks(self, logits: Tensor, picks: Picks) -> Tensor:
        logits = self._transformed(logits)
        if self.adjustments is None:
            return logits
        return self.adjustments.apply(logits, picks.rows[picks.owners], picks.ids)

    def of_tile(self, logits: Tensor, rows: Tensor, columns: slice) -> Tensor:
        logits = self._transformed(logits)
        return logits if self.adjustments is None else self.adjustments.apply_to_tile(logits, rows, columns)

    def _transformed(self, logits: Tensor) -> Tensor:
        if self.is_identity:
            return logits
        # A copy, because the transform may work in place and these may be the caller's own logits.
        logits = logits.to(self.inverse_temperature.dtype, copy=True)
        return logits if self.transform is None else self.transform(logits).to(logits.dtype)


def _per_row(sequences: Sequence[SampledSequence], values: Sequence[object], dtype: type) -> np.ndarray:
    """Repeat one value per sequence over that sequence's rows."""
    return np.repeat(np.array(values, dtype=dtype), [len(sequence.scored) for sequence in sequences], axis=0)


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
