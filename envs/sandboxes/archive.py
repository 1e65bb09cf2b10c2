"""A workspace as the bytes of a tar file. It is unpacked only inside a sandbox, so its links never meet a host path."""

import io
import itertools
import tarfile
import time
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

EMPTY = bytes(2 * tarfile.BLOCKSIZE)
PACK_COMMAND = "chmod -R u+rX /app 2>/dev/null; tar -C /app -cf - --hard-dereference --numeric-owner . 2>/dev/null"
"""Run in a sandbox, it writes the workspace's archive to standard output."""


def read_files(archive: bytes) -> dict[str, bytes]:
    """Return the regular files, by path. Raises ValueError if the archive is damaged."""
    return {member.name: content for member, content in _members(archive) if member.isreg()}


def with_changes(archive: bytes, changes: Mapping[str, bytes | None]) -> bytes:
    """Return the archive with these files written. None deletes a file.

    Raises ValueError for a path outside the workspace, or one that needs a file to be a folder.
    """
    members = {member.name: (member, content) for member, content in _members(archive)}
    for path, content in changes.items():
        if not _is_inside(path):
            raise ValueError(f"{path} is outside the workspace")
        name = str(PurePosixPath(path))
        # A file that is overwritten keeps its mode.
        member, _ = members.pop(name, (tarfile.TarInfo(name), b""))
        if member.isdir():
            raise ValueError(f"{path} is a folder")
        if content is not None:
            member.type = tarfile.REGTYPE
            member.size = len(content)
            member.mtime = int(time.time())
            members[name] = (member, content)

    folders = {str(parent) for name in members for parent in PurePosixPath(name).parents}
    for folder in folders:
        if folder in members and not members[folder][0].isdir():
            raise ValueError(f"{folder} is not a folder")

    written = io.BytesIO()
    with tarfile.open(fileobj=written, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for member, content in members.values():
            tar.addfile(member, io.BytesIO(content))
    return written.getvalue()


def _members(archive: bytes) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Yield each entry with its content, less those that are sparse or outside the workspace."""
    if not archive.endswith(EMPTY):
        raise ValueError("the archive is cut short")
    # Sandboxed code can write the archive itself, so no size or offset in it is trusted.
    max_members = len(archive) // tarfile.BLOCKSIZE
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            for member in itertools.islice(tar, max_members):
                if not _is_inside(member.name) or member.issparse():
                    continue
                member.name = str(PurePosixPath(member.name))
                content = archive[member.offset_data : member.offset_data + member.size] if member.isreg() else b""
                member.size = len(content)
                yield member, content
    except (tarfile.TarError, OverflowError, RecursionError) as error:
        raise ValueError(f"the archive is damaged: {error}") from error


def _is_inside(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return bool(parts) and ".." not in parts and not path.startswith("/")
