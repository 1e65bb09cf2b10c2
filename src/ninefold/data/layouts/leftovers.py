"""The check that no unused column could change a row's meaning.

A column's name is judged first. Where that says nothing, labels and numbers are metadata, and sentences are not.
"""

import enum
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ninefold.data.keys import key_of
from ninefold.data.reading.columns import QUESTION, REWARD, VERDICT
from ninefold.data.reading.faults import FileFault
from ninefold.data.reading.values import Row, is_blank, nested
from ninefold.data.shapes import Prompt


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A name is matched by its words, in the singular. Some count anywhere in it, and some only as its last.
_MEDIA = _words("image img picture photo figure diagram screenshot audio video attachment")
_TOLERANCE = _words("tolerance tol atol rtol epsilon")
_NUMERIC_TOLERANCE_LAST = _words("error margin precision decimal")
_CONTENT_LAST = _words(
    "hint clue context passage story article paragraph premise hypothesis background table text choice option "
    "candidate alternative constraint assumption condition history unit distractor"
)
_CONTENT_NAMES = _words("numbers values code data body answer_range answer_format")
_WRONG_ANSWERS = _words("distractor incorrect wrong")
_FORMULA_LAST = _words("equation formula expression")
_METADATA_LAST = _words(
    "id idx index uid uuid source src url link title name type kind category subject topic subtopic domain subdomain "
    "field subfield level grade split tag keyword concept skill language license licence author date "
    "dataset label ability contest competition exam reason phrase decomposition"
)
_METADATA_NAMES = _words(
    "extra_info reward_model source_prompt supporting_facts original_question original_problem seed_question"
)
_BOOKKEEPING = _words("meta metadata revision validator feedback difficulty correct num")
_SOLUTIONS = _words(
    "solution answer response generation completion output prediction rationale explanation reasoning thinking cot "
    "trajectory attempt chain step"
)
_PROVENANCE_LAST = _words("id idx index uid uuid qid guid hash source src origin url link dataset split")
_SHORT_PROMPT_WORDS = 8
_NOTHING = _words("none null nan n/a na false 0 0.0")
_MEDIA_FILE = re.compile(r"(?i)data:(?:image|audio|video)/.*|\S+\.(?:png|jpe?g|gif|webp|bmp|svg|wav|mp3|flac|ogg|mp4)")
_SOLVED = re.compile(r"\\boxed\{|\n#### ?\S+\s*$|</think>")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")


class _Kind(enum.Enum):
    MEDIA = enum.auto()
    TOLERANCE = enum.auto()
    NUMERIC_TOLERANCE = enum.auto()
    """A tolerance only if it is a number."""
    CONTENT = enum.auto()
    FORMULA = enum.auto()
    """How the answer was worked out, unless it is what the question asks about."""
    METADATA = enum.auto()
    UNKNOWN = enum.auto()


def check_leftovers(row: Row, columns: Iterable[str], prompt: Prompt, answers: list[str]) -> None:
    """Refuse a row whose unused `columns` may be part of its question, or of how it is graded."""
    content = []
    unknown = []
    for column in columns:
        kind = _kind(column)
        value = nested(row[column])
        if _is_nothing(value):
            continue
        if kind is _Kind.MEDIA or ("source" not in column and _holds_media(value)):
            raise ValueError(
                f"`{column}` holds a picture, a sound or a file, and a question is only text; show a description with "
                f"{_mapping([column], row)}, or if the question can do without it, set {_ignoring([column])}"
            )
        if kind is _Kind.TOLERANCE or (kind is _Kind.NUMERIC_TOLERANCE and re.search(r"^\W*\d", str(value))):
            raise ValueError(
                f"`{column}` is a tolerance, which the built-in grader does not apply; write a reward function, "
                f"show it with {_mapping([column], row)}, or set {_ignoring([column])}"
            )
        # Beside `target`, `source` is the text to translate.
        if kind is _Kind.METADATA and not (column == "source" and "target" in row):
            continue
        if kind is _Kind.CONTENT and _adds_anything(value, prompt):
            content.append(column)
        elif _is_pointed_to(column, value, prompt) or _may_belong(column, value, prompt, answers):
            unknown.append(column)
    if content or unknown:
        columns = content + unknown
        # Other rows may need an unknown column too, though their cells are too short to tell.
        raise (FileFault if unknown else ValueError)(
            complaint(columns, row) + (" (a worked solution goes in data.columns.solution)" if unknown else "")
        )


def complaint(columns: list[str], row: Row) -> str:
    """The refusal of columns that may be part of the question, with both remedies."""
    return (
        f"{', '.join(f'`{column}`' for column in columns)} may be part of the question; "
        f"show it with {_mapping(columns, row)}, or set {_ignoring(columns)}"
    )


@functools.lru_cache(maxsize=1024)
def may_set_answer(column: str) -> bool:
    """Whether a column could be why an answer is what it is, unlike an id, a source, a solution or a verdict."""
    if column in _METADATA_NAMES or column in (*VERDICT, *REWARD) or _kind(column) is _Kind.FORMULA:
        return False
    written = re.findall(r"[^\W\d_]+", column) or [""]
    return _singulars(written[-1]).isdisjoint(_PROVENANCE_LAST | _SOLUTIONS) and _BOOKKEEPING.isdisjoint(written)


