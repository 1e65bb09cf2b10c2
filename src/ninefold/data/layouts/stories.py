"""The passages and tables that a question is about."""

from typing import Any

from ninefold.data.reading.columns import STORY
from ninefold.data.reading.values import Row, is_blank, text_field

_TEXT_FIELDS = ("text", "paragraph_text", "content", "contents", "sentences")


def stories_of(row: Row, question: str) -> dict[str, str]:
    """The text of each story, by its column. One that cannot be shown is left for the check of unused columns."""
    stories = {}
    for column in STORY:
        if column not in row or is_blank(row[column]):
            continue
        value = row[column]
        if column == "context":
            stories[column] = _context(value)
            continue
        text = _table(value) or _passage(value)
        # A number here is a passage's id.
        if text and not text.strip().isdecimal() and text.strip() not in question:
            stories[column] = text
    return stories


def _context(value: Any) -> str:
    if not isinstance(value, list | dict):
        return text_field({"context": value}, "context")
    text = _table(value) or _passage(value)
    if text is None:
        raise ValueError(
            "`context` must be text, a table or a list of passages; show a part of it with "
            "data.columns.context=context.NAME, or set data.ignore_columns=[context]"
        )
    return text


def _passage(value: Any) -> str | None:
    """The text of a passage or of a list of them, which may have titles. None for any other value."""
    match value:
        case str():
            return value
        case int() | float():
            return str(value)
        case {"title": list(titles), "sentences": list(passages)} if len(titles) == len(passages):
            return _passage([list(pair) for pair in zip(titles, passages, strict=True)])
        case [str(title), list(sentences)] if all(isinstance(sentence, str) for sentence in sentences):
            return f"{title}\n{' '.join(sentence.strip() for sentence in sentences)}"
        case dict():
            text = next((_passage(value[field]) for field in _TEXT_FIELDS if field in value), None)
            return text and f"{value.get('title') or ''}\n{text}".strip()
        case list():
            passages = [_passage(part) for part in value if not is_blank(part)]
            return None if None in passages else "\n\n".join(map(str, passages))
    return None


def _table(value: Any) -> str | None:
    """A line for each row of a table. None for any other value."""
    match value:
        case {"header": list(header), "rows": list(rows)}:
            return _table([header, *rows])
        case [_, *_] if all(
            isinstance(row, list) and not any(isinstance(c, list | dict) for c in row) for row in value
        ):
            return "\n".join(" | ".join("" if cell is None else str(cell) for cell in row) for row in value)
    return None
