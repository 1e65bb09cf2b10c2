"""The check that no unused column is all that tells apart two rows with one question and different answers."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property

from ninefold.data.keys import key_of
from ninefold.data.layouts.leftovers import complaint, may_set_answer
from ninefold.data.reading.faults import FileFault
from ninefold.data.reading.values import Row, is_blank
from ninefold.data.shapes import prompt_of, unpacked
from ninefold.envs.general.answers import grade


class Repeats:
    """Compares each row of one file with the first that has its prompt."""

    def __init__(self, every_row: Callable[[], Iterable[Row]]) -> None:
        """`every_row` reads the whole file, so it is called only for a doubt."""
        self._every_row = every_row
        self._first: dict[int, tuple[list[str], Row]] = {}

    def check(self, row: Row, unused: list[str], prompt: str, answers: list[str]) -> None:
        """Refuse the file if the row has another answer than an earlier one, and another value in `unused`."""
        cells = {column: row[column] for column in unused if may_set_answer(column) and not is_blank(row[column])}
        if not cells:
            return
        first_answers, first_cells = self._first.setdefault(hash(key_of(prompt)), (answers, cells))
        differing = [column for column, cell in cells.items() if first_cells.get(column, cell) != cell]
        if not differing or _agree(answers, first_answers):
            return
        if columns := [column for column in differing if column not in self._ids]:
            raise FileFault(f"an earlier row has this question with another answer, so {complaint(columns, row)}")

    @cached_property
    def _ids(self) -> set[str]:
        """The columns that number the rows, whatever their names. Only a file with few repeats can show them."""
        prompts: Counter[int] = Counter()
        values: dict[str, set[int]] = {}
        for row in self._every_row():
            with contextlib.suppress(ValueError):
                prompts[hash(key_of(prompt_of(unpacked(row)).text()))] += 1
                for column, cell in row.items():
                    if any(map(str.isdecimal, str(cell))):
                        values.setdefault(column, set()).add(hash(str(cell)))
        rows = prompts.total()
        has_few_repeats = 2 * sum(count == 1 for count in prompts.values()) >= rows
        return {column for column, seen in values.items() if has_few_repeats and len(seen) == rows}


def _agree(answers: list[str], others: list[str]) -> bool:
    return not set(answers).isdisjoint(others) or grade(f"Answer: {answers[0]}", others[0]).passed
