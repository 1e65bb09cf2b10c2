"""Bytes to text."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ninefold.core.errors import InputError


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, remedy: str = "") -> Iterator[TextIO]:
    """Every kind of line ending reads as a newline. `encoding` is for a file that is not Unicode."""
    try:
        with path.open("rb") as raw:
            found = json.detect_encoding(raw.read(4))
        chosen = encoding if encoding and found == "utf-8" and not _is_utf8(path) else found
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
    with open_text(path) as file:
        return file.read()
