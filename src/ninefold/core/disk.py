"""Atomic file writes, which survive a kill or a power cut, and cached digests of files."""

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
"""The suffix of a file that is still being written."""
KEPT = "kept"
_MIN_CACHED_BYTES = 8 << 20


def digest_files(paths: Iterable[Path]) -> str:
    """Return one SHA-256 for the contents of several files."""
    return FileDigests().total(paths)


class FileDigests:
    """Computes the SHA-256 of files, and caches it.

    A large file is read again only if its inode, size or times have changed. `cache` is a JSON file that keeps the
    digests from one run to the next.
    """

    def __init__(self, cache: Path | None = None) -> None:
        self._cache_file = cache
        self._lock = threading.Lock()
        stored = (read_json(cache) if cache else None) or {}
        self._by_status: dict[str, str] = stored.get("digests", {})
        self._saved_count = len(self._by_status)

    def of(self, path: Path) -> str:
        """Return a file's SHA-256, in hex."""
        status = path.stat()
        # Unlike mtime, ctime cannot be set back.
        key = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if key in self._by_status:
            return self._by_status[key]
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if status.st_size >= _MIN_CACHED_BYTES:
            with self._lock:
                self._by_status[key] = digest
        return digest

    def total(self, paths: Iterable[Path]) -> str:
        """Return one digest for the contents of several files, in the order of their paths."""
        parts = (bytes.fromhex(self.of(path)) for path in sorted(paths) if path.is_file())
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def save(self) -> None:
        """Write the cache file, if there are new digests."""
        with self._lock:
            if self._cache_file and len(self._by_status) > self._saved_count:
                write_atomically(self._cache_file, json.dumps(formats.DIGESTS.stamped({"digests": self._by_status})))
                self._saved_count = len(self._by_status)


class KeptFolder:
    """A run's `kept/` folder. A file that is in the way, and may be a user's or an only copy, is moved there."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._folder = run_dir / KEPT / time.strftime("%Y%m%d-%H%M%S")

    def add(self, path: Path) -> Path:
        """Move a file, link or folder of the run into `kept/`, and return its new path."""
        relative = path.relative_to(self._run_dir)
        while os.path.lexists(self._folder / relative):
            self._folder = self._folder.with_name(f"{self._folder.name}+")
        (self._folder / relative).parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(path, self._folder / relative))


def fsync_paths(paths: Iterable[Path]) -> None:
    """Force files, or folders' lists of names, out to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that a reader finds either its old text or all of the new."""
    write_partial(path, text).replace(path)


def write_partial(target: Path, text: str) -> Path:
    """Write a whole file next to `target`, under a hidden name. Returns its path, for the caller to rename."""
    partial = _partial_path(target)
    partial.write_text(text)
    fsync_paths([partial])
    return partial


def copy_partial(source: Path, target: Path) -> Path:
    """Copy a file to a hidden name next to `target`. Returns the copy's path, for the caller to rename."""
    partial = _partial_path(target)
    partial.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, partial)
    fsync_paths([partial])
    return partial


def _partial_path(target: Path) -> Path:
    return target.with_name(f".{target.name}{PARTIAL}")


def read_json(path: Path) -> dict[str, Any] | None:
    """Return a file's JSON object, or None if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) else None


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
    """Format a number of bytes as MB or GB."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
