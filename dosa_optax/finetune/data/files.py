"""Finds the data that an option names, and reads it one record at a time."""

import csv
import gzip
import io
import json
import re
import types
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson
import pyarrow.parquet

from dosa_optax.finetune.errors import InputError

Json = dict[str, Any]
_JSON, _TABLES, _PLAIN = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt", ".md", ".raw")
_KINDS = (*_JSON, *_TABLES, ".parquet")
_HELDOUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/([\w.-]+))?(?::(\w+))?")


class Record(NamedTuple):
    origin: str
    """The option, the number and the file, for errors."""
    value: object
    """What the row holds, or the `InputError` that says why it cannot be read."""


def read(names: Iterable[str], option: str) -> Iterator[Record]:
    for name in names:
        is_empty = True
        for record in _source(name, option):
            is_empty = False
            yield record
        if is_empty:
            raise InputError(f"{option}: {name} is empty. Pass a file that holds data.")


def read_text(path: Path, option: str) -> str:
    return "".join(_lines(path, option))


def _source(name: str, option: str) -> Iterator[Record]:
    path = Path(name).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        yield from _dataset(str(path), option, None)
    elif path.is_dir():
        for shard in _shards(path, option):
            yield from _file(shard, option)
    elif (hub := _HUB_NAME.fullmatch(name)) and not (
        Path(path.parts[0]).exists() or _kind(path) in (*_KINDS, *_PLAIN)
    ):
        yield from _dataset(name, option, hub)
    else:
        yield from _file(path, option)


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _shards(folder: Path, option: str) -> list[Path]:
    """A folder that holds several splits gives only the one that `option` is for."""
    kinds = (*_KINDS, *_PLAIN) if option.endswith("text") else _KINDS
    splits: dict[str, list[Path]] = {"train": [], "test": [], "": []}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix().lower()
        is_aside = re.search(r"(^|/)(\.|readme\.|dataset_infos?\.json)", name)
        if _kind(path) in kinds and path.is_file() and not is_aside:
            words = set(re.findall("[a-z]+", name))
            split = "train" if "train" in words else "test" if words & {*_HELDOUT_SPLITS} else ""
            splits[split].append(path)
    if splits["train"] and splits["test"]:
        is_heldout = "heldout" in option
        shards = splits["test"] if is_heldout else sorted(splits["train"] + splits[""])
        print(f"{option}: {folder} has several splits, so {len(shards)} of its files are read.")
        return shards
    if shards := sorted(path for paths in splits.values() for path in paths):
        return shards
    raise InputError(f"{option}: {folder} has no file that ends in {', '.join(kinds)}.")


def _dataset(name: str, option: str, hub: re.Match[str] | None) -> Iterator[Record]:
    import datasets  # It takes seconds to import, and files do not need it.

    try:
        data = datasets.load_dataset(hub[1], hub[2], split=hub[3]) if hub else None
        data = datasets.load_from_disk(name) if data is None else data
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise InputError(
            f"{option}: {name} is no file, and could not be opened as a data set. Pass a file, a "
            f"folder or OWNER/NAME[/SUBSET][:SPLIT] on the Hugging Face Hub.\n{error}"
        ) from None
    if isinstance(data, dict):
        wanted = _HELDOUT_SPLITS if "heldout" in option else ("train",)
        found = [each for each in wanted if each in data] or ([*data] if len(data) == 1 else [])
        if not found:
            raise InputError(
                f"{option}: {name} has the splits {', '.join(data)}. Name one, as in "
                f"{name}{':' if hub else '/'}{next(iter(data))}."
            )
        data = data[found[0]]
    yield from _arrow_rows(data.with_format("arrow").iter(256), f"{name}", option)


