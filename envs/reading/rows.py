"""The one way in for rows: it chooses the reader, names the columns, and says where a fault is."""

import contextlib
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ninefold.envs.reading import arrow
from ninefold.envs.reading.columns import ANSWER, KNOWN, MAPPABLE, QUESTION, normal
from ninefold.envs.reading.delimited import DelimitedRows
from ninefold.envs.reading.json_rows import JsonRows
from ninefold.envs.reading.text import open_text
from ninefold.envs.reading.values import MAX_ROW_CHARACTERS, TOO_LONG, Row, check_json, nested
from ninefold.errors import InputError
from ninefold.settings import setting

T = TypeVar("T")
_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w. -]+))?:([\w.+%:\[\]-]+)")
_HUB_HINT = "and a hub dataset is written OWNER/NAME:SPLIT"
_TABLES = (".csv", ".tsv", ".tab")
_TEXTS = (*_TABLES, ".json", ".jsonl", ".ndjson", ".txt")
_log = logging.getLogger(__name__)


@dataclass
class ReadConfig:
    columns: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(MAPPABLE))
    """For a name that Ninefold knows, the column that holds it. A dot leads into a nested one."""
    encoding: str | None = None
    """Of files that are not Unicode, such as `cp1252`."""
    decimal_mark: str | None = setting(None, among=("point", "comma"))


class Reader:
    def __init__(self, config: ReadConfig | None = None) -> None:
        self._config = config = config or ReadConfig()
        self._columns = {name: column for name, column in config.columns.items() if column is not None}
        self._names = KNOWN | set(map(normal, self._columns.values()))
        self._unused = dict(self._columns)
        try:
            io.TextIOWrapper(io.BytesIO(), config.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(f"data.encoding: there is no text encoding named {config.encoding!r}") from None

    def read(self, source: str | Path, convert: Callable[[Row], T], *, quiet: bool = True) -> Iterator[T]:
        """`convert` raises ValueError for a row that it cannot use. Blank rows are skipped."""
        count, others = 0, dict[str, None]()
        with self._open(str(source)) as rows:
            try:
                for raw in rows:
                    if row := self._named(raw):
                        others |= dict.fromkeys(name for name in row if name not in self._names and len(others) < 20)
                        yield convert(row)
                        count += 1
            except UnicodeDecodeError:
                raise
            except ValueError as error:
                line = getattr(rows, "line", 0)
                where = f", line {line} (row {count})" if line else f", row {count}"
                raise InputError(f"{source}{where}: {error}") from error
        if not count:
            raise InputError(f"{source}: has no rows; a CSV file needs a header, and rows below it")
        if others and not quiet:
            _log.info("%s: no use is made of %s", source, ", ".join(ascii(name[:40]) for name in others))

    def numbered(
        self, source: str | Path, convert: Callable[[Row], T], *, quiet: bool = True
    ) -> Iterator[tuple[int, T]]:
        """What `read` yields, each with its row number."""
        return enumerate(self.read(source, convert, quiet=quiet))

    def check_columns(self) -> None:
        """After the last file. A slip in a mapping would otherwise let another column stand in for it."""
        for name, column in self._unused.items():
            raise InputError(f"data.columns.{name}: no file has a column named {column!r}")

    @contextlib.contextmanager
    def _open(self, source: str) -> Iterator[Iterable[Any]]:
        path, split = locate(source)
        if path is None:
            if not (hub := _on_the_hub(source)):
                raise InputError(f"{source}: there is no such file, {_HUB_HINT}")
            yield arrow.hub_rows(hub[1], hub[2], hub[3])
        elif path.is_dir() and arrow.is_saved_dataset(path):
            yield arrow.saved_rows(path, split)
        elif not path.is_file():
            raise InputError(f"{source}: is neither a plain file nor a saved dataset")
        elif path.suffix.lower() == ".parquet" and not split:
            yield arrow.parquet_rows(path)
        elif path.suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip", ".zst", ".parquet"):
            raise InputError(f"{source}: a table must be CSV, TSV, JSON or Parquet, unpacked, and only JSON has splits")
        else:
            remedy = ", or name its encoding, as in data.encoding=cp1252"
            with open_text(path, self._config.encoding, remedy) as file:
                suffix, start = path.suffix.lower(), file.read(1000).lstrip()[:1]
                file.seek(0)
                if suffix in (".json", ".jsonl", ".ndjson") or split or (suffix not in _TABLES and start in "[{"):
                    yield JsonRows(file, self._names, split, whole=suffix not in (".jsonl", ".ndjson"))
                else:
                    answers = [normal(self._columns.get("answer", "answer"))]
                    yield DelimitedRows(file, self._names, answers, self._config.decimal_mark)

    def _named(self, raw: Any) -> Row | None:
        if not isinstance(raw, dict):
            raise ValueError("each row must be one JSON object")
        if check_json(raw) > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LONG)
        if all(value is None or value == "" for value in raw.values()):
            return None
        if len(row := {normal(key): value for key, value in raw.items()}) < len(raw):
            raise ValueError("two of its keys differ only in case or spacing")
        found = {name: value for name, column in self._columns.items() for value in _at(row, column)}
        for name in found:
            self._unused.pop(name, None)
            row.pop(normal(self._columns[name]), None)
        for group in (QUESTION, ANSWER):
            # A mapped column wins over those that would be tried before it.
            for name in found.keys() & group:
                row = {key: value for key, value in row.items() if key not in group[: group.index(name)]}
        return row | found


def read_rows(source: str | Path, convert: Callable[[Row], T]) -> list[T]:
    return list(Reader().read(source, convert))


def locate(source: str) -> tuple[Path | None, str | None]:
    """The path, if the source is on disk, and the split after it."""
    name, _, split = source.rpartition(":")
    for path, part in ((source, None), (name, split)):
        if os.path.exists(path := os.path.expanduser(path)):
            return Path(path), part
    return None, None


def check_source(key: str, source: str) -> None:
    if locate(source)[0] is None and not _on_the_hub(source):
        raise InputError(f"{key}: there is no file {source!r}, {_HUB_HINT}")


def _on_the_hub(source: str) -> re.Match[str] | None:
    """A mistyped path must not be sent there."""
    hub = _HUB.fullmatch(source)
    return hub if hub and Path(hub[1]).suffix.lower() not in (*_TEXTS, ".parquet") else None


def _at(row: Row, column: str) -> list[Any]:
    """The column's value, if the row has it."""
    if normal(column) in row:
        return [row[normal(column)]]
    first, *keys = column.split(".")
    values = [row[normal(first)]] if keys and normal(first) in row else []
    for key in keys:
        values = [value[key] for value in map(nested, values) if isinstance(value, dict) and key in value]
    return values
