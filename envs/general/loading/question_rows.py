"""Question tasks from the rows of one file."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ninefold.data.keys import text_key
from ninefold.data.questions.accepted_answers import accepted_answers, answer_aliases, refuse_other_graders
from ninefold.data.questions.choice_notation import ChoiceNotation, Interpretations, interpretations_of
from ninefold.data.questions.choices import Choices, choices_of
from ninefold.data.questions.prompts import prompt_of, system_of, with_plain_columns
from ninefold.data.questions.unused_columns import check_unused_columns
from ninefold.data.reading.bad_rows import FileError
from ninefold.data.reading.cells import Row, filled_key, first_key, text_field, yes_or_no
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
from ninefold.data.reading.reader import ReadConfig
from ninefold.envs.general.loading.duplicates import DuplicateCheck
from ninefold.envs.general.loading.solutions import NoMarkedAnswer, answer_and_steps, answered_task, steps_if_agreeing
from ninefold.envs.types import Task

_OPEN_ANSWER_COLUMNS = (
    *EXACT_ANSWER,
    *ACCEPTED,
    "answers_spans",
    "solution",
    *REPLY,
    "target",
    *CHOICE_LABEL,
    "gold",
    "label",
)
_CHOICE_ANSWER_COLUMNS = (*EXACT_ANSWER, *CHOICE_ANSWER, "target", *REPLY, "gold", "label", "solution", *ACCEPTED)
_WORKING_COLUMNS = (*SOLUTION, *REPLY, *THINKING)
_READ_ELSEWHERE = ("corpus", "reward_model", "is_multiple_answer", *SYSTEM)
_YES_OR_NO = {"true": "yes", "false": "no"}
_MAX_BARE_REPLY_WORDS = 20


class _Answer(NamedTuple):
    """A row's accepted answers, and the steps of its worked solution."""

    accepted: list[str]
    steps: list[str]
    columns: list[str]
    """The columns that they come from."""


class QuestionRows:
    """Turns the rows of one file into question tasks."""

    def __init__(self, config: ReadConfig, read_all_rows: Callable[[], Iterable[Row]]) -> None:
        """`read_all_rows` reads the file again, for what one row cannot show."""
        self._config = config
        self._notation = ChoiceNotation(config.first_choice, lambda: self._all_interpretations(read_all_rows()))
        self._duplicates = DuplicateCheck(read_all_rows)
        self.unused: set[str] = set()
        """The columns that have gone unused so far."""

    def task(self, row: Row) -> Task:
        """Return the row's task. Raises ValueError for a row that cannot be one."""
        refuse_other_graders(row)
        row = with_plain_columns(row)
        prompt = prompt_of(row)
        answer = self._choice_answer(row, prompt.choices) if prompt.choices else self._open_answer(row)
        if not answer.steps:
            answer = _with_solution(row, answer)

        choice_columns = prompt.choices.columns if prompt.choices else ()
        used = {*prompt.parts, *choice_columns, *answer.columns, *_READ_ELSEWHERE}
        unused = [column for column in row if column not in used]
        check_unused_columns(row, unused, prompt, answer.accepted)
        self._duplicates.check(row, unused, prompt.text(), answer.accepted)
        self.unused.update(unused)

        # Neither a system message nor an instruction beside the question makes it another problem.
        framing = {"system", "instruction"} - {prompt.column}
        key = text_key(prompt.text(*framing))
        task = answered_task(key, prompt.text("system"), answer.accepted, answer.steps)
        return task.with_system(system_of(row))

    def _open_answer(self, row: Row) -> _Answer:
        """Return the answer of a row with no choices."""
        column = _answer_column(row, _OPEN_ANSWER_COLUMNS)
        first, *others = accepted_answers(row, column, self._config.answer_lists)
        _refuse_placeholder_answer(row, column, first)
        columns = [column]
        steps: list[str] = []
        if not others:
            solution, columns = _with_thinking(row, column, first)
            answer, steps = answer_and_steps(solution)
            if answer == first and _is_sentence(column, first):
                raise NoMarkedAnswer
            first = answer
        # ASDiv notes what is counted, as in `9 (apples)`.
        counted = re.fullmatch(r"([\d.,/]+) \([^\d()]+\)", first) if "formula" in row else None
        if counted:
            others.append(first)
            first = counted[1]
        if first.lower() in _YES_OR_NO:
            others.append(_YES_OR_NO[first.lower()])
        for name, aliases in answer_aliases(row, column, first).items():
            others += aliases
            columns.append(name)
        return _Answer(list(dict.fromkeys([first, *others])), steps, columns)

    def _choice_answer(self, row: Row, choices: Choices) -> _Answer:
        """Return the answer of a row with choices: the right one, as it is shown."""
        column, answer, steps = self._written_choice(row, choices)
        interpretations = interpretations_of(answer, choices)
        if column in CHOICE_LABEL and "A" in interpretations:
            index = interpretations["A"]
        else:
            index = self._notation.index(column, answer, choices, interpretations)
        _refuse_conflict(row, column, choices, index)
        return _Answer([choices.as_answer(index)], steps, [column])

    def _written_choice(self, row: Row, choices: Choices) -> tuple[str, str, list[str]]:
        """Return the answer's column, the answer as the row writes it, and any steps before it."""
        column = _answer_column(row, tuple(name for name in _CHOICE_ANSWER_COLUMNS if name not in choices.columns))
        cell = row[column]
        if isinstance(cell, list) and len(cell) > 1:
            raise ValueError(
                f"`{column}` names several choices, and the built-in grader takes one; write a reward function"
            )
        text = text_field(row, column).strip()
        if interpretations_of(text, choices):
            return column, text, []
        answer, steps = answer_and_steps(text)
        return column, answer, steps

    def _all_interpretations(self, rows: Iterable[Row]) -> Iterator[Interpretations]:
        for raw in rows:
            with contextlib.suppress(ValueError):
                row = with_plain_columns(raw)
                choices = choices_of(row)
                if choices and not choices.notation:
                    _, answer, _ = self._written_choice(row, choices)
                    yield interpretations_of(answer, choices)