def _file(path: Path, option: str) -> Iterator[Record]:
    kind = _kind(path)
    try:
        if kind == ".parquet":
            with _open(path) as file:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
                yield from _arrow_rows(batches, str(path), option)
        elif kind in _TABLES:
            yield from _table(path, option)
        elif kind not in _JSON and option.endswith("text"):
            if (text := read_text(path, option)).strip():
                yield Record(f"{option}: {path}", {"text": text})
        elif _is_array(path):
            yield from _json_array(path, option)
        else:
            yield from _json_lines(path, option)
    except (OSError, pyarrow.ArrowException, csv.Error, EOFError, zlib.error) as error:
        raise _unreadable(path, option, error) from None


def _unreadable(path: Path, option: str, error: Exception) -> InputError:
    return InputError(f"{option}: cannot read {path}: {getattr(error, 'strerror', None) or error}.")


def _open(path: Path) -> io.BufferedReader | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _decoded(path: Path) -> IO[str]:
    file = _open(path)
    # The standard library's reader of Unicode's signatures. Legacy code pages have none.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")


def _lines(path: Path, option: str) -> Iterator[str]:
    number = 0
    try:
        with _decoded(path) as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                if re.search("[\0\udc80-\udcff]", line):
                    break
                yield line.removeprefix("\ufeff")
            else:
                return
    except UnicodeError:
        number += 1
    except OSError as error:
        raise _unreadable(path, option, error) from None
    raise InputError(
        f"{option}: line {number} of {path} is not valid UTF-8 text. Save it as UTF-8, or unpack "
        "or export it if it is not plain text."
    )


def _is_array(path: Path) -> bool:
    with _decoded(path) as file:
        try:
            return file.read(1024).lstrip().startswith("[")
        except UnicodeError:
            return False


def _json_lines(path: Path, option: str) -> Iterator[Record]:
    for number, line in enumerate(_lines(path, option), 1):
        if line.strip():
            origin = f"{option}: line {number} of {path}"
            try:
                value = json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                value = InputError(
                    f"{origin} is not valid JSON at column {error.colno} ({error.msg}). Write one "
                    "object on each line, or one array of objects."
                )
            yield Record(origin, value)


def _json_array(path: Path, option: str) -> Iterator[Record]:
    number = 0
    with _decoded(path) as file:
        recoded = types.SimpleNamespace(read=lambda size: file.read(size).encode())
        try:
            for number, item in enumerate(ijson.items(recoded, "item", use_float=True), 1):
                yield Record(f"{option}: item {number} of {path}", item)
        except (ijson.JSONError, UnicodeError) as error:
            raise InputError(
                f"{option}: {path} is not valid JSON in UTF-8 after item {number}. Write one "
                f"array of objects, or one object on each line.\n{error}"
            ) from None


def _table(path: Path, option: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    header = next((line for line in _lines(path, option) if line.strip()), "")
    separator = max(",;\t|", key=header.count)
    is_spaced = f"{separator} " in header
    lines = _lines(path, option)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    names: list[str] = []
    try:
        for number, cells in enumerate(rows, 1):
            # Excel reads the separator from a first line such as "sep=;".
            if not "".join(cells).strip() or (number, cells[0]) == (1, "sep="):
                continue
            if not names:
                names = [cell.strip().lower() for cell in cells]
                continue
            origin = f"{option}: row {number} of {path}"
            filled = [(name, cell) for name, cell in zip(names, cells, strict=False) if cell]
            value: object = dict(filled)
            if any(cells[len(names) :]) or len(dict(filled)) < len(filled):
                value = InputError(
                    f"{origin} has more cells than the first row has different names ({names}). "
                    "Name each column there, and quote the cells that hold the separator."
                )
            yield Record(origin, value)
    except csv.Error as error:
        raise InputError(
            f"{option}: line {rows.line_num} of {path} is not valid CSV ({error}). Put a cell "
            "that holds quotes in quotes, and double those inside."
        ) from None


def _arrow_rows(
    batches: Iterable[pyarrow.RecordBatch | pyarrow.Table], name: str, option: str
) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield Record(f"{option}: row {number} of {name}", _without_nulls(row))


def _without_nulls(value: object) -> object:
    """Arrow gives every object the keys of all the others, at any depth."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
