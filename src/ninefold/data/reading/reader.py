"""The entry point for reading rows: it picks a parser, normalises and maps the columns, and reports bad rows."""

import contextlib
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO, TypeVar

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.data.pictures.rows import check_shown, with_pictures
from ninefold.data.reading import arrow
from ninefold.data.reading.bad_rows import BadRow, FileError, describe_bad_rows, row_location
from ninefold.data.reading.cells import MAX_ROW_CHARACTERS, TOO_LONG, Row, check_json, parse_nested
from ninefold.data.reading.columns import ANSWER, KNOWN, MAPPABLE, QUESTION, READ_BY_NAME, normalize_name
from ninefold.data.reading.csv_rows import CsvRows
from ninefold.data.reading.json_rows import JsonRows
from ninefold.data.reading.text import open_text

T = TypeVar("T")
_HUB_SOURCE = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w. -]+))?:([\w.+%:\[\]-]+)")
_HUB_HINT = "and a hub dataset is written OWNER/NAME:SPLIT"
_CSV_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_SUFFIXES = (".json", *_JSON_LINES_SUFFIXES)
_TEXT_SUFFIXES = (*_CSV_SUFFIXES, *_JSON_SUFFIXES, ".txt")
_MAX_COLUMNS_LISTED = 50
_log = logging.getLogger(__name__)


@dataclass
class ReadConfig:
    """How data files are read."""

    columns: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(MAPPABLE))
    """For a column name that Ninefold knows, the column to use as it, in each file that has that column. A dot leads
    into a nested column (`extra_info.answer`), and `+` lists several (`context+hint`). Null uses the usual names."""
    encoding: str | None = None
    """The encoding of files that are not Unicode, such as `cp1252`. Null refuses such files."""
    decimal_mark: str | None = setting(None, choices=("point", "comma"))
    """The decimal mark of the answers in a CSV file. Null works it out from the file, and refuses a number that
    could be read in two ways."""
    skip_bad_rows: bool = False
    """Whether to leave out the rows that cannot be used, with a warning. Otherwise the file is refused."""
    ignore_columns: list[str] = field(default_factory=list)
    """Columns to read as if they were not there. A user's environment or reward function still gets them."""
    first_choice: str | None = setting(None, choices=("0", "1", "A", "text"))
    """How a multiple-choice answer names the first choice: as `0`, as `1`, as `A`, or by its `text`. Null works it
    out from the file, and refuses a row where the file does not show it."""
    answer_lists: str | None = setting(None, choices=("any", "all", "list"))
    """What an answer that is a list asks for: `any` one of its items, `all` of them, or the `list` as it is written.
    Null refuses such a row, unless its column's name or layout tells."""


