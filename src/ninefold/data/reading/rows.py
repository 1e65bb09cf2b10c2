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

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.data.reading import arrow
from ninefold.data.reading.columns import ANSWER, KNOWN, MAPPABLE, QUESTION, READ_BY_NAME, normal
from ninefold.data.reading.delimited import DelimitedRows
from ninefold.data.reading.faults import BadRow, FileFault, describe, where
from ninefold.data.reading.json_rows import JsonRows
from ninefold.data.reading.text import open_text
from ninefold.data.reading.values import MAX_ROW_CHARACTERS, TOO_LONG, Row, check_json, nested

T = TypeVar("T")
_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w. -]+))?:([\w.+%:\[\]-]+)")
_HUB_HINT = "and a hub dataset is written OWNER/NAME:SPLIT"
_TABLES = (".csv", ".tsv", ".tab")
_TEXTS = (*_TABLES, ".json", ".jsonl", ".ndjson", ".txt")
_COLUMNS_NAMED = 50
_log = logging.getLogger(__name__)


@dataclass
class ReadConfig:
    columns: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(MAPPABLE))
    """For a name that Ninefold knows, the column that holds it. A dot leads into a nested one, and + lists several."""
    encoding: str | None = None
    """Of files that are not Unicode, such as `cp1252`."""
    decimal_mark: str | None = setting(None, among=("point", "comma"))
    skip_bad_rows: bool = False
    """Leave out the rows that cannot be used, with a warning."""
    ignore_columns: list[str] = field(default_factory=list)
    """Columns to read as if they were not there. A user's environment or reward function still gets them."""
    first_choice: str | None = setting(None, among=("0", "1", "A", "text"))
    """The answer that means the first choice, where a file does not show it. With `text`, its own text does."""
    answer_lists: str | None = setting(None, among=("any", "all", "list"))
    """What an answer that is a list asks for: any one of its items, all of them, or the list as it is written."""


