"""The check that no unused column could change a row's meaning.

A column's name is judged first. Where that says nothing, labels and numbers are metadata, and sentences are not.
"""

import enum
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ninefold.data.keys import text_key
from ninefold.data.questions.prompts import Prompt
from ninefold.data.reading.bad_rows import FileError
from ninefold.data.reading.cells import Row, is_blank, parse_nested
from ninefold.data.reading.columns import QUESTION, REWARD, VERDICT


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A column's name is matched by its words, in the singular. A set ending in _LAST applies only to its last word, one
# ending in _NAMES to the whole name, and any other to every word.
_MEDIA = _word_set("image img picture photo figure diagram screenshot audio video attachment")
_TOLERANCE = _word_set("tolerance tol atol rtol epsilon")
_NUMERIC_TOLERANCE_LAST = _word_set("error margin precision decimal")
_CONTENT_LAST = _word_set(
    "hint clue context passage story article paragraph premise hypothesis background table text choice option "
    "candidate alternative constraint assumption condition history unit distractor"
)
_CONTENT_NAMES = _word_set("numbers values code data body answer_range answer_format")
_WRONG_ANSWERS = _word_set("distractor incorrect wrong")
_FORMULA_LAST = _word_set("equation formula expression")
_METADATA_LAST = _word_set(
    "id idx index uid uuid source src url link title name type kind category subject topic subtopic domain subdomain "
    "field subfield level grade split tag keyword concept skill language license licence author date "
    "dataset label ability contest competition exam reason phrase decomposition"
)
_METADATA_NAMES = _word_set(
    "extra_info reward_model source_prompt supporting_facts original_question original_problem seed_question"
)
_BOOKKEEPING = _word_set("meta metadata revision validator feedback difficulty correct num")
_SOLUTIONS = _word_set(
    "solution answer response generation completion output prediction rationale explanation reasoning thinking cot "
    "trajectory attempt chain step"
)
_PROVENANCE_LAST = _word_set("id idx index uid uuid qid guid hash source src origin url link dataset split")
_MAX_BARE_REQUEST_WORDS = 8
_NULL_WORDS = _word_set("none null nan n/a na false 0 0.0")
_MEDIA_FILE = re.compile(r"(?i)data:(?:image|audio|video)/.*|\S+\.(?:png|jpe?g|gif|webp|bmp|svg|wav|mp3|flac|ogg|mp4)")
_WORKED_SOLUTION = re.compile(r"\\boxed\{|\n#### ?\S+\s*$|</think>")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")


class _ColumnKind(enum.Enum):
    """What a column's name says that it holds."""

    MEDIA = enum.auto()
    TOLERANCE = enum.auto()
    NUMERIC_TOLERANCE = enum.auto()
    """A tolerance only if it is a number."""
    CONTENT = enum.auto()
    FORMULA = enum.auto()
    """How the answer was worked out, unless it is what the question asks about."""
    METADATA = enum.auto()
    UNKNOWN = enum.auto()


def check_unused_columns(row: Row, columns: Iterable[str], prompt: Prompt, answers: list[str]) -> None:
    """Refuse a row whose unused `columns` may be part of its question, or of how it is graded."""
    content = []
    unknown = []
    for column in columns:
        kind = _column_kind(column)
        value = parse_nested(row[column])
        if _is_null(value):
            continue
        if kind is _ColumnKind.MEDIA or ("source" not in column and _holds_media(value)):
            raise ValueError(
                f"`{column}` holds a picture, a sound or a file; show a picture with data.columns.images={column}, "
                f"or a description with {_context_override([column], row)}, or if the question can do without it, "
                f"set {_ignore_override([column])}"
            )
        if kind is _ColumnKind.TOLERANCE or (
            kind is _ColumnKind.NUMERIC_TOLERANCE and re.search(r"^\W*\d", str(value))
        ):
            raise ValueError(
                f"`{column}` is a tolerance, which the built-in grader does not apply; write a reward function, "
                f"show it with {_context_override([column], row)}, or set {_ignore_override([column])}"
            )
        # Beside `target`, `source` is the text to translate.
        if kind is _ColumnKind.METADATA and not (column == "source" and "target" in row):
            continue
        if kind is _ColumnKind.CONTENT and _adds_to_prompt(value, prompt):
            content.append(column)
        elif _is_referred_to(column, value, prompt) or _looks_like_content(column, value, prompt, answers):
            unknown.append(column)
    if content or unknown:
        message = unused_columns_message(content + unknown, row)
        if unknown:
            # Other rows may need an unknown column too, though their cells are too short to tell.
            raise FileError(f"{message} (a worked solution goes in data.columns.solution)")
        raise ValueError(message)


def unused_columns_message(columns: list[str], row: Row) -> str:
    """Return the error for columns that may be part of the question, with the overrides that show or ignore them."""
    names = ", ".join(f"`{column}`" for column in columns)
    return (
        f"{names} may be part of the question; "
        f"show it with {_context_override(columns, row)}, or set {_ignore_override(columns)}"
    )


@functools.lru_cache(maxsize=1024)
def may_determine_answer(column: str) -> bool:
    """Whether a column could be why an answer is what it is, unlike an id, a source, a solution or a verdict."""
    if column in _METADATA_NAMES or column in (*VERDICT, *REWARD) or _column_kind(column) is _ColumnKind.FORMULA:
        return False
    name_words = re.findall(r"[^\W\d_]+", column) or [""]
    return _singulars(name_words[-1]).isdisjoint(_PROVENANCE_LAST | _SOLUTIONS) and _BOOKKEEPING.isdisjoint(name_words)


