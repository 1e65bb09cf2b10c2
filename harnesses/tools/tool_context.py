"""The tool context: what the harness's built-in tools work on."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ninefold.envs.files import FileEnvironment, Files, normalize_path
from ninefold.envs.types import Environment, ToolError
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.state import HarnessState


@dataclass(frozen=True)
class ToolContext:
    """One episode's harness, environment and state. Each built-in tool takes it as its first argument."""

    harness: Harness
    env: Environment
    state: HarnessState
    window: int
    """The context length in tokens."""
    task_system: str = ""
    """The task's own system message."""
    earlier: Sequence[str] = ()
    """The conversation before the task's prompt, as `Task.earlier` has it."""

    @property
    def files(self) -> Files:
        """The environment's files, if it has any."""
        return self.env.files if isinstance(self.env, FileEnvironment) else Files({})

    @property
    def harness_files(self) -> Mapping[str, str]:
        """Saved results and skills by path. They can be read like the environment's files, but not changed."""
        return ChainMap(self.state.spills, {skill.path: skill.body for skill in self.harness.skills.library})

    def read(self, path: str) -> str:
        """Read a file of the harness's or the environment's, or raise ToolError."""
        text = self.harness_files.get(normalize_path(path))
        return self.files.read(path) if text is None else text

    def change(self, changes: Mapping[str, str | None]) -> None:
        """Write some of the environment's files, all or none. None deletes a file."""
        if any(normalize_path(path).startswith((".results/", ".skills/")) for path in changes):
            raise ToolError("saved results and skills cannot be changed")
        self.files.change(changes)
