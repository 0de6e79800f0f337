"""Write and read the saved form: an Arrow or Parquet file with one row per experience. See docs/storage.md."""

import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache, partial
from itertools import accumulate
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import torch

from replay.errors import ReplayError
from replay.io import atomic_file
from replay.rollouts.episodes import Episode, flattened
from replay.rollouts.experience import Experience, with_labels
from replay.rollouts.files.records import check_size
from replay.rollouts.formats.arrays import from_bytes
from replay.rollouts.routes import NOT_RECORDED, check_route_shape
from replay.rollouts.support import Support
from replay.sampling import Sampling
from replay.values import brief, located, untrusted

PathLike = str | os.PathLike[str]

FILE_IN_FOLDER = "rollouts.arrow"
MAGICS = _PARQUET_MAGIC, _ARROW_MAGIC = b"PAR1", b"\xff\xff\xff\xff"
_ARROW_END = _ARROW_MAGIC + bytes(4)
_FRAME_MAGICS = 0xFD2FB528, 0x184D2204  # zstd and LZ4
_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".sse", ".gz", ".xz", ".bz2", ".zst", ".csv", ".txt")
_BYTES_PER_BATCH = 2**21

# Version 2 added `episode`. A row without one is still written as version 1, which earlier releases read.
FORMAT_VERSION = 2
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
    "episode": "string",
    "stop_reason": "string",
    "weight_versions": "string",
    "placeholders": "string",
    "info": "large_string",
    "tensors": "large_binary",
}
_LISTS = {name: kind[0] for name, kind in COLUMNS.items() if isinstance(kind, list)}
_PLAIN = ("tokens", "logprobs", "action_mask", "prompt_length", "reward", "logprob_kind", "finish_reason", "engine")
_SUPPORT = ("ids", "counts", "logprobs", "replayed")
_JSON = ("group", "episode", "stop_reason", "weight_versions", "placeholders", "info")
_TENSORS = ("prompt_embeds", "is_token_ids", "assistant_tokens_mask")
_MEDIA_PREFIX = "multi_modal_inputs."
_ROUTE_DTYPES = {"uint8": "u1", "int16": "<i2"}


