"""Question tasks from the rows of one file."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ninefold.data.keys import key_of
from ninefold.data.layouts.answer_lists import accepted_answers, other_spellings, refuse_other_graders
from ninefold.data.layouts.choices import Choices, choices_of
from ninefold.data.layouts.leftovers import check_leftovers
from ninefold.data.layouts.notation import Notation, Readings, readings_of
from ninefold.data.reading.columns import (
    ACCEPTED,
    CHOICE_ANSWER,
    CHOICE_LABEL,
    EXACT_ANSWER,
    REPLY,
    REWARD,
    SOLUTION,
    SYSTEM,
    THINKING,
    VERDICT,
)
from ninefold.data.reading.faults import FileFault
from ninefold.data.reading.rows import ReadConfig
from ninefold.data.reading.values import Row, filled_key, first_key, text_field
from ninefold.data.shapes import prompt_of, system_of, unpacked
from ninefold.data.training_flags import yes_or_no
from ninefold.envs.general.questions import Unmarked, answer_and_steps, answered_task, steps_towards
from ninefold.envs.general.repeats import Repeats
from ninefold.envs.types import Task

_OPEN_ANSWER = (*EXACT_ANSWER, *ACCEPTED, "answers_spans", "solution", *REPLY, "target", *CHOICE_LABEL, "gold", "label")
_CHOSEN_ANSWER = (*EXACT_ANSWER, *CHOICE_ANSWER, "target", *REPLY, "gold", "label", "solution", *ACCEPTED)
_WORKING = (*SOLUTION, *REPLY, *THINKING)
_READ_ELSEWHERE = ("corpus", "reward_model", "is_multiple_answer", *SYSTEM)
_YES_OR_NO = {"true": "yes", "false": "no"}
_LONGEST_BARE_REPLY = 20
"""In words."""


class _Answer(NamedTuple):
    accepted: list[str]
    steps: list[str]
    columns: list[str]
    """Where it comes from."""


class QuestionRows:
    """Makes the question tasks of one file."""

    def __init__(self, config: ReadConfig, every_row: Callable[[], Iterable[Row]]) -> None:
        """`every_row` reads the file again, for what one row cannot show."""
        self._config = config
        self._notation = Notation(config.first_choice, lambda: self._readings(every_row()))
        self._repeats = Repeats(every_row)
        self.unused: set[str] = set()
        """The columns that no use was made of, so far."""

    def task(self, row: Row) -> Task:
        """The row's task. Raises ValueError for a row that cannot be one."""
        refuse_other_graders(row)
        row = unpacked(row)
        prompt = prompt_of(row)
        answer = self._chosen(row, prompt.choices) if prompt.choices else self._open(row)
        answer = answer if answer.steps else _with_solution(row, answer)
        used = {*prompt.parts, *(prompt.choices.columns if prompt.choices else ()), *answer.columns, *_READ_ELSEWHERE}
        leftovers = [column for column in row if column not in used]
        check_leftovers(row, leftovers, prompt, answer.accepted)
        self._repeats.check(row, leftovers, prompt.text(), answer.accepted)
        self.unused.update(leftovers)
        # Neither a system message nor an instruction beside the question makes it another problem.
        framing = {"system", "instruction"} - {prompt.column}
        task = answered_task(key_of(prompt.text(*framing)), prompt.text("system"), answer.accepted, answer.steps)
        return task.with_system(system_of(row))

    def _open(self, row: Row) -> _Answer:
        """The answer of a row with no choices."""
        column = _answer_column(row, _OPEN_ANSWER)
        first, *others = accepted_answers(row, column, self._config.answer_lists)
        _refuse_stand_ins(row, column, first)
        columns = [column]
        steps: list[str] = []
        if not others:
            solution, columns = _with_thinking(row, column, first)
            answer, steps = answer_and_steps(solution)
            if answer == first and _is_sentence(column, first):
                raise Unmarked
            first = answer
        if "formula" in row and (counted := re.fullmatch(r"([\d.,/]+) \([^\d()]+\)", first)):
            # ASDiv notes what is counted, as in `9 (apples)`.
            others.append(first)
            first = counted[1]
        if first.lower() in _YES_OR_NO:
            others.append(_YES_OR_NO[first.lower()])
        for name, spellings in other_spellings(row, column, first).items():
            others += spellings
            columns.append(name)
        return _Answer(list(dict.fromkeys([first, *others])), steps, columns)

    def _chosen(self, row: Row, choices: Choices) -> _Answer:
        """The answer of a row with choices: the right one, as it is shown."""
        column, answer, steps = self._written_choice(row, choices)
        readings = readings_of(answer, choices)
        if column in CHOICE_LABEL and "A" in readings:
            index = readings["A"]
        else:
            index = self._notation.index(column, answer, choices, readings)
        _refuse_conflict(row, column, choices, index)
        return _Answer([choices.as_answer(index)], steps, [column])

    def _written_choice(self, row: Row, choices: Choices) -> tuple[str, str, list[str]]:
        """The answer's column, the answer as the row writes it, and any working before it."""
        column = _answer_column(row, tuple(name for name in _CHOSEN_ANSWER if name not in choices.columns))
        cell = row[column]
        if isinstance(cell, list) and len(cell) > 1:
            raise ValueError(
                f"`{column}` names several choices, and the built-in grader takes one; write a reward function"
            )
        text = text_field(row, column).strip()
        answer, steps = (text, []) if readings_of(text, choices) else answer_and_steps(text)
        return column, answer, steps

    def _readings(self, rows: Iterable[Row]) -> Iterator[Readings]:
        for raw in rows:
            with contextlib.suppress(ValueError):
                row = unpacked(raw)
                choices = choices_of(row)
                if choices and not choices.notation:
                    _, answer, _ = self._written_choice(row, choices)
                    yield readings_of(answer, choices)


