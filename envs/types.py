"""The vocabulary of environments."""

import random
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

Snapshot = dict[str, Any]
"""An environment's whole state as JSON-ready data."""


@dataclass(frozen=True, slots=True)
class Task:
    env: str
    key: str
    """What makes this problem the same as another. It decides the split and indexes the budget."""
    prompt: str
    data: Mapping[str, Any]
    """For the environment and the verifier. A harness sees only its `system`."""
    level: int = 1

    @property
    def system(self) -> str:
        """The task's own system message, which opens the harness's system prompt."""
        text = self.data.get("system")
        return text.strip() if isinstance(text, str) else ""

    @property
    def full_prompt(self) -> str:
        """All that the task tells the policy: its system message, then its prompt."""
        return f"{self.system}\n\n{self.prompt}" if self.system else self.prompt

    def with_system(self, text: str) -> "Task":
        return replace(self, data={**self.data, "system": text}) if text else self


@dataclass(frozen=True, eq=False)
class Tool:
    """Compared by identity, so that a harness can cache what it makes of a set of tools."""

    name: str
    description: str
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """A JSON schema for each argument."""
    optional: tuple[str, ...] = ()

    @classmethod
    def from_mcp(cls, declared: Mapping[str, Any]) -> "Tool":
        """From an entry of MCP's `tools/list`."""
        schema = declared["inputSchema"]
        parameters = schema.get("properties", {})
        optional = tuple(key for key in parameters if key not in schema.get("required", ()))
        return cls(declared["name"], declared.get("description", ""), parameters, optional)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    text: str
    thinking: str | None = None


@dataclass(frozen=True)
class Verdict:
    score: float
    reason: str = ""
    correct: bool = False
    """For work that is right and still scores below 1, such as a kernel that is not at the hardware's limit."""
    provisional: bool = False
    """The work is admitted, and a judge will replace this score."""
    unreadable: bool = False
    """The reply holds no answer that the verifier could find."""
    crashed: bool = False
    """A tool or the verifier failed on what the policy did, so the score is 0."""
    network_error: bool = False
    """The verifier crashed on a connection, which may be no fault of the policy's."""

    @property
    def passed(self) -> bool:
        return self.correct or self.score >= 1


class Unjudgeable(Exception):
    """The verifier cannot tell right from wrong here, so it gives no score, and the episode fails."""


class ToolError(Exception):
    """The agent's mistake. It is shown as an observation and the episode goes on."""


class Environment(Protocol):
    @property
    def tools(self) -> tuple[Tool, ...]: ...

    def call(self, call: Call) -> str:
        """Run a call whose arguments fit the tool's declaration."""

    def submit(self, reply: str) -> None:
        """Receive the final reply. Where the reply is the work, it becomes part of the state."""

    def snapshot(self) -> Snapshot: ...

    def restore(self, snapshot: Snapshot) -> None: ...

    def close(self) -> None: ...


Solution = Generator[Call | Answer, str, None]
"""A scripted agent: yields an action and is sent the observation."""


class TaskFamily(Protocol):
    """One kind of task: its generator, environment, verifier and scripted solver."""

    name: str
    domain: str
    slow: bool
    """Whether an episode starts processes, so that start-up can afford to try only a few."""
    max_level: int
    words: tuple[str, ...]
    """Names that vary between tasks. A tokenizer trained from scratch keeps each one whole."""

    def generate(self, rng: random.Random, level: int) -> Task: ...

    def open(self, task: Task) -> Environment: ...

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict: ...

    def solve(self, task: Task, care: float) -> Solution:
        """`care`, from 0 to 1, is how much optional work to do. At 1 the solution always passes."""


STRING = {"type": "string"}
