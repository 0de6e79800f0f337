"""Reads a data set's rows. A text file's values stay as they were typed, where Arrow or pandas would retype them."""

import csv
import json
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from replay.errors import ReplayError
from replay.values import located

Row = dict[str, Any]

_JSON, _CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".txt")
_SUFFIXES = (*_JSON, *_CSV, ".parquet")
_SEPARATORS = ",;\t|"
_JSON_SPACE = re.compile(r"[\s\ufeff]*")


class PromptTable(NamedTuple):
    """A data set's rows. With `is_arrow` they are a `datasets.Dataset`, which fills missing nested keys with nulls."""

    columns: list[str]
    rows: Sequence[Row]
    is_arrow: bool


def check_prompt_file(name: str) -> None:
    """Refuse a missing, empty or unknown file. Whatever may be a folder or a hub name passes."""
    path = Path(name)
    if (_suffix(path) or path.is_absolute()) and not path.exists():
        raise ReplayError(f"There is no file {name}. Check data.prompts and evaluation.prompts.")
    if path.is_file() and not _suffix(path):
        raise ReplayError(f"Cannot tell the format of {name}. A file of prompts ends in one of {', '.join(_SUFFIXES)}.")
    if path.is_file() and not path.stat().st_size:
        raise ReplayError(f"{name} has no rows.")


def read_table(name: str, subset: str | None, split: str, prompt_column: str, limit: int) -> PromptTable:
    """Open a data set. A text file with a line of more than `limit` characters is refused."""
    check_prompt_file(name)
    with located(f"Cannot open the prompts {name}"):
        try:
            source = _open(name, subset, split)
            if not isinstance(source, list):
                return PromptTable(source.column_names, source, is_arrow=True)
            rows = [row for file in source for row in _read(file, prompt_column, limit)]
        except ReplayError:
            raise
        except UnicodeError:
            raise ReplayError('it is not UTF-8 text. Save it as UTF-8, which spreadsheets call "CSV UTF-8".') from None
        except Exception as error:  # datasets raises many types for a bad name or file, and wraps the telling one.
            raise ReplayError(f"{error.__cause__ or error!r} (split {split})") from None
    return PromptTable(list(dict.fromkeys(key for row in rows for key in row)), rows, is_arrow=False)


def _suffix(path: Path) -> str | None:
    """The suffix that tells the format, which a compression's may follow."""
    return next((suffix for suffix in map(str.lower, path.suffixes[-2:]) if suffix in _SUFFIXES), None)


def _open(name: str, subset: str | None, split: str) -> Any:
    """The list of this split's CSV or JSON files, or else a `datasets.Dataset`."""
    path = Path(name)
    if path.is_file() and _suffix(path) != ".parquet":
        return [path]
    import datasets

    if path.is_file():
        return datasets.Dataset.from_parquet(name)
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        saved = datasets.load_from_disk(name)
        return saved[split] if isinstance(saved, datasets.DatasetDict) else saved
    if path.is_dir() and (builder := datasets.load_dataset_builder(name, subset)).name in ("csv", "json"):
        return list(map(Path, builder.config.data_files[split]))
    return datasets.load_dataset(name, subset, split=split)


def _read(path: Path, prompt_column: str, limit: int) -> Iterator[Row]:
    import fsspec

    compression = fsspec.utils.infer_compression(path.name.lower())
    opened, lines = partial(fsspec.filesystem("file").open, str(path), compression=compression), list[str]()
    with opened("rb") as start, opened("r", encoding=json.detect_encoding(start.read(4))) as text:
        while line := text.readline(limit + 1):
            lines.append(line)
            if len(line) > limit:
                raise ReplayError(f"line {len(lines)} takes more than {limit:,} bytes. Raise data.max_record_bytes.")
    return _csv_rows(lines, prompt_column) if _suffix(path) in _CSV else _json_rows("".join(lines), prompt_column)


def _csv_rows(lines: list[str], prompt_column: str) -> Iterator[Row]:
    """The header is the first line that names the prompt column. It alone decides the separator."""
    names_it = re.compile(rf'(^|[{_SEPARATORS}]) *"? *{re.escape(prompt_column)} *"? *($|[{_SEPARATORS}])', re.I)
    start = next((number for number, line in enumerate(lines) if names_it.search(line)), 0)
    if any(line.startswith("```") for line in lines[:start]):  # a block copied from Markdown, whose end is no row
        lines = lines[: max((n for n, line in enumerate(lines) if n > start and line.strip() == "```"), default=None)]
    header = lines[start].replace('"', "") if lines else ""
    beside = "".join(found.groups()) if (found := names_it.search(header)) else ""
    separator = beside[0] if beside else max(_SEPARATORS, key=header.count)
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
    try:
        names = [name.strip() for name in next(reader, [])]
        if repeated := sorted({name for name in names if name and names.count(name) > 1}):
            raise ReplayError(f"its header names {repeated[0]!r} twice. Rename one.")
        width = max((number for number, name in enumerate(names, 1) if name), default=0)
        above = list(csv.reader(lines[:start], delimiter=separator))
        if len(above) > 1 < width and all(sum(map(bool, cells)) == width for cells in above):
            raise ReplayError(
                f"{prompt_column!r} first appears on line {start + 1}, inside a table. Delete the lines above it, or "
                f"set data.prompt_column to one of: {', '.join(above[0]):.500}."
            )
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise csv.Error(f"it has more values than the header's {width}")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != names:
                yield {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise ReplayError(
            f"line {start + reader.line_num}: {error}. The header separates its columns with {separator!r}. Put a "
            "value that holds this, or a quote, in double quotes, and double the quotes inside it."
        ) from None


def _json_rows(text: str, prompt_column: str) -> Iterator[Row]:
    """From JSON lines, an array of rows, or one object of columns."""
    values, decoder, position = [], json.JSONDecoder(), 0
    while (position := _JSON_SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ReplayError(f"line {error.lineno} is not JSON ({error.msg}). Repair or delete it.") from None
        values += value if isinstance(value, list) else [value]
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            raise ReplayError(f'row {number} is {value!r:.80}. A row is an object, as in {{"{prompt_column}": "..."}}.')
    if len(values) == 1 and _holds_columns(values[0], prompt_column):
        values = [dict(zip(values[0], row, strict=True)) for row in zip(*values[0].values(), strict=True)]
    yield from filter(None, values)


def _holds_columns(value: Row, prompt_column: str) -> bool:
    prompts = value.get(prompt_column)
    return all(isinstance(each, list) for each in value.values()) and bool(prompts) and not isinstance(prompts[0], dict)  # type: ignore[index]
