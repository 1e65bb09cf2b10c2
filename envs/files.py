"""An environment's virtual files, and the tools that read and edit them."""

from collections.abc import Mapping
from typing import Any

from ninefold.envs.tools import ToolEnvironment, declaration, tool
from ninefold.envs.types import ToolError

MAX_FILES = 200
MAX_FILE_CHARACTERS = 20_000
MAX_PATH_CHARACTERS = 200


class Files:
    """Text files by path, with limits on their number and size."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = dict(texts)

    def read(self, path: str) -> str:
        text = self.texts.get(normalize_path(path))
        if text is None:
            raise ToolError("no such file")
        return text

    def change(self, changes: Mapping[str, str | None]) -> None:
        """Make every change or none. None deletes a file."""
        merged = self.texts | {normalize_path(path): text for path, text in changes.items()}
        texts = {path: text for path, text in merged.items() if text is not None}
        if not all(0 < len(normalize_path(path)) <= MAX_PATH_CHARACTERS and path.isprintable() for path in changes):
            raise ToolError(f"a path has 1 to {MAX_PATH_CHARACTERS} printable characters")
        if any(len(text or "") > MAX_FILE_CHARACTERS for text in changes.values()):
            raise ToolError(f"a file holds at most {MAX_FILE_CHARACTERS} characters")
        if len(texts) > max(MAX_FILES, len(self.texts)):
            raise ToolError(f"a project holds at most {MAX_FILES} files")
        self.texts = texts


class StateFiles(Files):
    """Files that are kept in an `Env`'s `state["files"]`."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        super().__init__(state["files"])

    @property
    def texts(self) -> dict[str, str]:
        texts: dict[str, str] = self._state["files"]
        return texts

    @texts.setter
    def texts(self, texts: dict[str, str]) -> None:
        self._state["files"] = texts


class FileEnvironment(ToolEnvironment):
    """An environment whose work is left in its `files`.

    Solvers act through these two tools. A harness puts file tools of its own style in their place.
    """

    files: Files

    @tool
    def read(self, path: str) -> str:
        """Show a file."""
        return self.files.read(path)

    @tool
    def edit(self, path: str, old: str, new: str) -> str:
        """Replace text that occurs exactly once in a file."""
        self.files.change({path: replace_once(self.files.read(path), old, new)})
        return "Edited."


READ = declaration(FileEnvironment.read)
EDIT = declaration(FileEnvironment.edit)


def normalize_path(path: str) -> str:
    """Return a path without empty or `.` parts. Paths are only keys, and never reach a real file system."""
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def replace_once(text: str, old: str, new: str) -> str:
    """Replace `old`, which must occur exactly once."""
    start = unique_index(text, old)
    return text[:start] + new + text[start + len(old) :]


def unique_index(text: str, old: str) -> int:
    """Return the index of `old`. Raises ToolError unless it occurs exactly once."""
    start = text.find(old)
    if not old or start < 0 or start != text.rfind(old):
        raise ToolError("the text to replace must occur exactly once")
    return start