@functools.lru_cache(maxsize=1024)
def _column_kind(column: str) -> _ColumnKind:
    if column in _METADATA_NAMES:
        return _ColumnKind.METADATA
    name_words = re.findall(r"[^\W\d_]+", column) or [""]
    words = {form for word in name_words for form in _singulars(word)}
    last = _singulars(name_words[-1])
    if words & _MEDIA:
        return _ColumnKind.MEDIA
    if words & _TOLERANCE:
        return _ColumnKind.TOLERANCE
    if last & _NUMERIC_TOLERANCE_LAST:
        return _ColumnKind.NUMERIC_TOLERANCE
    if words & _BOOKKEEPING or (words & _SOLUTIONS and "text" in last):
        return _ColumnKind.METADATA
    if last & _CONTENT_LAST or column in _CONTENT_NAMES or (words & _WRONG_ANSWERS and "answer" in last):
        return _ColumnKind.CONTENT
    if last & _FORMULA_LAST:
        return _ColumnKind.FORMULA
    if last & _METADATA_LAST or words & _SOLUTIONS:
        return _ColumnKind.METADATA
    return _ColumnKind.UNKNOWN


def _singulars(word: str) -> set[str]:
    return {word, word.removesuffix("s"), re.sub("ies$", "y", word)}


def _is_null(value: Any) -> bool:
    return is_blank(value) or (not isinstance(value, dict | list | bytes) and str(value).strip().lower() in _NULL_WORDS)


def _leaves(value: Any, *, with_metadata: bool = True) -> Iterator[Any]:
    """Yield the values inside a cell that are not blank, however deep."""
    if isinstance(value, dict):
        for key, part in value.items():
            if with_metadata or _column_kind(str(key).lower()) is not _ColumnKind.METADATA:
                yield from _leaves(part, with_metadata=with_metadata)
    elif isinstance(value, list):
        for part in value:
            yield from _leaves(part, with_metadata=with_metadata)
    elif not is_blank(value):
        yield value


def _holds_media(value: Any) -> bool:
    return any(
        isinstance(leaf, bytes) or (isinstance(leaf, str) and _MEDIA_FILE.fullmatch(leaf)) for leaf in _leaves(value)
    )


def _adds_to_prompt(value: Any, prompt: Prompt) -> bool:
    """Whether a cell has more than the prompt shows. One that restates the question is judged by its sentences."""
    as_prompt = text_key(prompt.text())
    question = text_key(prompt.question)
    texts = (text_key(str(leaf)) for leaf in _leaves(value))
    return any(text not in as_prompt and question not in text for text in texts)


def _is_referred_to(column: str, value: Any, prompt: Prompt) -> bool:
    """Whether the question speaks of a column that it does not show, as in "this word" or "x + y"."""
    question = prompt.question.casefold()
    if _column_kind(column) is _ColumnKind.FORMULA and _is_bare_request(prompt.text()):
        return True
    if column not in question and column.replace("_", " ") not in question:
        return False
    name = re.escape(column).replace("_", "[_ ]")
    mention = rf"\b(?:this|these|following|given) {name}\b|\b{name} (?:above|below)\b|\{{{name}\}}"
    if len(column) == 1 and column not in "ai":
        mention = rf"(?<![\w']){name}\b"
    return bool(re.search(mention, question)) and _adds_to_prompt(value, prompt)


def _is_bare_request(text: str) -> bool:
    """Whether a prompt is too short to hold a problem, as "Solve for x." is."""
    return len(text.split()) <= _MAX_BARE_REQUEST_WORDS and not re.search(r"\d", text)


def _looks_like_content(column: str, value: Any, prompt: Prompt, answers: list[str]) -> bool:
    """Whether a column of no known meaning holds sentences, a table or the choices."""
    texts = [leaf for leaf in _leaves(value, with_metadata=False) if isinstance(leaf, str)]
    is_reworded_question = column in QUESTION and any(prompt.question.strip() in text for text in texts)
    if is_reworded_question or _column_kind(column) is _ColumnKind.FORMULA:
        return False
    for text in filter(_is_prose, texts):
        if _is_prose(_without_prompt_parts(text, prompt)) and not _WORKED_SOLUTION.search(text):
            return True
    if not isinstance(value, list) or len(value) < 2:
        return False
    is_table = all(isinstance(item, list) for item in value)
    return (is_table or answers[0] in map(str, value)) and _adds_to_prompt(value, prompt)


def _without_prompt_parts(text: str, prompt: Prompt) -> str:
    """Return what is left of a text without the parts that the prompt shows."""
    if text_key(text) in text_key(prompt.text()):
        return ""
    for part in prompt.parts.values():
        text = text.replace(part.strip(), " ")
    return text.strip()


def _is_prose(text: str) -> bool:
    """Whether a text is more than a label: a sentence, or several lines."""
    words = text.split()
    if len(words) >= 12 or text.strip().count("\n") >= 2 or len(_UNSPACED_SCRIPT.findall(text)) >= 10:
        return True
    lower_case_words = [word for word in words if word.strip(".,;:?!").isalpha() and not word[0].isupper()]
    if len(lower_case_words) < 2:
        return False
    has_number = any(word.strip("$.,").isdecimal() for word in words)
    ends_as_sentence = words[-1][-1] in ".?!"
    return len(words) >= 6 or (len(words) >= 4 and has_number) or (len(words) >= 3 and ends_as_sentence)


def _context_override(columns: list[str], row: Row) -> str:
    kept = ["context"] if not is_blank(row.get("context")) else []
    return f"data.columns.context={'+'.join(kept + columns)}"


def _ignore_override(columns: list[str]) -> str:
    # Hydra takes other characters in a list only inside quotes.
    names = (column if re.fullmatch(r"[\w.]+", column, re.ASCII) else f'"{column}"' for column in columns)
    return f"data.ignore_columns=[{','.join(names)}]"
