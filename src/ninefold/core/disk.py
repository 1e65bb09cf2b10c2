"""Writing files so that a kill or a power cut leaves the old state or the new one, and telling what a file holds."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ninefold.core import formats

PARTIAL = ".ninefold-partial"
"""Ends the name of a file that is still being written."""
KEPT = "kept"
_REMEMBERED_BYTES = 8 << 20


def digest_files(paths: Iterable[Path]) -> str:
    return Digests().total(paths)


class Digests:
    """The SHA-256 of files. A large one is read again only if its inode, size or times have changed."""

    def __init__(self, cache: Path | None = None) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._known: dict[str, str] = ((cache and read_json(cache)) or {}).get("digests", {})
        self._saved = len(self._known)

    def of(self, path: Path) -> str:
        status = path.stat()
        # Unlike mtime, ctime cannot be set back.
        key = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if key in self._known:
            return self._known[key]
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if status.st_size >= _REMEMBERED_BYTES:
            with self._lock:
                self._known[key] = digest
        return digest

    def total(self, paths: Iterable[Path]) -> str:
        """One digest for the contents of several files, in the order of their paths."""
        parts = (bytes.fromhex(self.of(path)) for path in sorted(paths) if path.is_file())
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def save(self) -> None:
        with self._lock:
            if self._cache and len(self._known) > self._saved:
                write_atomically(self._cache, json.dumps({"format": formats.DIGESTS.version, "digests": self._known}))
                self._saved = len(self._known)


class Kept:
    """A run's `kept/` folder. What is in the way, and may be a user's or an only copy, is moved there."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._folder = run_dir / KEPT / time.strftime("%Y%m%d-%H%M%S")

    def add(self, path: Path) -> Path:
        """Move a file, link or folder of the run, and return where it is now."""
        place = path.relative_to(self._run_dir)
        while os.path.lexists(self._folder / place):
            self._folder = self._folder.with_name(f"{self._folder.name}+")
        (self._folder / place).parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(path, self._folder / place))


def flush(paths: Iterable[Path]) -> None:
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_atomically(path: Path, text: str) -> None:
    write_beside(path, text).replace(path)


def write_beside(target: Path, text: str) -> Path:
    """Write a whole file next to `target`, under a hidden name, for the caller to rename."""
    partial = _partial(target)
    partial.write_text(text)
    flush([partial])
    return partial


def copy_beside(source: Path, target: Path) -> Path:
    """As `write_beside`, for a copy of a file."""
    partial = _partial(target)
    partial.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, partial)
    flush([partial])
    return partial


def _partial(target: Path) -> Path:
    return target.with_name(f".{target.name}{PARTIAL}")


def read_json(path: Path) -> dict[str, Any] | None:
    """A file's JSON object. None if the file is missing or damaged."""
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def remove_matching(folder: Path, names: re.Pattern[str]) -> int:
    """Remove a folder's files that have these names, and the folder if that empties it. Returns the bytes freed."""
    freed = 0
    for path in list(folder.glob("*")):
        if names.fullmatch(path.name) and path.is_file():
            freed += path.lstat().st_size
            path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()
    return freed


def readable_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