class Reader:
    """Reads sources under one config."""

    def __init__(self, config: ReadConfig | None = None) -> None:
        self.config = config = config or ReadConfig()
        self.left_out: dict[str, dict[int, str]] = {}
        """For each source, the cause of each row that `data.skip_bad_rows` left out."""
        self._columns = {name: column for name, column in config.columns.items() if column is not None}
        self._names = KNOWN | set(map(normal, self._columns.values()))
        self._ignored = set(map(normal, config.ignore_columns))
        self._unmatched = dict(self._columns)
        try:
            io.TextIOWrapper(io.BytesIO(), config.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(f"data.encoding: there is no text encoding named {config.encoding!r}") from None

    def read(self, source: str | Path, convert: Callable[[Row], T], *, quiet: bool = True) -> Iterator[T]:
        """What `numbered` yields, without the numbers."""
        return (item for _, item in self.numbered(source, convert, quiet=quiet))

    def numbered(
        self,
        source: str | Path,
        convert: Callable[[Row], T],
        *,
        quiet: bool = True,
        every_column: bool = False,
        unused: set[str] | None = None,
    ) -> Iterator[tuple[int, T]]:
        """Each usable row, converted, with its number in the file. Blank rows have no number.

        `convert` raises ValueError for a row that it cannot use, and all such rows are reported after the last row.
        With `every_column`, it gets the ignored columns too. Unless `quiet`, the columns that are not used are logged:
        those that `convert` adds to `unused`, or without that set, those whose names Ninefold does not know.
        """
        bad_rows: list[BadRow] = []
        columns: set[str] = set()
        count = 0
        for number, place, row in self._rows(source):
            count += 1
            if isinstance(row, ValueError):
                bad_rows.append(BadRow(number, place, str(row)))
                continue
            columns.update(row)
            try:
                item = convert(row if every_column else self._without_ignored(row))
            except FileFault as error:
                raise InputError(f"{where(source, number, place)}: {error}") from error
            except ValueError as error:
                bad_rows.append(BadRow(number, place, str(error)))
                continue
            yield number, item
        if not count:
            raise InputError(f"{source}: has no rows; a CSV file needs a header, and rows below it")
        if bad_rows:
            self.report(source, bad_rows, count, where(source, bad_rows[0].row, bad_rows[0].place))
        if not quiet:
            unused = columns - READ_BY_NAME if unused is None else unused
            _log_unused(source, unused | (columns & self._ignored))

    def scan(self, source: str | Path) -> Iterator[Row]:
        """The readable rows, for what only a whole file can show. Faults are left for `numbered` to report."""
        with contextlib.suppress(InputError):
            yield from (self._without_ignored(row) for _, _, row in self._rows(source) if isinstance(row, dict))

    def report(self, source: str | Path, bad_rows: list[BadRow], count: int, first_place: str) -> None:
        """Refuse a source of `count` rows for its bad ones, or warn that they are left out."""
        summary = f"{len(bad_rows)} of {count} rows cannot be used"
        some_left = len(bad_rows) < count
        if self.config.skip_bad_rows and some_left:
            self.left_out[str(source)] = {bad.row: bad.cause for bad in bad_rows}
            _log.warning("%s: %s, and are left out: %s", source, summary, " ".join(describe(bad_rows).split()))
            return
        causes = describe(bad_rows, first_cause="that cause")
        remedy = "data.skip_bad_rows=true leaves them out" if some_left else "No row is left"
        raise InputError(" ".join(f"{first_place}: {bad_rows[0].cause}. {summary}: {causes}. {remedy}".split()))

    def check_columns(self) -> None:
        """After the last file. A slip in a mapping would otherwise let another column stand in for it."""
        for name, column in self._unmatched.items():
            raise InputError(f"data.columns.{name}: no file has a column named {column!r}")

    def _rows(self, source: str | Path) -> Iterator[tuple[int, str, Row | ValueError]]:
        """Each row's number and line, and the row or its fault. A fault that hides the rows after it is raised."""
        number = 0
        with self._open(str(source)) as rows:
            try:
                for raw in rows:
                    row: Row | ValueError | None
                    try:
                        row = raw if isinstance(raw, ValueError) else self._named(raw)
                    except ValueError as error:
                        row = error
                    if row is not None:
                        yield number, _line(rows), row
                        number += 1
            except UnicodeDecodeError:
                raise
            except ValueError as error:
                raise InputError(f"{where(source, number, _line(rows))}: {error}") from error

    def _without_ignored(self, row: Row) -> Row:
        return {name: value for name, value in row.items() if name not in self._ignored} if self._ignored else row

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
            with open_text(path, self.config.encoding, remedy) as file:
                suffix = path.suffix.lower()
                start = file.read(1000).lstrip()[:1]
                file.seek(0)
                if suffix in (".json", ".jsonl", ".ndjson") or split or (suffix not in _TABLES and start in "[{"):
                    yield JsonRows(file, self._names, split, named_as_lines=suffix in (".jsonl", ".ndjson"))
                else:
                    answers = [normal(self._columns.get("answer", "answer"))]
                    yield DelimitedRows(file, self._names, answers, self.config.decimal_mark)

    def _named(self, raw: Any) -> Row | None:
        if not isinstance(raw, dict):
            raise ValueError("each row must be one JSON object")
        if check_json(raw) > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LONG)
        if all(value is None or value == "" for value in raw.values()):
            return None
        if len(row := {normal(key): value for key, value in raw.items()}) < len(raw):
            raise ValueError("two of its keys differ only in case or spacing")
        return self._mapped(row) if self._columns else row

    def _mapped(self, row: Row) -> Row:
        found = {name: value for name, column in self._columns.items() for value in _at(row, column)}
        for name in found:
            self._unmatched.pop(name, None)
            for column in (self._columns[name], *self._columns[name].split("+")):
                row.pop(normal(column), None)
        for group in (QUESTION, ANSWER):
            # A mapped column wins over those that would be tried before it. A solution goes beside the answer.
            for name in (found.keys() & group) - {"solution"}:
                row = {key: value for key, value in row.items() if key not in group[: group.index(name)]}
        return row | found


def _line(rows: Iterable[Any]) -> str:
    """Where a reader has got to, if its source has lines."""
    line = getattr(rows, "line", 0)
    return f"line {line}" if line else ""


def _log_unused(source: str | Path, columns: set[str]) -> None:
    if columns:
        named = ", ".join(ascii(name[:40]) for name in sorted(columns)[:_COLUMNS_NAMED])
        more = f" and {len(columns) - _COLUMNS_NAMED} more" if len(columns) > _COLUMNS_NAMED else ""
        _log.info("%s: no use is made of %s%s", source, named, more)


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
    """The column's value, if the row has it. The value of `a+b` is a list of both."""
    if normal(column) in row:
        return [row[normal(column)]]
    if "+" in column:
        parts = [_at(row, part) for part in column.split("+")]
        return [[value for part in parts for value in part]] if any(parts) else []
    first, *keys = column.split(".")
    values = [row[normal(first)]] if keys and normal(first) in row else []
    for key in keys:
        values = [value[key] for value in map(nested, values) if isinstance(value, dict) and key in value]
    return values
