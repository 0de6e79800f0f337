"""Read what other trainers write to disk: slime's, miles's, verl's and prime-rl's dumps, and files of plain tensors."""

import inspect
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from replay.errors import ReplayError, warn_once
from replay.rollouts.experience import Experience, LogprobKind
from replay.rollouts.files.containers import Opener, opened
from replay.rollouts.formats.arrays import ModelShape, from_bytes
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.support import Support
from replay.rollouts.tensors import from_sequence, from_tensors, sequence_bounds
from replay.sampling import Sampling
from replay.values import as_mapping, brief, first, flags, floats, integer, integers

# Reads one sample, or in a file of plain tensors all of them.
Read = Callable[[], list[Experience]]

NAMED_DUMP = re.compile(r"tq_batch\.pt|gen_batch\.dp|rank_[0-9]+\.bin")
_TELLING_KEY = re.compile(rb"completion_mask|rollout_id|response_length")
_FINISH_REASONS = {"completed": "stop", "truncated": "length", "aborted": "abort", "failed": "error"}
# The fields of prime-rl's MicroBatch, which it stores by position.
_MICRO_BATCH = (
    *("input_ids", "loss_mask", "advantages", "inference_logprobs", "position_ids", "sequence_lengths"),
    *("temperatures", "env_names", "seq_lens", "ref_logprobs", "routed_experts", "mm_kwargs"),
)


def holds_rollouts(path: Path) -> bool:
    """Whether a file in a folder is a dump. Weights and optimiser states have the same suffixes."""
    if NAMED_DUMP.fullmatch(path.name):
        return True
    if path.suffix == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return "completion_mask.npy" in archive.namelist()
    if path.suffix in (".pt", ".safetensors"):
        with path.open("rb") as file:
            return bool(_TELLING_KEY.search(file.read(2**16)))
    return False


