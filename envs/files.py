"""An environment's virtual files. One that lists READ and EDIT among its tools keeps them in `files`."""

from collections.abc import Mapping

from ninefold.envs.types import STRING, Call, Environment, Tool, ToolError

MAX_FILES = 200
MAX_FILE_CHARACTERS = 20_000
MAX_PATH_CHARACTERS = 200
# Solvers act through these two. A harness puts file tools of its own style in their place.
READ = Tool("read", "Show a file.", {"path": STRING})
EDIT = Tool("edit", "Replace text that occurs exactly once in a file.", {"path": STRING, "old": STRING, "new": STRING})


class Files:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = dict(texts)

    def read(self, path: str) -> str:
        if (text := self.texts.get(normal(path))) is None:
            raise ToolError("no such file")
        return text

    def change(self, changes: Mapping[str, str | None]) -> None:
        """Make every change or none. None deletes a file."""
        merged = self.texts | {normal(path): text for path, text in changes.items()}
        texts = {path: text for path, text in merged.items() if text is not None}
        if not all(0 < len(normal(path)) <= MAX_PATH_CHARACTERS and path.isprintable() for path in changes):
            raise ToolError(f"a path has 1 to {MAX_PATH_CHARACTERS} printable characters")
        if any(len(text or "") > MAX_FILE_CHARACTERS for text in changes.values()):
            raise ToolError(f"a file holds at most {MAX_FILE_CHARACTERS} characters")
        if len(texts) > max(MAX_FILES, len(self.texts)):
            raise ToolError(f"a project holds at most {MAX_FILES} files")
        self.texts = texts


class Editor(Environment):
    """An environment whose work is left in its files. The tool NAME is its method `_NAME`."""

    files: Files

    def call(self, call: Call) -> str:
        return str(getattr(self, f"_{call.name}")(**call.arguments))

    def submit(self, reply: str) -> None:
        pass

    def _read(self, path: str) -> str:
        return self.files.read(path)

    def _edit(self, path: str, old: str, new: str) -> str:
        self.files.change({path: replace_once(self.files.read(path), old, new)})
        return "Edited."


def normal(path: str) -> str:
    """Paths are keys, and never reach a real file system."""
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def replace_once(text: str, old: str, new: str) -> str:
    start = only_place(text, old)
    return text[:start] + new + text[start + len(old) :]


def only_place(text: str, old: str) -> int:
    start = text.find(old)
    if not old or start < 0 or start != text.rfind(old):
        raise ToolError("the text to replace must occur exactly once")
    return start
