"""The passages and tables that a question is about."""

from typing import Any

from ninefold.data.reading.cells import Row, is_blank, text_field
from ninefold.data.reading.columns import PASSAGE

_TEXT_FIELDS = ("text", "paragraph_text", "content", "contents", "sentences")


def passages_of(row: Row, question: str) -> dict[str, str]:
    """Return the text of each passage or table, by its column.

    One that cannot be shown as text is left for `check_unused_columns`.
    """
    passages = {}
    for column in PASSAGE:
        if column not in row or is_blank(row[column]):
            continue
        value = row[column]
        if column == "context":
            passages[column] = _context_text(value)
            continue
        text = _table_text(value) or _passage_text(value)
        # A number here is a passage's id.
        if text and not text.strip().isdecimal() and text.strip() not in question:
            passages[column] = text
    return passages


def _context_text(value: Any) -> str:
    if not isinstance(value, list | dict):
        return text_field({"context": value}, "context")
    text = _table_text(value) or _passage_text(value)
    if text is None:
        raise ValueError(
            "`context` must be text, a table or a list of passages; show a part of it with "
            "data.columns.context=context.NAME, or set data.ignore_columns=[context]"
        )
    return text


def _passage_text(value: Any) -> str | None:
    """Return the text of a passage or of a list of them, which may have titles. None for any other value."""
    match value:
        case str():
            return value
        case int() | float():
            return str(value)
        case {"title": list(titles), "sentences": list(passages)} if len(titles) == len(passages):
            return _passage_text([list(pair) for pair in zip(titles, passages, strict=True)])
        case [str(title), list(sentences)] if all(isinstance(sentence, str) for sentence in sentences):
            return f"{title}\n{' '.join(sentence.strip() for sentence in sentences)}"
        case dict():
            text = next((_passage_text(value[field]) for field in _TEXT_FIELDS if field in value), None)
            return text and f"{value.get('title') or ''}\n{text}".strip()
        case list():
            passages = [_passage_text(part) for part in value if not is_blank(part)]
            return None if None in passages else "\n\n".join(map(str, passages))
    return None


def _table_text(value: Any) -> str | None:
    """Return a table as a line for each of its rows. None for any other value."""
    match value:
        case {"header": list(header), "rows": list(rows)}:
            return _table_text([header, *rows])
        case [_, *_] if all(map(_is_table_row, value)):
            return "\n".join(map(_table_line, value))
    return None


def _is_table_row(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(cell, list | dict) for cell in value)


def _table_line(cells: list[Any]) -> str:
    return " | ".join("" if cell is None else str(cell) for cell in cells)