@dataclass(frozen=True)
class DumpReader:
    """`sampling` and `logprob_kind` are the user's, and `limit` the most bytes to decompress."""

    limit: int
    model: ModelShape
    sampling: Sampling | None
    logprob_kind: LogprobKind | None

    def records(self, path: Path, opener: Opener) -> list[Read]:
        with reading():
            data = opener(path, self.limit)
            match self._fields(data) if isinstance(data, dict) else data:
                case {"samples": list(samples)}:
                    return [partial(self._slime, sample, data.get("raw_reward")) for sample in samples]
                case {"rollout_data": dict(columns)}:
                    if data.get("cp_size", 1) != 1:
                        raise ReplayError("It holds one context-parallel rank's slices. Load the rollout dump instead.")
                    return [partial(self._slime, row, None) for row in self._rows(columns, "tokens")]
                case {"tensordict": dict(columns)}:
                    labels = {name: data[name] for name in ("keys", "tags") if name in data}
                    return [partial(self._verl, row) for row in self._rows(columns | labels, "responses")]
                case {"input_ids": _, "completion_mask": _, "logprobs": _} as arguments:
                    return [partial(self._plain_tensors, arguments)]
                case [[list(), list(), *_], *_]:
                    return [read for fields in data for read in self._prime_rl(fields)]
        raise ReplayError(
            "This is no dump of slime, miles, verl or prime-rl, and lacks input_ids, completion_mask or logprobs. It "
            f"holds {brief(list(data)) if isinstance(data, dict) else 'a ' + type(data).__name__}."
        )

    def _fields(self, record: Any) -> dict[str, Any]:
        return {name: opened(value, self.limit) for name, value in as_mapping(record, "A record").items()}

    def _rows(self, columns: Mapping[str, Any], key: str) -> Iterator[dict[str, Any]]:
        """The columns that have an entry for each sample, transposed."""
        columns = self._fields(columns)
        count = len(columns[key])
        listed = {name: each for name, each in columns.items() if isinstance(each, list) or getattr(each, "ndim", None)}
        for row in range(count):
            yield {name: column[row] for name, column in listed.items() if len(column) == count}

    def _slime(self, record: Any, raw_rewards: Any) -> list[Experience]:
        """A sample of slime or of miles, its fork. Their training dumps name some fields in the plural."""
        sample = self._fields(record)
        if not len(sample["tokens"]):  # aborted before it was sent
            return []
        length = integer(first(sample.get("response_length"), sample.get("response_lengths")), "response_length")
        mask = first(sample.get("loss_mask"), sample.get("loss_masks"), np.ones(length))
        reward, support = sample.get("reward"), None
        if raw_rewards is not None and "rollout_position" in sample:
            reward = raw_rewards[sample["rollout_position"]]
        info = _scalars(sample) | {"metadata": _scalars(self._fields(sample.get("metadata")))}
        if isinstance(reward, Mapping):
            warn_once("Some rewards are dicts, and the dump does not say which key counts. They are in info['reward'].")
            reward, info["reward"] = None, _scalars(self._fields(reward))
        if sample.get("rollout_top_p_token_offsets") is not None:
            offsets = integers(sample["rollout_top_p_token_offsets"], "rollout_top_p_token_offsets")
            support = Support(sample["rollout_top_p_token_ids"], np.diff(offsets))
        versions = {each if isinstance(each, str | int) else None for each in sample.get("weight_versions") or ()}
        experience = self._sample(
            sample["tokens"],
            np.zeros(length) if sample.get("remove_sample") else mask,
            sample.get("rollout_log_probs"),
            sample.get("rollout_routed_experts"),
            sample.get("log_probs"),
            length=length,
            cure="Have the generate function keep the engine's logprobs.",
            support=support,
            # slime's patch for SGLang renormalises the logprobs over the ids that it returns.
            logprob_kind=self.logprob_kind or ("tempered" if support is None else "processed"),
            engine="sglang",
            reward=reward,
            group=sample.get("group_index"),
            finish_reason=_FINISH_REASONS.get(sample.get("status", "")),
            # With several, the dump does not say where each ends.
            weight_versions=[(*versions, 0, length)] if len(versions) == 1 and None not in versions else (),
            multi_modal_inputs=self._fields(sample.get("multimodal_train_inputs")),
            info=info,
        )
        return [experience]

    def _verl(self, row: dict[str, Any]) -> list[Experience]:
        """The older trainer pads the prompt on the left and the response on the right. The newer pads nothing."""
        if (tag := row.get("tags", {})).get("is_padding"):  # made up, to even out the ranks
            return []
        tokens, width = torch.cat([row["prompts"], row["responses"]]), len(row["responses"])
        present = torch.from_numpy(flags(row.get("attention_mask", np.ones(len(tokens))), "attention_mask"))
        mask, logprobs, trainer_logprobs = (
            row[name][present[len(tokens) - width :]] if name in row else None
            for name in ("response_mask", "rollout_log_probs", "old_log_probs")
        )
        length = int(present[len(tokens) - width :].sum())
        version = tag.get("min_global_steps")
        has_one_version = version is not None and version == tag.get("max_global_steps")
        experience = self._sample(
            tokens[present],
            mask,
            logprobs,
            row["routed_experts"][present] if "routed_experts" in row else None,
            trainer_logprobs,
            length=length,
            cure="Set actor_rollout_ref.rollout.calculate_log_probs=True.",
            logprob_kind=self.logprob_kind or "processed",
            reward=row["rm_scores"].sum() if "rm_scores" in row else None,
            group=row["keys"].rsplit("_", 2)[0] if "keys" in row else None,  # UID_SESSION_INDEX
            weight_versions=[(version, 0, length)] if has_one_version else (),
            multi_modal_inputs=self._fields(opened(row.get("multi_modal_inputs"), self.limit)),
            info=_scalars(row),
        )
        return [experience]

    def _sample(
        self, tokens: Any, mask: Any, logprobs: Any, routes: Any, trainer: Any, *, length: int, cure: str, **fields: Any
    ) -> Experience:
        """`mask`, `logprobs` and the `trainer`'s cover the last `length` tokens."""
        tokens = integers(tokens, "tokens")
        if logprobs is None and length:
            raise ReplayError(f"It has no rollout_log_probs. {cure}")
        if length >= len(tokens):
            raise ReplayError(f"Its response takes {length} of its {len(tokens)} tokens, which leaves no prompt.")

        def whole(values: np.ndarray, name: str) -> np.ndarray:
            if len(values) != length:
                raise ReplayError(f"{name} has {len(values)} entries for a response of {length} tokens.")
            return np.pad(values, (len(tokens) - length, 0))

        sampled = whole(flags(mask, "The loss mask"), "The loss mask")
        if routes is not None and length:
            routes = integers(routes, "routed_experts", ndim=3)
            self.model.check(routes, lowest=NOT_RECORDED)
            # What follows the last sampled token, such as a tool's output, never went through the engine.
            if np.flatnonzero(sampled).max(initial=0) <= len(routes) <= len(tokens):
                routes = np.pad(routes, ((0, len(tokens) - len(routes)), (0, 0), (0, 0)))[:-1]
        return from_sequence(
            tokens,
            sampled,
            whole(floats(first(logprobs, []), "rollout_log_probs"), "rollout_log_probs"),
            prompt_length=len(tokens) - length,
            routes=routes,
            trainer_logprobs=None if trainer is None else whole(floats(trainer, "log_probs"), "log_probs"),
            **fields,
        )

    def _prime_rl(self, fields: list[Any]) -> Iterator[Read]:
        batch = dict(zip(_MICRO_BATCH, fields, strict=False))
        if batch.get("mm_kwargs"):
            raise ReplayError("Its samples' images are concatenated, and only their processor can tell them apart.")
        arrays = {name: np.asarray(batch[name]) for name in (*_MICRO_BATCH[:5], "temperatures")}
        sampled, routes = flags(arrays["loss_mask"], "loss_mask"), None
        bounds = sequence_bounds(np.cumsum([0, *batch["sequence_lengths"]]), torch.from_numpy(sampled))
        if any(len(values) != bounds[-1] for values in arrays.values()):
            raise ReplayError(f"A micro-batch's fields do not all cover its {bounds[-1]} tokens, as in prime-rl 0.8.")
        if batch.get("routed_experts") is not None:
            data, shape, dtype = batch["routed_experts"]
            routes = integers(from_bytes(data, dtype, "routed_experts", shape), "routed_experts", ndim=3)
            self.model.check(routes, lowest=NOT_RECORDED)

        def read(start: int, end: int) -> list[Experience]:
            own = {name: values[start:end] for name, values in arrays.items()}
            temperature, *others = np.unique(own["temperatures"][sampled[start:end]]).tolist()
            if others:
                raise ReplayError(f"Its tokens were sampled at several temperatures: {brief([temperature, *others])}.")
            experience = from_sequence(
                own["input_ids"],
                sampled[start:end],
                floats(own["inference_logprobs"], "inference_logprobs"),
                routes=None if routes is None else routes[start : end - 1],
                sampling=replace(self.sampling or Sampling(), temperature=temperature),
                logprob_kind=self.logprob_kind or "processed",
                engine="vllm",
                info={
                    "env_name": batch["env_names"][start],
                    "advantages": own["advantages"][sampled[start:end].argmax() :],
                },
            )
            return [experience]

        # The padding counts as part of the last sequence, but its positions start again. A batch that evens out the
        # ranks is a copy with nothing sampled.
        for start, end in pairwise(bounds):
            if sampled[start:end].any():
                restarts = np.flatnonzero(arrays["position_ids"][start + 1 : end] == 0)
                yield partial(read, start, start + 1 + restarts[0] if len(restarts) else end)

    def _plain_tensors(self, stored: dict[str, Any]) -> list[Experience]:
        names = inspect.signature(from_tensors).parameters
        if others := [name for name in stored if name not in names]:
            warn_once(
                f"A file of tensors holds {brief(others)}, which are not read: from_tensors has no such argument."
            )
        arguments = {name: value for name, value in stored.items() if name in names}
        sampling, kind = (_text(stored.get(name)) for name in ("sampling", "logprob_kind"))
        sampling = json.loads(sampling) if isinstance(sampling, str) else sampling
        arguments["sampling"] = self.sampling if sampling is None else Sampling(**as_mapping(sampling, "sampling"))
        arguments["logprob_kind"] = kind or self.logprob_kind
        experiences = from_tensors(**arguments)
        for routes in (each.routed_experts for each in experiences if each.routed_experts is not None):
            self.model.check(routes.numpy(), lowest=NOT_RECORDED)
        return experiences


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except ReplayError:
        raise
    except Exception as error:  # The libraries share no error type.
        raise ReplayError(
            f"The file cannot be read as data ({type(error).__name__}: {str(error)[-200:]}). It is damaged, or needs "
            "pickled code, which is never run here."
        ) from None


def _text(value: Any) -> Any:
    """npz holds a string as an array."""
    return value.item() if isinstance(value, np.ndarray) else value


def _scalars(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if isinstance(value, str | int | float)}