def _answer_column(row: Row, names: tuple[str, ...]) -> str:
    """The first of these columns that the row has, passing over a reply that it marks as wrong."""
    column = first_key(row, *names)
    if column is None:
        text_field(row, "answer")  # This raises the message for a missing column.
    if column in _WORKING and column == _judged_column(row) and (marks := _marks_of_wrong(row)):
        other = filled_key(row, *(name for name in names if name != column and name not in marks))
        if other is None:
            raise ValueError(
                f"`{marks[0]}` marks `{column}` as wrong, and the row has no other answer; "
                f"if it means something else, set data.ignore_columns=[{marks[0]}]"
            )
        return other
    return str(column)


def _judged_column(row: Row) -> str | None:
    """The column that a verdict in the row is about: a model's reply before a solution."""
    return filled_key(row, *REPLY, "generated_solution", *SOLUTION, *THINKING)


def _marks_of_wrong(row: Row) -> list[str]:
    """The columns that say that the row's reply is wrong."""
    return [
        column
        for column in (*VERDICT, *REWARD)
        if column in row and (yes_or_no(row[column]) is False or re.fullmatch(r"-[\d.]+|0\.0+", str(row[column])))
    ]


def _refuse_conflict(row: Row, column: str, choices: Choices, index: int) -> None:
    """Refuse a row in which another column can only name another choice."""
    for other in (*EXACT_ANSWER, *CHOICE_ANSWER):
        cell = row.get(other)
        is_verdict = other in VERDICT and yes_or_no(cell) is not None
        if other == column or other in choices.columns or is_verdict or not isinstance(cell, str | int):
            continue
        named = readings_of(str(cell).strip(), choices).values()
        if named and index not in named:
            raise ValueError(
                f"`{column}` and `{other}` name different choices; mend the row, or set data.ignore_columns=[{other}]"
            )


def _refuse_stand_ins(row: Row, column: str, answer: str) -> None:
    """Refuse what only stands in an answer's place."""
    if column in ("label", "gold") and re.fullmatch(r"-?\d", answer):
        raise FileFault(
            f"`{column}` is {answer!r}, which may number a class or a choice; map the choices with "
            f"data.columns.choices=NAME, or if it is the answer itself, set data.columns.answer={column}"
        )
    # These are NuminaMath's.
    if answer in ("proof", "notfound") and "question_type" in row:
        raise ValueError(f"`{column}` is {answer!r}, so the row has no one answer")


def _is_sentence(column: str, text: str) -> bool:
    """Whether one unmarked line is a reply or a piece of working, and not a bare answer."""
    if column == "solution":
        return text.endswith(".") and len(re.findall(r"\b[a-z]{2,} ", text)) >= 2
    return column in REPLY and len(text.split()) > _LONGEST_BARE_REPLY


def _with_thinking(row: Row, column: str, text: str) -> tuple[str, list[str]]:
    """A reply with the thinking that another column holds for it, and the columns that the two come from."""
    thinking = filled_key(row, *THINKING) if column in REPLY else None
    if thinking and isinstance(row[thinking], str):
        return f"<think>{row[thinking]}</think>{text}", [column, thinking]
    return text, [column]


def _with_solution(row: Row, answer: _Answer) -> _Answer:
    """The answer with the steps of a solution in another column."""
    column = filled_key(row, *(name for name in _WORKING if name in row and name not in answer.columns))
    if column is None:
        return answer
    if column == _judged_column(row) and not set(_marks_of_wrong(row)) <= set(answer.columns):
        return answer
    lines = row[column] if isinstance(row[column], list) else [row[column]]
    if not all(isinstance(line, str) for line in lines):
        return answer
    solution, columns = _with_thinking(row, column, "\n".join(lines))
    # A reply may be any model's attempt.
    steps = steps_towards(answer.accepted, solution, trusted=column not in REPLY)
    return _Answer(answer.accepted, steps, answer.columns + columns)
