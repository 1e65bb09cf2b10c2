"""The export's README.md as a file. Its last line has a digest of the rest, which tells whether it has been edited."""

import hashlib
import logging
import os
import re
from pathlib import Path

from ninefold.core.disk import write_atomically

CARD = "README.md"
_SIGNED = re.compile(rb"(?P<text>.*)<!-- sha256 (?P<digest>[0-9a-f]{64}) -->\n", re.DOTALL)
_log = logging.getLogger(__name__)


def signed(text: str, model_digest: str) -> str:
    """Return a card's whole file. `model_digest` ties it to the model that it describes."""
    text += f"\n<!-- Ninefold wrote this for the model {model_digest[:12]}. If you edit it, no run replaces it. -->\n"
    return f"{text}<!-- sha256 {hashlib.sha256(text.encode()).hexdigest()} -->\n"


def is_unedited(content: bytes) -> bool:
    """Whether a README is just as Ninefold wrote it."""
    found = _SIGNED.fullmatch(content)
    return found is not None and hashlib.sha256(found["text"]).hexdigest().encode() == found["digest"]


def remove_outdated(path: Path, current: str | None) -> None:
    """Remove a card that nobody has edited, unless it is the `current` one."""
    if path.is_file() and not path.is_symlink():
        content = path.read_bytes()
        if is_unedited(content) and content.decode() != current:
            path.unlink()


def add(path: Path, current: str) -> None:
    """Write the card, unless the folder has a README."""
    if not os.path.lexists(path):
        write_atomically(path, current)
    elif not path.is_file() or path.read_bytes() != current.encode():
        _log.info("%s is yours, and is left as it is. Remove it to get a model card with this run's scores.", path)
