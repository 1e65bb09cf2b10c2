"""Moving a row's pictures into its text, from columns or from its messages' parts, in any of the usual layouts."""

import os
import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from PIL import Image

from ninefold.data.messages import as_message_list, is_user_message
from ninefold.data.pictures.picture import (
    Picture,
    picture_from_base64,
    picture_from_bytes,
    picture_from_file,
    picture_from_image,
)
from ninefold.data.pictures.text import IMAGE_MARK, REFERENCE
from ninefold.data.reading.cells import Row, first_key, is_blank, parse_nested
from ninefold.data.reading.columns import CHOICES, MESSAGES, PASSAGE, QUESTION, STEM

_COLUMN = re.compile(r"images|image(?:_?(\d{1,2}))?")
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "base64", "data", "image", "image_url", "url", "source", "path")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_MARK = re.compile(r"<image(?: ?(\d{1,2}))?>")
# A `data:` URL, or how PNG, JPEG, GIF, WebP, BMP and TIFF begin in base64.
_ENCODED = re.compile(r"data:image/|(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{30,}$")
_FILE_NAME = re.compile(r"(?i).+\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|hei[cf]|svg)")
_NOTHING = ("none", "null", "nan", "n/a")
_URL = re.compile(r"(?i)https?://")


@runtime_checkable
class ShowsPictures(Protocol):
    """What a row becomes, if it can show pictures: a task or a conversation."""

    @property
    def pictures(self) -> Sequence[Picture]: ...


def check_shown(item: object, pictures: Sequence[Picture]) -> None:
    """Raise ValueError if a row's pictures are not all in the prompt that was made of it."""
    if pictures and isinstance(item, ShowsPictures) and not set(pictures) <= set(item.pictures):
        raise ValueError("it has a picture, and in this layout its prompt would not show it")


def with_pictures(
    row: Row, folder: Path | None, ignored: Container[str] = (), key: str | None = None
) -> tuple[Row, list[Picture]]:
    """Return the row with references in its text in place of its pictures, and the pictures, which must be kept.

    Those of the columns come first, in the order that they were given in.
    A path starts from `folder`. With None, the row comes from elsewhere, and may name no file of this machine.
    `key` is the column that has the text, if the row's layout is not to decide that.
    """
    columns = _picture_columns(row, folder, ignored)
    key = key or _text_column(row)
    text = row[key] if key else None
    if isinstance(text, str) and REFERENCE.search(text):
        raise ValueError(f"`{key}` refers to a picture that the row does not have; use the file that it came from")
    if not (columns or _has_picture_part(text)):
        return row, []
    if key is None:
        raise ValueError(f"`{columns[0]}` has a picture, which needs a question or messages to go with")
    given = []
    for column in columns:
        try:
            given += [read_picture(cell, folder) for cell in _cells(row[column])]
        except ValueError as error:
            raise ValueError(f"`{column}`: {error}") from None
    placer = _Placer(given, folder)
    return placer.place({name: cell for name, cell in row.items() if name not in columns}, key), placer.pictures


def read_picture(source: Any, folder: Path | None) -> Picture:
    """Read one of Pillow's images, bytes, a path, base64, or a record that has one of those."""
    if isinstance(source, dict):
        key = next((key for key in _SOURCE_KEYS if source.get(key)), None)
        if key:
            return read_picture(source[key], folder)
    if isinstance(source, Image.Image):
        return picture_from_image(source)
    if isinstance(source, bytes):
        return picture_from_bytes(source)
    if not isinstance(source, str | Path):
        raise ValueError("a picture must be a path, base64, bytes or one of Pillow's images")
    text = str(source).strip()
    if _ENCODED.match(text):
        return picture_from_base64(text)
    if _URL.match(text):
        raise ValueError("a picture is never fetched from a URL; download it, and give its path")
    if folder is None:
        raise ValueError("a dataset on the hub must hold its pictures, and may not name files")
    return picture_from_file(folder / Path(text.removeprefix("file://")).expanduser())


