"""Write and read the saved form: an Arrow or Parquet file with one row per experience. See docs/storage.md."""

import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from replay.errors import ReplayError
from replay.io import atomic_file
from replay.rollouts.experience import Experience, with_labels
from replay.rollouts.files.records import check_size
from replay.rollouts.formats.arrays import from_bytes
from replay.rollouts.routes import NOT_RECORDED, check_route_shape
from replay.rollouts.support import Support
from replay.sampling import Sampling
from replay.values import brief, located, untrusted

PathLike = str | os.PathLike[str]

FILE_IN_FOLDER = "rollouts.arrow"
_PARQUET_MAGIC, _ARROW_MAGIC = b"PAR1", b"\xff\xff\xff\xff"
_ARROW_END = _ARROW_MAGIC + bytes(4)
_FRAME_MAGICS = 0xFD2FB528, 0x184D2204  # zstd and LZ4
_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".sse", ".gz", ".xz", ".bz2", ".zst", ".csv", ".txt")
_BYTES_PER_BATCH = 2**21

FORMAT_VERSION = 1
VERSION_COLUMN = "replay_format_version"

# A type in brackets is a list of it.
COLUMNS: dict[str, str | list[str]] = {
    VERSION_COLUMN: "int32",
    "tokens": ["int32"],
    "prompt_length": "int32",
    "logprobs": ["float32"],
    "action_mask": ["bool"],
    "routed_experts": "large_binary",
    "route_dtype": "string",
    "route_layers": "int32",
    "route_top_k": "int32",
    "route_recorded": "large_binary",
    "support_ids": ["int32"],
    "support_counts": ["int32"],
    "support_logprobs": ["float32"],
    "support_replayed": "bool",
    "reward": "float64",
    "logprob_kind": "string",
    "finish_reason": "string",
    "engine": "string",
    "origin": "string",
    "sampling": "string",
    "group": "string",
    "stop_reason": "string",
    "weight_versions": "string",
    "placeholders": "string",
    "info": "large_string",
    "tensors": "large_binary",
}
_PLAIN = ("prompt_length", "reward", "logprob_kind", "finish_reason", "engine", "origin")
_ARRAYS = ("tokens", "logprobs", "action_mask")
_JSON = ("group", "stop_reason", "weight_versions", "placeholders", "info")
_TENSORS = ("prompt_embeds", "is_token_ids", "assistant_tokens_mask")
_MEDIA_PREFIX = "multi_modal_inputs."
_ROUTE_DTYPES = {"uint8": "u1", "int16": "<i2"}


def save(experiences: Iterable[Experience], path: PathLike) -> None:
    """Write `experiences` to a .arrow file, a .parquet file or, for any other name, a folder with one .arrow file.

    The file appears whole or not at all, and replaces one that was saved there before. Experiences are written as
    they arrive, so a generator of any length needs little memory. To add to a collection, save another file into
    its folder: `load` reads them all.
    """
    target = saved_file(path)
    with atomic_file(target) as file:
        _write(experiences, file, parquet=target.suffix.lower() == ".parquet")


def saved_file(path: PathLike) -> Path:
    """The file that `save` writes for `path`."""
    path = Path(path).expanduser()
    if path.suffix.lower() in _TEXT_SUFFIXES and not path.is_dir():
        raise ReplayError(
            f"Cannot save to {path}: the saved form is not text. Name a .arrow or .parquet file, or a folder."
        )
    return path if path.suffix.lower() in (".arrow", ".parquet") and not path.is_dir() else path / FILE_IN_FOLDER


def is_saved(start: bytes) -> bool:
    return start[:4] in (_PARQUET_MAGIC, _ARROW_MAGIC)


class SavedFile(Sequence[Experience]):
    """A memory-mapped file. A row is read, validated and passed through `finish` when it is asked for."""

    def __init__(self, path: Path, limit: int, finish: Callable[[Experience], Experience]) -> None:
        import pyarrow as pa

        self._path, self._limit, self._finish = path, limit, finish
        with located(str(path)):
            try:
                with pa.memory_map(str(path)) as mapped:
                    data = mapped.read_buffer()
                is_parquet = data[:4].to_pybytes() == _PARQUET_MAGIC
                columns, sizes, self._read = (_open_parquet if is_parquet else _open_arrow)(data, limit)
            except (pa.ArrowException, OSError, EOFError, UnicodeError) as error:
                raise ReplayError(f"The file cannot be read ({str(error)[:200]}). Was it copied whole?") from None
            self._starts = list(accumulate(sizes, initial=0))
            self._rows: Sequence[int] = range(self._starts[-1])
            if VERSION_COLUMN not in columns:
                raise ReplayError(f"This dataset was not written by replay.save: its columns are {brief(columns)}.")
            if self._rows:
                with untrusted("The first row"):
                    _check_version(self._row(0)[VERSION_COLUMN])
            if missing := [name for name in COLUMNS if name not in columns]:
                raise ReplayError(f"The dataset has lost the columns {', '.join(missing)}.")
        self.bytes_per_row = len(data) // max(len(self), 1)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        number = self._rows[index]
        where = f"{self._path} row {number}"
        with located(where), untrusted("The row"):
            row = self._row(number)
            check_size(_row_bytes(row), self._limit, "The row")
            experience = with_labels(from_row(row), origin=row["origin"] or where)
        return self._finish(experience)

    def drop_bad_rows(self) -> list[str]:
        """Read every row once, leave out those that fail, and return their errors."""
        errors = {}
        for index in range(len(self)):
            try:
                self[index]
            except ReplayError as error:
                errors[index] = str(error)
        self._rows = [row for index, row in enumerate(self._rows) if index not in errors]
        return list(errors.values())

    def _row(self, number: int) -> dict[str, Any]:
        import pyarrow as pa

        block = bisect_right(self._starts, number) - 1
        try:
            row = self._read(block, number - self._starts[block])
            return {name: _from_scalar(row[name][0]) for name in row.column_names if name in COLUMNS}
        except (pa.ArrowException, OSError) as error:
            raise ReplayError(f"The file is damaged ({str(error)[:200]}).") from None