class RowReader:
    """Reads rows from sources, under one config. A source is a path, `PATH:SPLIT` or `OWNER/NAME:SPLIT`."""

    def __init__(self, config: ReadConfig | None = None) -> None:
        config = config or ReadConfig()
        self.config = config
        self.left_out: dict[str, dict[int, str]] = {}
        """For each source, the cause of each row that `data.skip_bad_rows` left out."""
        self._column_map = {name: column for name, column in config.columns.items() if column is not None}
        self._column_names = KNOWN | set(map(normalize_name, self._column_map.values()))
        self._ignored = set(map(normalize_name, config.ignore_columns))
        self._unmatched_mappings = dict(self._column_map)
        try:
            io.TextIOWrapper(io.BytesIO(), config.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(f"data.encoding: there is no text encoding named {config.encoding!r}") from None

    def read(self, source: str | Path, convert: Callable[[Row], T], *, quiet: bool = True) -> Iterator[T]:
        """Yield each usable row, converted. It is `numbered`, without the numbers."""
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
        """Yield each usable row's number in the file, and the row converted. Blank rows have no number.

        `convert` raises ValueError for a row that it cannot use, and all such rows are reported after the last row.
        With `every_column`, it gets the ignored columns too. Unless `quiet`, the columns that are not used are logged:
        those that `convert` adds to `unused`, or without that set, those whose names Ninefold does not know.
        """
        bad_rows: list[BadRow] = []
        columns: set[str] = set()
        count = 0
        folder = _folder_of(source)
        for number, place, row in self._rows(source):
            count += 1
            if isinstance(row, ValueError):
                bad_rows.append(BadRow(number, place, str(row)))
                continue
            try:
                row, pictures = with_pictures(row, folder, self._ignored)
                columns.update(row)
                if every_column and pictures:
                    row["images"] = list(map(repr, pictures))
                item = convert(row if every_column else self._without_ignored(row))
                check_shown(item, pictures)
            except FileError as error:
                raise InputError(f"{row_location(source, number, place)}: {error}") from error
            except ValueError as error:
                bad_rows.append(BadRow(number, place, str(error)))
                continue
            yield number, item
        if not count:
            raise InputError(f"{source}: has no rows; a CSV file needs a header, and rows below it")
        if bad_rows:
            first = bad_rows[0]
            self.report(source, bad_rows, count, row_location(source, first.row, first.place))
        if not quiet:
            unused = columns - READ_BY_NAME if unused is None else unused
            _log_unused(source, unused | (columns & self._ignored))

    def scan(self, source: str | Path) -> Iterator[Row]:
        """Yield the readable rows, for what only a whole file can show. Errors are left for `numbered` to report."""
        folder = _folder_of(source)
        with contextlib.suppress(InputError):
            for _, _, row in self._rows(source):
                if isinstance(row, dict):
                    with contextlib.suppress(ValueError):
                        row, _pictures = with_pictures(row, folder, self._ignored)
                    yield self._without_ignored(row)

    def report(self, source: str | Path, bad_rows: list[BadRow], count: int, first_place: str) -> None:
        """Refuse a source of `count` rows for its bad ones, or warn that they are left out."""
        summary = f"{len(bad_rows)} of {count} rows cannot be used"
        has_good_rows = len(bad_rows) < count
        if self.config.skip_bad_rows and has_good_rows:
            self.left_out[str(source)] = {bad_row.row: bad_row.cause for bad_row in bad_rows}
            _log.warning("%s: %s, and are left out: %s", source, summary, _one_line(describe_bad_rows(bad_rows)))
            return
        causes = describe_bad_rows(bad_rows, first_cause="that cause")
        remedy = "data.skip_bad_rows=true leaves them out" if has_good_rows else "No row is left"
        raise InputError(_one_line(f"{first_place}: {bad_rows[0].cause}. {summary}: {causes}. {remedy}"))

    def check_columns(self) -> None:
        """Refuse a `data.columns` mapping that matched no file. Call it after the last file.

        With a misspelt mapping, another column would otherwise be used in silence.
        """
        for name, column in self._unmatched_mappings.items():
            raise InputError(f"data.columns.{name}: no file has a column named {column!r}")

    def _rows(self, source: str | Path) -> Iterator[tuple[int, str, Row | ValueError]]:
        """Yield each row's number and line, and the row or its error. An error that hides the later rows is raised."""
        number = 0
        with self._open(str(source)) as rows:
            try:
                for raw in rows:
                    row: Row | ValueError | None
                    try:
                        row = raw if isinstance(raw, ValueError) else self._normalized(raw)
                    except ValueError as error:
                        row = error
                    if row is not None:
                        yield number, _current_line(rows), row
                        number += 1
            except UnicodeDecodeError:
                # `open_text` reports this one.
                raise
            except ValueError as error:
                raise InputError(f"{row_location(source, number, _current_line(rows))}: {error}") from error

    def _without_ignored(self, row: Row) -> Row:
        return {name: value for name, value in row.items() if name not in self._ignored} if self._ignored else row

    @contextlib.contextmanager
    def _open(self, source: str) -> Iterator[Iterable[Any]]:
        path, split = locate_source(source)
        if path is None:
            hub_source = _parse_hub_source(source)
            if not hub_source:
                raise InputError(f"{source}: there is no such file, {_HUB_HINT}")
            name, subset, hub_split = hub_source.groups()
            yield arrow.hub_rows(name, subset, hub_split)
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
                yield self._text_rows(file, path.suffix.lower(), split)

    def _text_rows(self, file: TextIO, suffix: str, split: str | None) -> JsonRows | CsvRows:
        """Pick a text file's parser by its suffix, or else by its first character."""
        first_character = file.read(1000).lstrip()[:1]
        file.seek(0)
        if suffix in _JSON_SUFFIXES or split or (suffix not in _CSV_SUFFIXES and first_character in "[{"):
            return JsonRows(file, self._column_names, split, named_as_lines=suffix in _JSON_LINES_SUFFIXES)
        answer_column = normalize_name(self._column_map.get("answer", "answer"))
        return CsvRows(file, self._column_names, [answer_column], self.config.decimal_mark)

    def _normalized(self, raw: Any) -> Row | None:
        """Return a parsed row with normalised and mapped column names, or None if it is blank."""
        if not isinstance(raw, dict):
            raise ValueError("each row must be one JSON object")
        if check_json(raw) > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LONG)
        if all(value is None or value == "" for value in raw.values()):
            return None
        row = {normalize_name(key): value for key, value in raw.items()}
        if len(row) < len(raw):
            raise ValueError("two of its keys differ only in case or spacing")
        return self._with_mapped_columns(row) if self._column_map else row

    def _with_mapped_columns(self, row: Row) -> Row:
        """Apply `data.columns` to a row."""
        mapped = {name: value for name, column in self._column_map.items() for value in _column_values(row, column)}
        for name in mapped:
            self._unmatched_mappings.pop(name, None)
            source_column = self._column_map[name]
            for column in (source_column, *source_column.split("+")):
                row.pop(normalize_name(column), None)
        for group in (QUESTION, ANSWER):
            # A mapped column wins over those that would be tried before it. A solution goes beside the answer.
            for name in (mapped.keys() & group) - {"solution"}:
                tried_first = group[: group.index(name)]
                row = {key: value for key, value in row.items() if key not in tried_first}
        return row | mapped


