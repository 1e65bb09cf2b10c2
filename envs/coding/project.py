"""Virtual files with tools to read them, edit them and run their visible tests."""

from collections.abc import Mapping, Sequence

from ninefold.envs import sandbox
from ninefold.envs.types import STRING, Call, Snapshot, Tool, ToolError

Cases = Mapping[str, Sequence[Sequence[int]]]
"""For each function, pairs of input and result. Function `f` lives in `f.py`."""

MAX_FILE_CHARACTERS = 20_000
TOOLS = (
    Tool("read", "Show a file.", {"path": STRING}),
    Tool("edit", "Replace text that occurs exactly once in a file.", {"path": STRING, "old": STRING, "new": STRING}),
    Tool("run", "Run the visible tests."),
)


def first_failure(files: Mapping[str, str], cases: Cases) -> str | None:
    for function, pairs in cases.items():
        outcome = sandbox.apply(files[f"{function}.py"], function, tuple(given for given, _ in pairs))
        if outcome.error:
            return f"{function}.py raised {outcome.error}"
        for (given, expected), got in zip(pairs, outcome.values, strict=True):
            if got != expected:
                return f"{function}.py gives {'no integer' if got is None else got} for {given}"
    return None


class Project:
    tools = TOOLS

    def __init__(self, files: Mapping[str, str], visible: Cases) -> None:
        self._files, self._visible = dict(files), visible

    def call(self, call: Call) -> str:
        return str(getattr(self, f"_{call.name}")(**call.arguments))

    def submit(self, reply: str) -> None:
        pass

    def snapshot(self) -> Snapshot:
        return {"files": dict(self._files)}

    def restore(self, snapshot: Snapshot) -> None:
        self._files = dict(snapshot["files"])

    def close(self) -> None:
        pass

    def _read(self, path: str) -> str:
        if path not in self._files:
            raise ToolError("no such file")
        return self._files[path]

    def _edit(self, path: str, old: str, new: str) -> str:
        text = self._read(path)
        if not old or text.count(old) != 1:
            raise ToolError("the text to replace must occur exactly once")
        if len(text) - len(old) + len(new) > MAX_FILE_CHARACTERS:
            raise ToolError(f"a file holds at most {MAX_FILE_CHARACTERS} characters")
        self._files[path] = text.replace(old, new)
        return "Edited."

    def _run(self) -> str:
        failure = first_failure(self._files, self._visible)
        return f"Failed: {failure}." if failure else "All tests pass."