@functools.lru_cache(maxsize=1024)
def _kind(column: str) -> _Kind:
    if column in _METADATA_NAMES:
        return _Kind.METADATA
    written = re.findall(r"[^\W\d_]+", column) or [""]
    words = {form for word in written for form in _singulars(word)}
    last = _singulars(written[-1])
    if words & _MEDIA:
        return _Kind.MEDIA
    if words & _TOLERANCE:
        return _Kind.TOLERANCE
    if last & _NUMERIC_TOLERANCE_LAST:
        return _Kind.NUMERIC_TOLERANCE
    if words & _BOOKKEEPING or (words & _SOLUTIONS and "text" in last):
        return _Kind.METADATA
    if last & _CONTENT_LAST or column in _CONTENT_NAMES or (words & _WRONG_ANSWERS and "answer" in last):
        return _Kind.CONTENT
    if last & _FORMULA_LAST:
        return _Kind.FORMULA
    return _Kind.METADATA if last & _METADATA_LAST or words & _SOLUTIONS else _Kind.UNKNOWN


def _singulars(word: str) -> set[str]:
    return {word, word.removesuffix("s"), re.sub("ies$", "y", word)}


def _is_nothing(value: Any) -> bool:
    return is_blank(value) or (not isinstance(value, dict | list | bytes) and str(value).strip().lower() in _NOTHING)


def _leaves(value: Any, *, with_metadata: bool = True) -> Iterator[Any]:
    """The values inside a cell, however deep."""
    if isinstance(value, dict):
        value = [part for key, part in value.items() if with_metadata or _kind(str(key).lower()) is not _Kind.METADATA]
    if isinstance(value, list):
        for part in value:
            yield from _leaves(part, with_metadata=with_metadata)
    elif not is_blank(value):
        yield value


def _holds_media(value: Any) -> bool:
    return any(
        isinstance(leaf, bytes) or (isinstance(leaf, str) and _MEDIA_FILE.fullmatch(leaf)) for leaf in _leaves(value)
    )


def _adds_anything(value: Any, prompt: Prompt) -> bool:
    """Whether a cell has more than the prompt shows. One that restates the question is judged by its sentences."""
    shown = key_of(prompt.text())
    question = key_of(prompt.question)
    texts = (key_of(str(leaf)) for leaf in _leaves(value))
    return any(text not in shown and question not in text for text in texts)


def _is_pointed_to(column: str, value: Any, prompt: Prompt) -> bool:
    """Whether the question speaks of a column that it does not show, as in "this word" or "x + y"."""
    question = prompt.question.casefold()
    if _kind(column) is _Kind.FORMULA and _is_bare_request(prompt.text()):
        return True
    if column not in question and column.replace("_", " ") not in question:
        return False
    name = re.escape(column).replace("_", "[_ ]")
    pointer = rf"\b(?:this|these|following|given) {name}\b|\b{name} (?:above|below)\b|\{{{name}\}}"
    if len(column) == 1 and column not in "ai":
        pointer = rf"(?<![\w']){name}\b"
    return bool(re.search(pointer, question)) and _adds_anything(value, prompt)


def _is_bare_request(text: str) -> bool:
    """Whether a prompt is too short to hold a problem, as "Solve for x." is."""
    return len(text.split()) <= _SHORT_PROMPT_WORDS and not re.search(r"\d", text)


def _may_belong(column: str, value: Any, prompt: Prompt, answers: list[str]) -> bool:
    """Whether a column of no known meaning holds sentences, a table or the choices."""
    texts = [leaf for leaf in _leaves(value, with_metadata=False) if isinstance(leaf, str)]
    is_reworded_question = column in QUESTION and any(prompt.question.strip() in text for text in texts)
    if is_reworded_question or _kind(column) is _Kind.FORMULA:
        return False
    if any(_is_prose(_beyond(text, prompt)) and not _SOLVED.search(text) for text in texts if _is_prose(text)):
        return True
    if not isinstance(value, list) or len(value) < 2:
        return False
    is_table = all(isinstance(item, list) for item in value)
    return (is_table or answers[0] in map(str, value)) and _adds_anything(value, prompt)


def _beyond(text: str, prompt: Prompt) -> str:
    """What is left of a text without the parts that the prompt shows."""
    if key_of(text) in key_of(prompt.text()):
        return ""
    for part in prompt.parts.values():
        text = text.replace(part.strip(), " ")
    return text.strip()


def _is_prose(text: str) -> bool:
    """Whether a text is more than a label: a sentence, or several lines."""
    words = text.split()
    if len(words) >= 12 or text.strip().count("\n") >= 2 or len(_UNSPACED_SCRIPT.findall(text)) >= 10:
        return True
    if sum(word.strip(".,;:?!").isalpha() and not word[0].isupper() for word in words) < 2:
        return False
    has_number = any(word.strip("$.,").isdecimal() for word in words)
    return len(words) >= 6 or (len(words) >= 4 and has_number) or (len(words) >= 3 and words[-1][-1] in ".?!")


def _mapping(columns: list[str], row: Row) -> str:
    kept = ["context"] if not is_blank(row.get("context")) else []
    return f"data.columns.context={'+'.join(kept + columns)}"


def _ignoring(columns: list[str]) -> str:
    # Hydra takes other characters in a list only inside quotes.
    names = (column if re.fullmatch(r"[\w.]+", column, re.ASCII) else f'"{column}"' for column in columns)
    return f"data.ignore_columns=[{','.join(names)}]"
