"""Checking duplicate questions: if two have different answers, no unused column may be all that tells them apart."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property

from ninefold.data.keys import text_key
from ninefold.data.questions.prompts import prompt_of, with_plain_columns
from ninefold.data.questions.unused_columns import may_determine_answer, unused_columns_message
from ninefold.data.reading.bad_rows import FileError
from ninefold.data.reading.cells import Row, is_blank
from ninefold.envs.general.grading.grader import grade


class DuplicateCheck:
    """Compares each row of one file with the first that has its prompt."""

    def __init__(self, read_all_rows: Callable[[], Iterable[Row]]) -> None:
        """`read_all_rows` is slow, so it is called only once two rows conflict."""
        self._read_all_rows = read_all_rows
        self._first_by_prompt: dict[int, tuple[list[str], Row]] = {}

    def check(self, row: Row, unused: list[str], prompt: str, answers: list[str]) -> None:
        """Refuse the file if the row has another answer than an earlier one, and another value in `unused`."""
        cells = {column: row[column] for column in unused if may_determine_answer(column) and not is_blank(row[column])}
        if not cells:
            return
        first_answers, first_cells = self._first_by_prompt.setdefault(hash(text_key(prompt)), (answers, cells))
        differing = [column for column, cell in cells.items() if first_cells.get(column, cell) != cell]
        if not differing or _agree(answers, first_answers):
            return
        columns = [column for column in differing if column not in self._id_columns]
        if columns:
            advice = unused_columns_message(columns, row)
            raise FileError(f"an earlier row has this question with another answer, so {advice}")

    @cached_property
    def _id_columns(self) -> set[str]:
        """The columns that number the rows, whatever their names. Only a file with few repeats can show them."""
        prompt_counts: Counter[int] = Counter()
        values_by_column: dict[str, set[int]] = {}
        for row in self._read_all_rows():
            with contextlib.suppress(ValueError):
                prompt = prompt_of(with_plain_columns(row)).text()
                prompt_counts[hash(text_key(prompt))] += 1
                for column, cell in row.items():
                    if any(map(str.isdecimal, str(cell))):
                        values_by_column.setdefault(column, set()).add(hash(str(cell)))
        row_count = prompt_counts.total()
        unique_count = sum(count == 1 for count in prompt_counts.values())
        if 2 * unique_count < row_count:
            return set()
        return {column for column, seen in values_by_column.items() if len(seen) == row_count}


def _agree(answers: list[str], others: list[str]) -> bool:
    return not set(answers).isdisjoint(others) or grade(f"Answer: {answers[0]}", others[0]).passed