def save(experiences: Iterable[Experience | Episode], path: PathLike) -> None:
    """Write `experiences` to a .arrow file, a .parquet file or, for any other name, a folder with one .arrow file.

    The file appears whole or not at all, and replaces one that was saved there before. Experiences are written as
    they arrive, so a generator of any length needs little memory. To add to a collection, save another file into
    its folder: `load` reads them all.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    target = saved_file(path)
    schema = pa.schema(COLUMNS | {name: pa.list_(pa.type_for_alias(kind)) for name, kind in _LISTS.items()})
    is_parquet = target.suffix.lower() == ".parquet"
    open_writer = partial(pq.ParquetWriter, compression="zstd") if is_parquet else pa.ipc.new_stream
    pool = pa.system_memory_pool()  # Arrow's own keeps growing for dozens of batches
    with atomic_file(target) as file, open_writer(file, schema) as writer:
        for rows in _batches(flattened(experiences)):
            with untrusted("An experience"):
                columns = [
                    pa.array([row.get(each.name) for row in rows], each.type, memory_pool=pool) for each in schema
                ]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def saved_file(path: PathLike) -> Path:
    """The file that `save` writes for `path`."""
    path = Path(path).expanduser()
    if path.suffix.lower() in _TEXT_SUFFIXES and not path.is_dir():
        raise ReplayError(
            f"Cannot save to {path}: the saved form is not text. Name a .arrow or .parquet file, or a folder."
        )
    return path if path.suffix.lower() in (".arrow", ".parquet") and not path.is_dir() else path / FILE_IN_FOLDER


class SavedFile(Sequence[Experience]):
    """The `rows` of a memory-mapped file. Each is read, validated and passed through `finish` when it is asked for."""

    def __init__(self, path: Path, limit: int, finish: Callable[[Experience], Experience]) -> None:
        import pyarrow as pa

        self._path, self._limit, self._finish = path, limit, finish
        with _reading(str(path)), pa.memory_map(str(path)) as mapped:
            data = mapped.read_buffer()
            is_parquet = data[:4].to_pybytes() == _PARQUET_MAGIC
            columns, sizes, self._read = (_open_parquet if is_parquet else _open_arrow)(data, limit)
            self._starts = list(accumulate(sizes, initial=0))
            self.rows: Sequence[int] = range(self._starts[-1])
            if VERSION_COLUMN not in columns:
                raise ReplayError(f"This dataset was not written by replay.save: its columns are {brief(columns)}.")
            if self.rows:
                _check_version(self._row(0)[VERSION_COLUMN])
            if missing := [name for name in COLUMNS if name not in (*columns, "episode")]:
                raise ReplayError(f"The dataset has lost the columns {', '.join(missing)}.")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        where = f"{self._path} row {self.rows[index]}"
        with _reading(where):
            row = self._row(self.rows[index])
            check_size(_row_bytes(row), self._limit, "The row")
            experience = with_labels(from_row(row), origin=row["origin"] or where)
        return self._finish(experience)

    def _row(self, number: int) -> dict[str, Any]:
        block = bisect_right(self._starts, number) - 1
        row = self._read(block, number - self._starts[block])
        cells = {name: row[name][0] for name in row.column_names if name in COLUMNS}
        return {
            name: cell.values.to_numpy(zero_copy_only=False) if name in _LISTS and cell.is_valid else cell.as_py()
            for name, cell in cells.items()
        }


@contextmanager
def _reading(where: str) -> Iterator[None]:
    from pyarrow import ArrowException
    from safetensors import SafetensorError

    with located(where), untrusted("The file"):
        try:
            yield
        except (ArrowException, SafetensorError, OSError, EOFError, UnicodeError) as error:
            raise ReplayError(f"The file is damaged ({str(error)[:200]}). Was it copied whole?") from None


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


def _batches(experiences: Iterable[Experience]) -> Iterator[list[dict[str, Any]]]:
    batch, size = [], 0
    for index, experience in enumerate(experiences):
        if not isinstance(experience, Experience):
            raise ReplayError(f"save takes experiences, but item {index} is {brief(experience)}.")
        with located(experience.origin or f"Experience {index}"):
            row = to_row(experience)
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
    row |= {name: _to_json(getattr(experience, name), name) for name in _JSON}
    row["sampling"] = _to_json(experience.sampling and asdict(experience.sampling), "sampling")
    row["tensors"] = _pack_tensors(experience)
    if experience.support is not None:
        row |= {f"support_{name}": getattr(experience.support, name) for name in _SUPPORT}
    if experience.routed_experts is not None:
        row |= _pack_routes(experience.routed_experts.numpy())
    row |= {name: np.asarray(row[name].numpy(), kind) for name, kind in _LISTS.items() if row.get(name) is not None}
    version = 1 if experience.episode is None else FORMAT_VERSION
    return {VERSION_COLUMN: version, "origin": experience.origin, **row}


def from_row(row: dict[str, Any]) -> Experience:
    """The experience in `row`, validated like any other, because the file may have been edited."""
    _check_version(row[VERSION_COLUMN])
    fields = {name: row[name] for name in _PLAIN}
    fields |= {name: json.loads(row[name]) for name in _JSON if row.get(name) is not None}
    if row[VERSION_COLUMN] > 1 and "episode" not in row:
        raise ReplayError("The dataset has lost the column episode.")
    if row["sampling"] is not None:
        fields["sampling"] = Sampling(**json.loads(row["sampling"]))
    if row["support_counts"] is not None:
        fields["support"] = Support(**{name: row[f"support_{name}"] for name in _SUPPORT})
    if row["routed_experts"] is not None:
        fields["routed_experts"] = _unpack_routes(row)
    return Experience(**fields, **_unpack_tensors(row["tensors"]))


def _check_version(version: Any) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ReplayError(
            f"The file has format version {brief(version)}, and this release reads up to version {FORMAT_VERSION}. "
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


def _unpack_tensors(data: bytes | None) -> dict[str, Any]:
    from safetensors.torch import load

    tensors = {} if data is None else load(data)
    media = {name.removeprefix(_MEDIA_PREFIX): tensors[name] for name in tensors if name.startswith(_MEDIA_PREFIX)}
    return {"multi_modal_inputs": media, **{name: tensors.get(name) for name in _TENSORS}}


def _to_json(value: Any, name: str) -> str | None:
    try:
        return None if value is None else json.dumps(value, default=methodcaller("tolist"))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise ReplayError(f"{name} cannot be saved, because it is neither JSON data nor an array ({error}).") from None
