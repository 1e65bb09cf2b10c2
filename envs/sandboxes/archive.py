"""A workspace as the bytes of a tar file. It is unpacked only inside a sandbox, so its links never meet a host path."""

import io
import itertools
import tarfile
import time
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

EMPTY = bytes(2 * tarfile.BLOCKSIZE)
PACK = "chmod -R u+rX /app 2>/dev/null; tar -C /app -cf - --hard-dereference --numeric-owner . 2>/dev/null"
"""The shell command that writes one."""


def files(archive: bytes) -> dict[str, bytes]:
    """The regular files. Raises ValueError if the archive is damaged."""
    return {member.name: content for member, content in _members(archive) if member.isreg()}


def changed(archive: bytes, changes: Mapping[str, bytes | None]) -> bytes:
    """None deletes. Raises ValueError for a path outside the workspace, or one that needs a file to be a folder."""
    members = {member.name: (member, content) for member, content in _members(archive)}
    for path, content in changes.items():
        if not _inside(path):
            raise ValueError(f"{path} is outside the workspace")
        member, _ = members.pop(name := str(PurePosixPath(path)), (tarfile.TarInfo(name), b""))
        if member.isdir():
            raise ValueError(f"{path} is a folder")
        if content is not None:
            member.type, member.size, member.mtime = tarfile.REGTYPE, len(content), int(time.time())
            members[name] = member, content
    for folder in {str(parent) for name in members for parent in PurePosixPath(name).parents}:
        if folder in members and not members[folder][0].isdir():
            raise ValueError(f"{folder} is not a folder")
    with tarfile.open(fileobj=(written := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as tar:
        for member, content in members.values():
            tar.addfile(member, io.BytesIO(content))
    return written.getvalue()


def _members(archive: bytes) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    if not archive.endswith(EMPTY):
        raise ValueError("the archive is cut short")
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            # Sandboxed code can write the archive itself, so no size or offset in it is trusted.
            for member in itertools.islice(tar, len(archive) // tarfile.BLOCKSIZE):
                if _inside(member.name) and not member.issparse():
                    member.name = str(PurePosixPath(member.name))
                    content = archive[member.offset_data : member.offset_data + member.size] if member.isreg() else b""
                    member.size = len(content)
                    yield member, content
    except (tarfile.TarError, OverflowError, RecursionError) as error:
        raise ValueError(f"the archive is damaged: {error}") from error


def _inside(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return bool(parts) and ".." not in parts and not path.startswith("/")
