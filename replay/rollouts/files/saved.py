"""The saved form: a Hugging Face dataset with one row per experience, in an Arrow or a Parquet file."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from replay.errors import ReplayError
from replay.io import atomic_file
from replay.rollouts.experience import Experience, relabel
from replay.rollouts.files import rows
from replay.rollouts.files.paths import PathLike
from replay.values import brief, located, untrusted

FILE_IN_FOLDER = "rollouts.arrow"
_PARQUET_MAGIC, _ARROW_MAGIC = b"PAR1", b"\xff\xff\xff\xff"
_ARROW_END = _ARROW_MAGIC + bytes(4)
_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".sse", ".gz", ".xz", ".bz2", ".csv", ".txt")
_BYTES_PER_BATCH = 2**21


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
    """Memory-mapped. A row is read and validated when it is asked for."""

    def __init__(self, path: Path, start: bytes) -> None:
        self._path = path
        try:
            self._table: Any = _ParquetTable(path) if start[:4] == _PARQUET_MAGIC else _arrow_table(path)
        except Exception as error:  # Damaged metadata raises errors of any type inside `datasets`.
            raise ReplayError(f"{path} cannot be read ({str(error)[:200]}). Was it copied whole?") from None
        columns = self._table.column_names
        with located(str(path)):
            if rows.VERSION_COLUMN not in columns:
                raise ReplayError(f"This dataset was not written by replay.save: its columns are {brief(columns)}.")
            if len(self):
                rows.check_version(self._row(0)[rows.VERSION_COLUMN])
            if missing := [name for name in rows.COLUMNS if name not in columns]:
                raise ReplayError(f"The dataset has lost the columns {', '.join(missing)}.")

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        where = f"{self._path} row {index}"
        with located(where), untrusted("The row"):
            row = self._row(index)
            experience = rows.from_row(row)
        relabel(experience, origin=row["origin"] or where)
        return experience

    def _row(self, index: int) -> dict[str, Any]:
        import pyarrow as pa

        try:
            row = self._table.fast_slice(index, 1)
            # A damaged offset would otherwise be followed out of the mapped file.
            row.validate(full=True)
            return {name: _from_scalar(row[name][0]) for name in row.column_names if name in rows.COLUMNS}
        except (pa.ArrowException, OSError) as error:
            raise ReplayError(f"The file is damaged ({str(error)[:200]}).") from None


def _arrow_table(path: Path) -> Any:
    from datasets import Dataset

    with path.open("rb") as file:
        file.seek(-len(_ARROW_END), os.SEEK_END)
        # Without this, a file cut between two batches would read as a shorter one.
        if file.read() != _ARROW_END:
            raise EOFError("its end marker is missing")
    return Dataset.from_file(str(path)).data


class _ParquetTable:
    """Decompresses one row group at a time. `datasets` would first copy the whole file into its cache."""

    def __init__(self, path: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pa.memory_map(str(path)) as mapped:
            self._file = pq.ParquetFile(pa.BufferReader(mapped.read_buffer()))
        sizes = [self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups)]
        self._starts = list(accumulate(sizes, initial=0))
        self._cached: tuple[int, Any] = (-1, None)
        self.num_rows, self.column_names = self._starts[-1], self._file.schema_arrow.names

    def fast_slice(self, offset: int, length: int) -> Any:
        group = bisect_right(self._starts, offset) - 1
        cached = self._cached
        if cached[0] != group:
            cached = self._cached = group, self._file.read_row_group(group, use_threads=False)
        return cached[1].slice(offset - self._starts[group], length)


def _from_scalar(scalar: Any) -> Any:
    import pyarrow as pa

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ListScalar):
        return scalar.values.to_numpy(zero_copy_only=False)
    if isinstance(scalar, pa.BinaryScalar) and not isinstance(scalar, pa.StringScalar):
        return memoryview(scalar.as_buffer())
    return scalar.as_py()


def _write(experiences: Iterable[Experience], file: Any, parquet: bool) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from datasets import Features, List, Value

    types = {
        name: List(Value(kind[0])) if isinstance(kind, list) else Value(kind) for name, kind in rows.COLUMNS.items()
    }
    schema = Features(types).arrow_schema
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
            row = rows.to_row(experience)
        for name, kind in rows.COLUMNS.items():
            if isinstance(kind, list) and row.get(name) is not None:
                row[name] = row[name].astype(kind[0], copy=False)
        batch.append(row)
        size += sum(value.nbytes if isinstance(value, np.ndarray) else _length(value) for value in row.values())
        if size >= _BYTES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes) else 8
