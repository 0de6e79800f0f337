"""Reads a data set's rows. A text file's values stay as they were typed, where Arrow or pandas would retype them."""

import csv
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from replay.errors import ReplayError
from replay.values import located

Row = dict[str, Any]

_KINDS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_SEPARATORS = ",;\t|"
_JSON_SPACE = re.compile(r"\s*")


class Table(NamedTuple):
    """If `is_arrow`, the rows are a `datasets.Dataset`, which gives a nested key of any row to all, as a null."""

    columns: list[str]
    rows: Sequence[Row]
    is_arrow: bool


def check_prompt_file(name: str) -> None:
    """Refuse a missing, empty or unknown file. Whatever may be a folder or a hub name passes."""
    path = Path(name)
    if (_kind(path) or path.is_absolute()) and not path.exists():
        raise ReplayError(f"There is no file {name}. Check data.prompts and evaluation.prompts.")
    if path.is_file() and not _kind(path):
        raise ReplayError(f"Cannot tell the format of {name}. A file of prompts ends in one of {', '.join(_KINDS)}.")
    if path.is_file() and not path.stat().st_size:
        raise ReplayError(f"{name} has no rows.")


def read_table(name: str, subset: str | None, split: str, prompt_column: str) -> Table:
    check_prompt_file(name)
    with located(f"Cannot open the prompts {name}"):
        try:
            files = _text_files(Path(name), subset, split)
            if not files:
                dataset = _open_dataset(name, subset, split)
                return Table(dataset.column_names, dataset, is_arrow=True)
            rows = [row for file in files for row in _read(file, prompt_column)]
        except ReplayError:
            raise
        except UnicodeError:
            raise ReplayError('it is not UTF-8 text. Save it as UTF-8, which spreadsheets call "CSV UTF-8".') from None
        except Exception as error:  # datasets raises many types for a bad name or file, and wraps the telling one.
            raise ReplayError(f"{error.__cause__ or error!r} (split {split})") from None
    return Table(list(dict.fromkeys(key for row in rows for key in row)), rows, is_arrow=False)


def _kind(path: Path) -> str | None:
    return next((_KINDS[suffix] for suffix in map(str.lower, path.suffixes[-2:]) if suffix in _KINDS), None)


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or (path / "state.json").exists()


def _text_files(path: Path, subset: str | None, split: str) -> list[Path]:
    """The file itself, or a folder's files for this split. Empty for whatever `datasets` has to read."""
    files = [path] if path.is_file() else []
    if path.is_dir() and not _is_saved_dataset(path):
        import datasets

        files = list(map(Path, datasets.load_dataset_builder(str(path), subset).config.data_files.get(split, ())))
    return files if all(_kind(file) in ("csv", "json") for file in files) else []


def _open_dataset(name: str, subset: str | None, split: str) -> Any:
    import datasets

    if Path(name).is_file():
        return datasets.Dataset.from_parquet(name)
    if _is_saved_dataset(Path(name)):
        saved = datasets.load_from_disk(name)
        return saved[split] if isinstance(saved, datasets.DatasetDict) else saved
    return datasets.load_dataset(name, subset, split=split)


def _read(path: Path, prompt_column: str) -> Iterator[Row]:
    import fsspec

    compression = fsspec.utils.infer_compression(path.name.lower())
    with fsspec.filesystem("file").open(str(path), "rt", compression=compression, encoding="utf-8-sig") as file:
        if _kind(path) == "csv":
            yield from _csv_rows(list(file), prompt_column)
        else:
            yield from _json_rows(file.read(), prompt_column)


def _csv_rows(lines: list[str], prompt_column: str) -> Iterator[Row]:
    """The header is the first line that names the prompt column. It alone decides the separator."""
    names_it = re.compile(rf'(^|[{_SEPARATORS}]) *"? *{re.escape(prompt_column)} *"? *($|[{_SEPARATORS}])', re.I)
    start = next((number for number, line in enumerate(lines) if names_it.search(line)), 0)
    header = lines[start].replace('"', "") if lines else ""
    separator = max(_SEPARATORS, key=header.count)
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
    try:
        names = [name.strip() for name in next(reader, [])]
        if repeated := sorted({name for name in names if name and names.count(name) > 1}):
            raise ReplayError(f"its header names {repeated[0]!r} twice. Rename one.")
        width = max((number for number, name in enumerate(names, 1) if name), default=0)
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
