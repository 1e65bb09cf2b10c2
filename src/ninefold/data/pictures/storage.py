"""Pictures in stored JSON. A file's records have only references, and one table has each picture's bytes."""

import base64
import io
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ninefold.data.pictures.picture import Picture, shared_picture
from ninefold.data.pictures.text import pictures_in

_KEY = "pictures"
_PREVIEW_SIDE = 256


def picture_table(pictures: Iterable[Picture]) -> dict[str, Any]:
    """Return a record with each of these pictures once."""
    table = {
        picture.digest: [picture.width, picture.height, picture.frames, base64.b64encode(picture.data).decode()]
        for picture in dict.fromkeys(pictures)
    }
    return {_KEY: table}


def dumps_with_pictures(record: Mapping[str, Any], default: Callable[[Any], Any] | None = None) -> str:
    """Return a record as JSON, with a table of any pictures that it refers to."""
    text = json.dumps(record, default=default)
    pictures = pictures_in(text)
    return json.dumps({**record, **picture_table(pictures)}, default=default) if pictures else text


def loads_with_pictures(text: str | bytes) -> dict[str, Any]:
    """Read a record that may have a table. Its references show their pictures for as long as the record is kept."""
    record: dict[str, Any] = json.loads(text)
    if _KEY in record:
        record[_KEY] = [
            shared_picture(digest, width, height, frames, base64.b64decode(data))
            for digest, (width, height, frames, data) in record[_KEY].items()
        ]
    return record


def preview(picture: Picture) -> str:
    """Return a small copy of a picture's first frame, as a PNG file in base64."""
    image = picture.images()[0]
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
