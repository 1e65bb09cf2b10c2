"""Virtual files with tools to read them, edit them and run their visible tests."""

from collections.abc import Mapping, Sequence

from ninefold.envs.files import EDIT, READ, Editor, Files
from ninefold.envs.sandboxes import embedded
from ninefold.envs.types import Snapshot, Tool

Cases = Mapping[str, Sequence[Sequence[int]]]
"""For each function, pairs of input and result. Function `f` lives in `f.py`."""

TOOLS = (READ, EDIT, Tool("run", "Run the visible tests."))


def first_failure(files: Mapping[str, str], cases: Cases) -> str | None:
    for function, pairs in cases.items():
        if f"{function}.py" not in files:
            return f"{function}.py is missing"
        outcome = embedded.apply(files[f"{function}.py"], function, tuple(given for given, _ in pairs))
        if outcome.error:
            return f"{function}.py raised {outcome.error}"
        for (given, expected), got in zip(pairs, outcome.values, strict=True):
            if got != expected:
                return f"{function}.py gives {'no integer' if got is None else got} for {given}"
    return None


class Project(Editor):
    tools: tuple[Tool, ...] = TOOLS

    def __init__(self, files: Mapping[str, str], visible: Cases) -> None:
        self.files, self._visible = Files(files), visible

    def snapshot(self) -> Snapshot:
        return {"files": dict(self.files.texts)}

    def restore(self, snapshot: Snapshot) -> None:
        self.files = Files(snapshot["files"])

    def close(self) -> None:
        pass

    def _run(self) -> str:
        failure = first_failure(self.files.texts, self._visible)
        return f"Failed: {failure}." if failure else "All tests pass."