def _open_arrow(data: Any, limit: int) -> tuple[list[str], list[int], Callable[[int, int], Any]]:
    """The names of the columns, how many rows each batch holds, and a function that gives a row of a batch."""
    import pyarrow as pa

    # Without this, a file cut between two batches would read as a shorter one.
    if data[-len(_ARROW_END) :].to_pybytes() != _ARROW_END:
        raise EOFError("its end marker is missing")
    for message in pa.ipc.MessageReader.open_stream(data):
        # pyarrow does not tell what a compressed batch will take, but each buffer's frame follows its size in 8 bytes.
        words = np.frombuffer(message.body, "<i8", len(message.body) // 8) if message.body else np.zeros(0, int)
        if len(words) > 1 and words[1] & 0xFFFFFFFF in _FRAME_MAGICS:
            sizes = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _FRAME_MAGICS)].tolist()
            check_size(sum(size for size in sizes if 0 < size < 2**48), limit, "A compressed batch")
    stream = pa.ipc.open_stream(data)
    batches = list(stream)

    def read(batch: int, number: int) -> Any:
        row = batches[batch].slice(number, 1)
        # A damaged offset would otherwise be followed out of the mapped file.
        row.validate(full=True)
        return row

    return stream.schema.names, [len(batch) for batch in batches], read


