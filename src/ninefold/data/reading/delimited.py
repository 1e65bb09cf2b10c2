"""Rows from CSV and TSV. Every cell stays text, so `007` is never a number."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from ninefold.data.reading.columns import ANSWER, EXACT_ANSWER, normal
from ninefold.data.reading.values import MAX_ROW_CHARACTERS, TOO_LONG, Row

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_EXCEL_TEXT = re.compile(r'="([^"]*)"|\'(0\d+)')
_AMOUNT = re.compile(r"([$€£\s]*)([-+]?\d(?:[\d.,\s]{0,40}\d)?)([^\d,]*)")
_POINTED = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?")
_COMMAED = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:[. \xa0\u202f]\d{3})+|\d+)(?:,\d+)?")


class DelimitedRows:
    """The rows of a file, with a ValueError in place of each one that cannot be read."""

    def __init__(
        self, file: TextIO, names: Collection[str], answers: Collection[str], decimal_mark: str | None
    ) -> None:
        """`names` tell the header from a title above it. `answers` are more columns that may hold numbers."""
        self._file = file
        self._names = names
        self._answers = {*ANSWER, *EXACT_ANSWER, *answers}
        self._mark = decimal_mark
        self.line = 1
        # The limit is the whole process's, and `_lines` keeps ours.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))

    def __iter__(self) -> Iterator[Row | ValueError]:
        self._delimiter, self._skipped = self._find_header()
        self._quoting: Any = csv.QUOTE_MINIMAL
        if self._delimiter == "\t" and not self._is_well_quoted():
            # Many programs write tabs with no quoting at all.
            self._quoting = csv.QUOTE_NONE
        mark = self._mark or self._evident_mark()
        for row in self._rows():
            yield row if mark == "point" or isinstance(row, ValueError) else self._with_points(row, mark)

    def _with_points(self, row: Row, mark: str | None) -> Row | ValueError:
        try:
            return row | {key: _pointed(row[key], mark) for key in row.keys() & self._answers}
        except ValueError as error:
            return error

    def _find_header(self) -> tuple[str, int]:
        """The first line with the most names of columns, or else the most cells. Also how many lines are above it."""
        lines = list(itertools.islice(((n, line) for n, line in self._lines() if line.strip()), _HEADER_WITHIN))
        ranks = {}
        for delimiter, (number, line) in itertools.product(_DELIMITERS, lines):
            cells = set(map(normal, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))) - {""}
            named = len(cells.intersection(self._names))
            ranks[delimiter, number - 1] = named, min(len(cells), 2), -number, len(cells)
        return max(ranks, key=ranks.__getitem__, default=(",", 0))

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._file.seek(0)
        for number, line in enumerate(iter(lambda: self._file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS or "\0" in line:
                self.line = number
                raise ValueError("holds a NUL, so it is not a text file" if "\0" in line else TOO_LONG)
            yield number, line

    def _records(self) -> Iterator[list[str]]:
        lines = (line for number, line in self._lines() if number > self._skipped)
        reader = csv.reader(lines, delimiter=self._delimiter, quoting=self._quoting, skipinitialspace=True, strict=True)
        self.line = self._skipped + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield cells
                self.line = self._skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f'a quote must close at the end of its cell ({error}); write one inside as ""') from None

    def _rows(self) -> Iterator[Row | ValueError]:
        records = self._records()
        header = list(map(normal, written := next(records, [])))
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise ValueError(f"two columns are named `{twice[0][:40]}`")
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        for cells in records:
            if any(map(str.strip, cells[width:])):
                yield ValueError(
                    f"has more cells than the header's {width}; put quotes around one that holds {self._delimiter!r}"
                )
                continue
            # Files that were joined repeat their header.
            if [cells[0].lstrip("\ufeff"), *cells[1:]] != written:
                yield {name: _cell(cell) for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}

    def _is_well_quoted(self) -> bool:
        try:
            return all(self._records())
        except UnicodeError:
            raise
        except ValueError:
            return False

    def _evident_mark(self) -> str | None:
        """The one that some answer can only be read by. None leaves it open."""
        marks = set()
        cells = (row[key] for row in self._rows() if isinstance(row, dict) for key in row.keys() & self._answers)
        # The pass that counts rows will report a fault.
        with contextlib.suppress(ValueError):
            for amount in filter(None, map(_AMOUNT.fullmatch, cells)):
                if bool(_POINTED.fullmatch(amount[2])) != (commaed := bool(_COMMAED.fullmatch(amount[2]))):
                    marks.add("comma" if commaed else "point")
        # Spreadsheets write semicolons where the mark is a comma. Elsewhere, 1,2 may as well be a list.
        if self._delimiter == ";":
            return marks.pop() if len(marks) == 1 else None
        return None if marks == {"comma"} else "point"


def _cell(text: str) -> str:
    forced = text[:1] in "='" and _EXCEL_TEXT.fullmatch(text)
    return forced[forced.lastindex or 0] if forced else text


def _pointed(cell: str, mark: str | None) -> str:
    if not (amount := _AMOUNT.fullmatch(cell)) or amount[2].lstrip("+-").isdigit() or not _COMMAED.fullmatch(amount[2]):
        return cell
    if mark is None:
        raise ValueError(f"{amount[2]} could be read in two ways; set data.decimal_mark to point or comma")
    return amount[1] + re.sub(r"[.\s]", "", amount[2]).replace(",", ".") + amount[3]