def _answer_column(row: Row, names: tuple[str, ...]) -> str:
    """Return the first of these columns that the row has, passing over a reply that it marks as wrong."""
    column = first_key(row, *names)
    if column is None:
        text_field(row, "answer")  # This raises the message for a missing column.
    is_judged = column in _WORKING_COLUMNS and column == _judged_column(row)
    marks = _columns_marking_wrong(row) if is_judged else []
    if marks:
        other = filled_key(row, *(name for name in names if name != column and name not in marks))
        if other is None:
            raise ValueError(
                f"`{marks[0]}` marks `{column}` as wrong, and the row has no other answer; "
                f"if it means something else, set data.ignore_columns=[{marks[0]}]"
            )
        return other
    return str(column)


def _judged_column(row: Row) -> str | None:
    """Return the column that a verdict in the row is about: a model's reply if there is one, or else a solution."""
    return filled_key(row, *REPLY, "generated_solution", *SOLUTION, *THINKING)


def _columns_marking_wrong(row: Row) -> list[str]:
    """Return the columns that say that the row's reply is wrong."""
    return [column for column in (*VERDICT, *REWARD) if column in row and _means_wrong(row[column])]


def _means_wrong(cell: object) -> bool:
    """Whether a verdict is a no, or a reward is not above 0."""
    return yes_or_no(cell) is False or bool(re.fullmatch(r"-[\d.]+|0\.0+", str(cell)))


def _refuse_conflict(row: Row, column: str, choices: Choices, index: int) -> None:
    """Refuse a row in which another column can only name another choice."""
    for other in (*EXACT_ANSWER, *CHOICE_ANSWER):
        cell = row.get(other)
        is_verdict = other in VERDICT and yes_or_no(cell) is not None
        if other == column or other in choices.columns or is_verdict or not isinstance(cell, str | int):
            continue
        named = interpretations_of(str(cell).strip(), choices).values()
        if named and index not in named:
            raise ValueError(
                f"`{column}` and `{other}` name different choices; mend the row, or set data.ignore_columns=[{other}]"
            )


def _refuse_placeholder_answer(row: Row, column: str, answer: str) -> None:
    """Refuse an answer that may be a class's number, or that says that there is none."""
    if column in ("label", "gold") and re.fullmatch(r"-?\d", answer):
        raise FileError(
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
    return column in REPLY and len(text.split()) > _MAX_BARE_REPLY_WORDS


def _with_thinking(row: Row, column: str, text: str) -> tuple[str, list[str]]:
    """Return a reply with the thinking that another column holds for it, and the columns that the two come from."""
    thinking = filled_key(row, *THINKING) if column in REPLY else None
    if thinking and isinstance(row[thinking], str):
        return f"<think>{row[thinking]}</think>{text}", [column, thinking]
    return text, [column]


def _with_solution(row: Row, answer: _Answer) -> _Answer:
    """Return the answer with the steps of a solution in another column, if the row has one that agrees."""
    column = filled_key(row, *(name for name in _WORKING_COLUMNS if name in row and name not in answer.columns))
    if column is None:
        return answer
    if column == _judged_column(row) and not set(_columns_marking_wrong(row)) <= set(answer.columns):
        return answer
    lines = row[column] if isinstance(row[column], list) else [row[column]]
    if not all(isinstance(line, str) for line in lines):
        return answer
    solution, columns = _with_thinking(row, column, "\n".join(lines))
    # A reply may be any model's attempt.
    steps = steps_if_agreeing(answer.accepted, solution, trusted=column not in REPLY)
    return _Answer(answer.accepted, steps, answer.columns + columns)
