"""What the harness's own tools work on."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ninefold.envs.files import READ, Files, normal
from ninefold.envs.types import Environment, Tool, ToolError
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.state import HarnessState


@dataclass(frozen=True)
class ToolContext:
    harness: Harness
    env: Environment
    state: HarnessState
    window: int
    task_system: str = ""
    """The task's own system message."""

    @property
    def files(self) -> Files:
        """The environment's, if it has any."""
        return self.env.files if READ in self.env.tools else Files({})  # type: ignore[attr-defined]

    @property
    def own_files(self) -> Mapping[str, str]:
        """Saved results and skills, which can be read like the environment's files."""
        return ChainMap(self.state.spills, {skill.path: skill.body for skill in self.harness.skills.library})

    def read(self, path: str) -> str:
        text = self.own_files.get(normal(path))
        return self.files.read(path) if text is None else text

    def change(self, changes: Mapping[str, str | None]) -> None:
        if any(normal(path).startswith((".results/", ".skills/")) for path in changes):
            raise ToolError("saved results and skills cannot be changed")
        self.files.change(changes)


HANDLERS: dict[Tool, Callable[..., str]] = {}


def handles(*tools: Tool) -> Callable[[Callable[..., str]], Callable[..., str]]:
    """Marks the function that runs these tools. It takes the desk, then the call's arguments."""

    def register(function: Callable[..., str]) -> Callable[..., str]:
        HANDLERS.update(dict.fromkeys(tools, function))
        return function

    return register
