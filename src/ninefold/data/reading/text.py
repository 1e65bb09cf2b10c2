"""Opening text files, whatever their encoding and line endings."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ninefold.core.errors import InputError


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, remedy: str = "") -> Iterator[TextIO]:
    """Open a file as UTF-8, UTF-16 or UTF-32, or else in `encoding`. Every kind of line ending reads as a newline.

    A byte that cannot be decoded raises InputError, which names its line and ends with `remedy`.
    """
    try:
        with path.open("rb") as raw:
            detected = json.detect_encoding(raw.read(4))
        chosen = encoding if encoding and detected == "utf-8" and not _is_utf8(path) else detected
        with path.open(encoding=chosen) as file:
            yield file
    except UnicodeError as error:
        with path.open(encoding=chosen, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise InputError(f"{path}, line {line}: not {chosen.upper()} text; save the file as UTF-8{remedy}") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _is_utf8(path: Path) -> bool:
    with contextlib.suppress(UnicodeError), path.open(encoding="utf-8") as file:
        return all(iter(lambda: file.read(1 << 20), ""))
    return False


def read_text(path: Path) -> str:
    """Return the whole text of a Unicode file."""
    with open_text(path) as file:
        return file.read()