def _open_parquet(data: Any, limit: int) -> tuple[list[str], list[int], Callable[[int, int], Any]]:
    """The same for row groups, decompressed one at a time. `datasets` would first copy the file into its cache."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    index = pq.ParquetFile(pa.BufferReader(data))
    groups = [index.metadata.row_group(number) for number in range(index.num_row_groups)]

    @lru_cache(1)
    def read(number: int) -> Any:
        # `column` aborts the process on damaged metadata. Reading no rows first makes that an error.
        next(index.reader.iter_batches(0, [number], use_threads=False), None)
        chunks = [groups[number].column(place) for place in range(groups[number].num_columns)]
        # A run of equal numbers takes next to nothing even before it is compressed.
        size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
        check_size(size, limit, f"Row group {number}, which is decompressed whole,")
        # Text that rows share is not copied out for each. pyarrow cannot do that for the delta encodings.
        shared = [place for place, chunk in enumerate(chunks) if "DELTA" not in str(chunk.encodings)]
        file = pq.ParquetFile(pa.BufferReader(data), metadata=index.metadata, read_dictionary=shared)
        return file.read_row_group(number, list(COLUMNS), use_threads=False)

    return index.schema_arrow.names, [group.num_rows for group in groups], lambda group, row: read(group).slice(row, 1)


def _from_scalar(scalar: Any) -> Any:
    import pyarrow as pa

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.DictionaryScalar):
        return _from_scalar(scalar.value)
    if isinstance(scalar, pa.ListScalar):
        return scalar.values.to_numpy(zero_copy_only=False)
    if isinstance(scalar, pa.BinaryScalar) and not isinstance(scalar, pa.StringScalar):
        return memoryview(scalar.as_buffer())
    return scalar.as_py()


def _write(experiences: Iterable[Experience], file: Any, parquet: bool) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {
        name: pa.list_(pa.type_for_alias(kind[0])) if isinstance(kind, list) else kind for name, kind in COLUMNS.items()
    }
    schema = pa.schema(types)
    pool = pa.system_memory_pool()  # Arrow's own keeps growing for dozens of batches
    with pq.ParquetWriter(file, schema, compression="zstd") if parquet else pa.ipc.new_stream(file, schema) as writer:
        for batch in _batches(experiences):
            with untrusted("An experience"):
                columns = [
                    pa.array([row.get(each.name) for row in batch], each.type, memory_pool=pool) for each in schema
                ]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _batches(experiences: Iterable[Experience]) -> Iterator[list[dict[str, Any]]]:
    batch, size = [], 0
    for index, experience in enumerate(experiences):
        if not isinstance(experience, Experience):
            raise ReplayError(f"save takes experiences, but item {index} is {brief(experience)}.")
        with located(experience.origin or f"Experience {index}"):
            row = to_row(experience)
        for name, kind in COLUMNS.items():
            if isinstance(kind, list) and row.get(name) is not None:
                row[name] = row[name].astype(kind[0], copy=False)
        batch.append(row)
        size += _row_bytes(row)
        if size >= _BYTES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _row_bytes(row: dict[str, Any]) -> int:
    return sum(len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8) for value in row.values())


def to_row(experience: Experience) -> dict[str, Any]:
    row = {name: getattr(experience, name) for name in _PLAIN}
    row |= {name: getattr(experience, name).numpy() for name in _ARRAYS}
    row |= {name: _to_json(getattr(experience, name), name) for name in _JSON}
    row["sampling"] = _to_json(experience.sampling and asdict(experience.sampling), "sampling")
    row["tensors"] = _pack_tensors(experience)
    if (support := experience.support) is not None:
        row |= {
            "support_ids": support.ids.numpy(),
            "support_counts": support.counts.numpy(),
            "support_logprobs": None if support.logprobs is None else support.logprobs.numpy(),
            "support_replayed": support.replayed,
        }
    if experience.routed_experts is not None:
        row |= _pack_routes(experience.routed_experts.numpy())
    return {VERSION_COLUMN: FORMAT_VERSION, **row}


def from_row(row: dict[str, Any]) -> Experience:
    """The experience in `row`, validated like any other, because the file may have been edited."""
    _check_version(row[VERSION_COLUMN])
    fields = {name: row[name] for name in (*_PLAIN, *_ARRAYS) if name != "origin"}
    fields |= {name: json.loads(row[name]) for name in _JSON if row[name] is not None}
    if row["sampling"] is not None:
        fields["sampling"] = Sampling(**json.loads(row["sampling"]))
    if row["support_counts"] is not None:
        parts = (row[f"support_{name}"] for name in ("ids", "counts", "logprobs", "replayed"))
        fields["support"] = Support(*parts)
    if row["routed_experts"] is not None:
        fields["routed_experts"] = _unpack_routes(row)
    return Experience(**fields, **_unpack_tensors(row["tensors"]))


def _check_version(version: Any) -> None:
    if version != FORMAT_VERSION:
        raise ReplayError(
            f"The file has format version {brief(version)}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade replay-rl."
        )


def _pack_routes(routes: np.ndarray) -> dict[str, Any]:
    """The route columns. A row that was not recorded takes one bit, so that a byte can name 256 experts."""
    recorded = routes[..., 0] != NOT_RECORDED
    complete = recorded.all()
    ids = routes if complete else routes[recorded]
    dtype = "uint8" if ids.max(initial=0) < 256 else "int16"
    return {
        "routed_experts": ids.astype(_ROUTE_DTYPES[dtype]).tobytes(),
        "route_dtype": dtype,
        "route_layers": routes.shape[1],
        "route_top_k": routes.shape[2],
        "route_recorded": None if complete else np.packbits(recorded).tobytes(),
    }


def _unpack_routes(row: dict[str, Any]) -> np.ndarray:
    rows, layers, top_k = len(row["tokens"]) - 1, row["route_layers"], row["route_top_k"]
    check_route_shape(rows, layers, top_k)
    dtype = _ROUTE_DTYPES[row["route_dtype"]]
    if row["route_recorded"] is None:
        return from_bytes(row["routed_experts"], dtype, "routed_experts", [rows, layers, top_k])
    bits = from_bytes(row["route_recorded"], "u1", "route_recorded", [(rows * layers + 7) // 8])
    recorded = np.unpackbits(bits, count=rows * layers).view(bool).reshape(rows, layers)
    ids = from_bytes(row["routed_experts"], dtype, "routed_experts", [np.count_nonzero(recorded), top_k])
    routes = np.full((rows, layers, top_k), NOT_RECORDED, np.int16)
    routes[recorded] = ids
    return routes


def _pack_tensors(experience: Experience) -> bytes | None:
    tensors = {name: value for name in _TENSORS if (value := getattr(experience, name)) is not None}
    tensors |= {_MEDIA_PREFIX + name: value for name, value in (experience.multi_modal_inputs or {}).items()}
    if not tensors:
        return None
    from safetensors.torch import save

    # safetensors refuses tensors that share memory.
    return save({name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()})


def _unpack_tensors(data: memoryview | None) -> dict[str, Any]:
    if data is None:
        return {}
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        tensors = load(bytes(data))
    except SafetensorError as error:
        raise ReplayError(f"The tensors column is corrupt ({error}).") from None
    media = {name.removeprefix(_MEDIA_PREFIX): tensors[name] for name in tensors if name.startswith(_MEDIA_PREFIX)}
    return {"multi_modal_inputs": media, **{name: tensors.get(name) for name in _TENSORS}}


def _to_json(value: Any, name: str) -> str | None:
    try:
        return None if value is None else json.dumps(value, default=_as_plain_data)
    except (TypeError, ValueError, RecursionError) as error:
        raise ReplayError(f"{name} cannot be saved, because it is not JSON data ({error}).") from None


def _as_plain_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