class _Placer:
    """Puts references into one row's prompt or messages."""

    def __init__(self, given: list[Picture], folder: Path | None) -> None:
        """`given` are the pictures of the row's columns."""
        self.pictures = list(given)
        self._given = given
        self._folder = folder
        self._marks = 0
        self._shown: set[int] = set()

    def place(self, row: Row, key: str) -> Row:
        """Return the row with each picture at its mark. With no marks, the pictures open the column `key`."""
        placed = dict(row)
        # In the order in which a prompt has them.
        for name in dict.fromkeys(("history", *PASSAGE, key, "input")):
            if name in row:
                messages = as_message_list(row[name])
                placed[name] = list(map(self._message, messages)) if messages else self._content(row[name])
        for name in CHOICES:
            if self._given and _MARK.search(str(row.get(name))):
                raise ValueError(f"`{name}` marks a picture, and a choice must be text")
        # Some files have each picture both in its part and in a column.
        in_parts = set(self.pictures[len(self._given) :])
        unshown = {index for index, picture in enumerate(self._given) if picture not in in_parts} - self._shown
        if unshown and not self._marks:
            return placed | {key: self._with_opening(placed[key])}
        if unshown:
            raise ValueError(f"it has {len(self._given)} pictures, and {IMAGE_MARK} marks only {len(self._shown)}")
        return placed

    def _with_opening(self, cell: Any) -> Any:
        references = "".join(map(repr, self._given))
        if isinstance(cell, str | None):
            return references + (cell or "")
        message = next(filter(is_user_message, as_message_list(cell)), None)
        key = first_key(message, *_CONTENT_KEYS) if message else None
        if not (message and key):
            raise ValueError("its pictures need a question or a user's message to go with")
        content = message[key]
        message[key] = [references, *content] if isinstance(content, list) else f"{references}{content or ''}"
        return cell

    def _message(self, message: Row) -> Row:
        return message | {key: self._content(message[key]) for key in _CONTENT_KEYS if key in message}

    def _content(self, content: Any) -> Any:
        if isinstance(content, list):
            return list(map(self._content, content))
        if isinstance(content, dict):
            return self._picture_part(content) if content.get("type") in _PART_TYPES else self._message(content)
        if isinstance(content, str) and self._given:
            return _MARK.sub(lambda mark: self._marked(mark[1]), content)
        return content

    def _picture_part(self, part: Row) -> Row:
        """A part has its own picture, or else stands for the next of the row's."""
        if not any(part.get(key) for key in _SOURCE_KEYS):
            return {"type": "text", "text": self._marked(None)}
        self.pictures.append(read_picture(part, self._folder))
        return {"type": "text", "text": repr(self.pictures[-1])}

    def _marked(self, number: str | None) -> str:
        """Return the reference for a mark, which may number its picture from 1."""
        index = self._marks if number is None else int(number) - 1
        if not 0 <= index < len(self._given):
            raise ValueError(f"it marks a place for picture {index + 1}, and has {len(self._given)} in `images`")
        self._marks += 1
        self._shown.add(index)
        return repr(self._given[index])


def _text_column(row: Row) -> str | None:
    """Return the column that has the row's messages, or else its question."""
    if "chosen" in row and any(map(is_user_message, as_message_list(row["chosen"])[:2])):
        return "chosen"
    if as_message_list(row.get("prompt")):
        return first_key(row, *MESSAGES, "prompt")
    return first_key(row, *MESSAGES, *QUESTION, *STEM)


def _picture_columns(row: Row, folder: Path | None, ignored: Container[str]) -> list[str]:
    """Return the columns that hold pictures, in order. `image` may hold something else, such as a container's name."""
    numbers = {}
    for name, cell in row.items():
        match = _COLUMN.fullmatch(name) if name.startswith("image") and name not in ignored else None
        if match and any(name == "images" or _is_picture(item, folder) for item in _cells(cell)):
            numbers[name] = int(match[1] or 0)
    return sorted(numbers, key=numbers.__getitem__)


def _cells(cell: Any) -> list[Any]:
    cell = parse_nested(cell)
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if item and not is_blank(item) and not _says_nothing(item)]


def _says_nothing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower() in _NOTHING


def _is_picture(cell: Any, folder: Path | None) -> bool:
    if isinstance(cell, dict):
        return any(_is_picture(cell[key], folder) for key in _SOURCE_KEYS if key in cell)
    if not isinstance(cell, str):
        return isinstance(cell, bytes | Path | Image.Image)
    text = cell.strip()
    if _ENCODED.match(text) or _URL.match(text) or _FILE_NAME.fullmatch(text):
        return True
    return folder is not None and os.path.isfile(folder / text)


def _has_picture_part(cell: Any) -> bool:
    if isinstance(cell, str):
        return "image" in cell and any(map(_has_picture_part, as_message_list(cell)))
    if isinstance(cell, dict):
        parts = (cell[key] for key in _CONTENT_KEYS if isinstance(cell.get(key), list | dict))
        return cell.get("type") in _PART_TYPES or any(map(_has_picture_part, parts))
    return isinstance(cell, list) and any(map(_has_picture_part, cell))