def _folder_of(source: str | Path) -> Path | None:
    """Return where the paths in a source's rows start from, or None if it is not on disk."""
    path, _ = locate_source(str(source))
    return path if path is None or path.is_dir() else path.parent


def _current_line(rows: Iterable[Any]) -> str:
    """Return the line that a parser has reached, as "line N", or "" if its source has no lines."""
    line = getattr(rows, "line", 0)
    return f"line {line}" if line else ""


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _log_unused(source: str | Path, columns: set[str]) -> None:
    if columns:
        listed = ", ".join(ascii(name[:40]) for name in sorted(columns)[:_MAX_COLUMNS_LISTED])
        more = f" and {len(columns) - _MAX_COLUMNS_LISTED} more" if len(columns) > _MAX_COLUMNS_LISTED else ""
        _log.info("%s: no use is made of %s%s", source, listed, more)


def read_rows(source: str | Path, convert: Callable[[Row], T]) -> list[T]:
    """Return every row of a source, converted, with the default settings."""
    return list(RowReader().read(source, convert))


def locate_source(source: str) -> tuple[Path | None, str | None]:
    """Split a source into its path and its split, if it has one. The path is None if the source is not on disk."""
    name, _, suffix = source.rpartition(":")
    for written, split in ((source, None), (name, suffix)):
        path = os.path.expanduser(written)
        if os.path.exists(path):
            return Path(path), split
    return None, None


def check_source(key: str, source: str) -> None:
    """Refuse a source that is neither on disk nor written as a hub dataset. `key` is the setting that names it."""
    if locate_source(source)[0] is None and not _parse_hub_source(source):
        raise InputError(f"{key}: there is no file {source!r}, {_HUB_HINT}")


def _parse_hub_source(source: str) -> re.Match[str] | None:
    """Match `OWNER/NAME[:SUBSET]:SPLIT`. What ends like a data file is a mistyped path, and never goes to the hub."""
    match = _HUB_SOURCE.fullmatch(source)
    return match if match and Path(match[1]).suffix.lower() not in (*_TEXT_SUFFIXES, ".parquet") else None


def _column_values(row: Row, column: str) -> list[Any]:
    """Return the column's value in a list, which is empty if the row lacks it. The value of `a+b` lists both."""
    if normalize_name(column) in row:
        return [row[normalize_name(column)]]
    if "+" in column:
        parts = [_column_values(row, part) for part in column.split("+")]
        return [[value for part in parts for value in part]] if any(parts) else []
    first, *keys = column.split(".")
    values = [row[normalize_name(first)]] if keys and normalize_name(first) in row else []
    for key in keys:
        values = [value[key] for value in map(parse_nested, values) if isinstance(value, dict) and key in value]
    return values
