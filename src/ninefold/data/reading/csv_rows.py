"""Rows from CSV and TSV. Every cell stays text, so `007` is never a number."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from ninefold.data.reading.cells import MAX_ROW_CHARACTERS, TOO_LONG, Row
from ninefold.data.reading.columns import ANSWER, EXACT_ANSWER, normalize_name

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30
_EXCEL_TEXT = re.compile(r'="([^"]*)"|\'(0\d+)')
"""How Excel keeps a number as text: `="007"` or `'007`."""
_AMOUNT = re.compile(r"([$€£\s]*)([-+]?\d(?:[\d.,\s]{0,40}\d)?)([^\d,]*)")
"""A currency sign, a number and a unit, of which only the number is needed."""
_DECIMAL_POINT_NUMBER = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?")
_DECIMAL_COMMA_NUMBER = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:[. \xa0\u202f]\d{3})+|\d+)(?:,\d+)?")


class CsvRows:
    """Iterates over the rows of a CSV or TSV file, with a ValueError in place of each one that cannot be read.

    `line` is the line on which the latest row starts.
    """

    def __init__(
        self, file: TextIO, column_names: Collection[str], answer_columns: Collection[str], decimal_mark: str | None
    ) -> None:
        """`column_names` tell the header from a title above it. `answer_columns` are more that may hold numbers."""
        self._file = file
        self._column_names = column_names
        self._answer_columns = {*ANSWER, *EXACT_ANSWER, *answer_columns}
        self._decimal_mark = decimal_mark
        self.line = 1
        # This limit is global, so it is only ever raised. `_lines` enforces the limit on a row.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))

    def __iter__(self) -> Iterator[Row | ValueError]:
        self._delimiter, self._lines_above_header = self._find_header()
        self._quoting: Any = csv.QUOTE_MINIMAL
        if self._delimiter == "\t" and not self._is_well_quoted():
            # Many programs write tabs with no quoting at all.
            self._quoting = csv.QUOTE_NONE
        mark = self._decimal_mark or self._detect_decimal_mark()
        for row in self._rows():
            yield row if mark == "point" or isinstance(row, ValueError) else self._with_decimal_points(row, mark)

    def _with_decimal_points(self, row: Row, mark: str | None) -> Row | ValueError:
        try:
            return row | {key: _to_decimal_point(row[key], mark) for key in row.keys() & self._answer_columns}
        except ValueError as error:
            return error

    def _find_header(self) -> tuple[str, int]:
        """Return the delimiter, and how many lines are above the header.

        The header is the first line with the most known column names, or else the first with several cells.
        """
        filled_lines = ((number, line) for number, line in self._lines() if line.strip())
        candidates = list(itertools.islice(filled_lines, _HEADER_SEARCH_LINES))
        scores = {}
        for delimiter, (number, line) in itertools.product(_DELIMITERS, candidates):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = set(map(normalize_name, cells)) - {""}
            known_count = len(names.intersection(self._column_names))
            scores[delimiter, number - 1] = (known_count, min(len(names), 2), -number, len(names))
        return max(scores, key=scores.__getitem__, default=(",", 0))

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._file.seek(0)
        bounded_lines = iter(lambda: self._file.readline(MAX_ROW_CHARACTERS + 1), "")
        for number, line in enumerate(bounded_lines, 1):
            if len(line) > MAX_ROW_CHARACTERS or "\0" in line:
                self.line = number
                raise ValueError("holds a NUL, so it is not a text file" if "\0" in line else TOO_LONG)
            yield number, line

    def _records(self) -> Iterator[list[str]]:
        """Yield the cells of the header and of each row that is not blank."""
        lines = (line for number, line in self._lines() if number > self._lines_above_header)
        reader = csv.reader(lines, delimiter=self._delimiter, quoting=self._quoting, skipinitialspace=True, strict=True)
        self.line = self._lines_above_header + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield cells
                self.line = self._lines_above_header + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f'a quote must close at the end of its cell ({error}); write one inside as ""') from None

    def _rows(self) -> Iterator[Row | ValueError]:
        records = self._records()
        raw_header = next(records, [])
        header = list(map(normalize_name, raw_header))
        repeated = [name for name, count in Counter(header).items() if name and count > 1]
        if repeated:
            raise ValueError(f"two columns are named `{repeated[0][:40]}`")
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        for cells in records:
            if any(map(str.strip, cells[width:])):
                yield ValueError(
                    f"has more cells than the header's {width}; put quotes around one that holds {self._delimiter!r}"
                )
                continue
            # Files that were joined repeat their header.
            if [cells[0].lstrip("\ufeff"), *cells[1:]] == raw_header:
                continue
            named_cells = itertools.zip_longest(header, cells, fillvalue="")
            yield {name: _without_excel_quoting(cell) for name, cell in named_cells if name}

    def _is_well_quoted(self) -> bool:
        try:
            return all(self._records())
        except UnicodeError:
            raise
        except ValueError:
            return False

    def _detect_decimal_mark(self) -> str | None:
        """Return "point" or "comma", by the answers that can be read in only one way. None if they leave it open."""
        marks = set()
        # The pass that counts rows will report a fault.
        with contextlib.suppress(ValueError):
            for amount in filter(None, map(_AMOUNT.fullmatch, self._answer_cells())):
                fits_point = bool(_DECIMAL_POINT_NUMBER.fullmatch(amount[2]))
                fits_comma = bool(_DECIMAL_COMMA_NUMBER.fullmatch(amount[2]))
                if fits_point != fits_comma:
                    marks.add("comma" if fits_comma else "point")
        # Spreadsheets write semicolons where the mark is a comma. Elsewhere, 1,2 may as well be a list.
        if self._delimiter == ";":
            return marks.pop() if len(marks) == 1 else None
        return None if marks == {"comma"} else "point"

    def _answer_cells(self) -> Iterator[str]:
        for row in self._rows():
            if isinstance(row, dict):
                yield from (row[key] for key in row.keys() & self._answer_columns)


def _without_excel_quoting(text: str) -> str:
    quoted = text[:1] in "='" and _EXCEL_TEXT.fullmatch(text)
    return quoted[quoted.lastindex or 0] if quoted else text


def _to_decimal_point(cell: str, mark: str | None) -> str:
    """Rewrite `1.234,5 kg` as `1234.5 kg`. `mark` is "comma", or None where the file leaves it open."""
    amount = _AMOUNT.fullmatch(cell)
    if not amount:
        return cell
    currency, number, unit = amount.groups()
    if number.lstrip("+-").isdigit() or not _DECIMAL_COMMA_NUMBER.fullmatch(number):
        return cell
    if mark is None:
        raise ValueError(f"{number} could be read in two ways; set data.decimal_mark to point or comma")
    return currency + re.sub(r"[.\s]", "", number).replace(",", ".") + unit
