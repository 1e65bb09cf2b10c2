"""The interface of environments: tasks, tools, verdicts, and the two classes that an environment implements."""

import random
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from ninefold.data.pictures.picture import Picture
from ninefold.data.pictures.text import Illustrated, pictures_in
from ninefold.envs.schemas import arguments_of, plain_schema

Snapshot = dict[str, Any]
"""An environment's whole state as JSON-ready data."""
EARLIER = "earlier_messages"
"""The key of a task's data that has the messages before its prompt, each with a `role` and a `content`."""


@dataclass(frozen=True, slots=True)
class Task:
    """One problem of the environment named `env`."""

    env: str
    key: str
    """What makes this problem the same as another. It decides the split and indexes the budget."""
    prompt: str
    data: Mapping[str, Any]
    """For the environment and the verifier. A harness sees only its `system` and `earlier`."""
    level: int = 1

    def __post_init__(self) -> None:
        # The prompt holds the pictures of the other messages too. `data` may not have been checked yet.
        data = self.data if isinstance(self.data, dict) else {}
        pictures = pictures_in(f"{data.get('system', '')}{data.get(EARLIER, '')}{self.prompt}")
        if pictures:
            object.__setattr__(self, "prompt", Illustrated(self.prompt, pictures))

    @property
    def pictures(self) -> tuple[Picture, ...]:
        """The pictures that its messages show, in order."""
        return self.prompt.pictures if isinstance(self.prompt, Illustrated) else ()

    @property
    def system(self) -> str:
        """The task's own system message, which opens the harness's system prompt."""
        text = self.data.get("system")
        return text.strip() if isinstance(text, str) else ""

    @property
    def earlier(self) -> tuple[str, ...]:
        """The conversation before the prompt: a message of the user's, one of the assistant's, and so on."""
        return tuple(message["content"] for message in self.data.get(EARLIER, ()))

    @property
    def full_prompt(self) -> str:
        """All that the task tells the policy: its system message, any earlier messages, and then its prompt."""
        return "\n\n".join([*filter(None, [self.system]), *self.earlier, self.prompt])

    def with_system(self, text: str) -> "Task":
        """Return the task with this system message. Empty text changes nothing."""
        return replace(self, data={**self.data, "system": text}) if text else self


class TaskLists(NamedTuple):
    """The tasks of a family that has its own. With none held out, the others are split as a file's rows are."""

    train: list[Task]
    held_out: list[Task]


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool's declaration, as the agent is shown it. `tools.tool` makes one from a function's signature.

    It is compared by identity, so that a harness can cache what it makes of a set of tools.
    """

    name: str
    description: str
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """A JSON schema for each argument."""
    optional: tuple[str, ...] = ()
    is_users: bool = False
    """A harness gives a user's tool no synonyms, since it cannot know what the words mean there."""

    @classmethod
    def from_mcp(cls, declared: Mapping[str, Any]) -> "Tool":
        """Make a declaration from an entry of MCP's `tools/list`."""
        parameters, optional = arguments_of(plain_schema(declared["inputSchema"]))
        return cls(declared["name"], declared.get("description", ""), parameters, optional, is_users=True)


@dataclass(frozen=True)
class Call:
    """A call of a tool."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    """A solver's final reply, and the thinking that comes before it."""

    text: str
    thinking: str | None = None


@dataclass(frozen=True)
class Verdict:
    """A verifier's score for an episode, with the reason for it."""

    score: float
    reason: str = ""
    correct: bool = False
    """For work that is right and still scores below 1, such as a kernel that is not at the hardware's limit."""
    provisional: bool = False
    """The reply is fit to be judged, and the judge will replace this score. The environment needs `uses_judge`."""
    unreadable: bool = False
    """The reply holds no answer that the verifier could find."""
    crashed: bool = False
    """A tool or the verifier failed on what the policy did, so the score is 0."""
    network_error: bool = False
    """The verifier crashed on a connection, which may be no fault of the policy's."""
    parts: dict[str, float] = field(default_factory=dict, hash=False)
    """Named parts of the score, which are logged apart."""

    @property
    def passed(self) -> bool:
        return self.correct or self.score >= 1


class Unjudgeable(Exception):
    """The verifier cannot tell right from wrong here, so it gives no score, and the episode fails."""


class ToolError(Exception):
    """The agent's mistake. It is shown as an observation and the episode goes on."""


class Environment:
    """The live state of one episode. `tools.ToolEnvironment` adds tools to it."""

    tools: tuple[Tool, ...] = ()

    def call(self, call: Call) -> str:
        """Run a call whose arguments fit the tool's declaration, and return the observation."""
        raise ToolError("this task has no tools")

    def submit(self, reply: str) -> str | None:
        """Receive a reply, and return the user's next message. With None, the reply was the final one.

        Where the reply is the work, it becomes part of the state.
        """
        return None

    def snapshot(self) -> Snapshot:
        """Return a copy of the state, for the verifier or for a paused rollout."""
        raise NotImplementedError

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot, which another instance for the same task may have taken."""
        raise NotImplementedError

    def close(self) -> None:
        """Release whatever the episode holds, such as a sandbox."""


class SingleTurnEnv(Environment):
    """An episode whose whole state is the reply."""

    def __init__(self) -> None:
        self._reply = ""

    def submit(self, reply: str) -> None:
        self._reply = reply

    def snapshot(self) -> Snapshot:
        return {"reply": self._reply}

    def restore(self, snapshot: Snapshot) -> None:
        self._reply = snapshot["reply"]


Solution = Generator[Call | Answer, str, None]
"""A scripted agent: yields an action and is sent the observation. After an Answer, that is the user's message."""


class TaskFamily:
    """One kind of task: its generator, environment, verifier and scripted solver.

    This is all that the rest of Ninefold knows of an environment. A subclass needs `name`, `domain` and the first four
    methods; the rest have defaults. A family is pickled for the rollout workers, and serves many episodes at once.
    """

    name: str
    domain: str
    """The kind of work. A domain's task file may mix the families of one kind."""
    max_level = 1
    words: tuple[str, ...] = ()
    """Names that vary between tasks. A tokenizer trained from scratch keeps each one whole."""

    slow = False
    """Whether an episode starts processes, so that the checks before a run can afford only a few."""
    most_open: int | None = None
    """How many episodes an actor may have open at once. None is any number."""
    can_pause = True
    """Whether a snapshot holds all of an episode, so that a partial rollout may pause it."""
    brings_agent = False
    """Whether its `Environment` is an `OutsideAgent` too, which makes the requests in place of any harness."""
    uses_judge = False
    """Whether `verify` gives provisional verdicts, which the judge replaces."""
    has_user_turns = False
    """Whether `Environment.submit` may go on with the conversation."""
    is_async = False
    """Whether its calls spend their time waiting, so that an actor should make many at once."""

    is_user_code = False
    """Whether its episodes run any of a user's code, whose faults are bad input and whose state may hold secrets."""
    has_user_tools = False
    """Whether its episodes run in a user's `Env`, whose tools may have effects outside the episode."""
    has_user_grader = False
    """Whether a user's verifier or reward function stands in for its own."""

    config: Any = None
    """The dataclass of settings that `generate` depends on. It is part of a stage's fingerprint."""
    fingerprint: Mapping[str, Any] = MappingProxyType({})
    """The arguments and digests of a user's code, by name, for a stage's fingerprint."""

    lists_tasks = False
    """Whether its tasks are those of `listed_tasks`, and are not generated."""
    reads_rows = False
    """Whether `read` makes its tasks from a file's rows. Otherwise a row's columns say what kind of task it is."""
    defers_solving = False
    """Whether solving every row of a file would take too long. `check_data` and `listed_solutions` then stand in."""
    solves_by_quoting = False
    """Whether its solver only writes out one of `listed_solutions`, so that a row can be measured in bytes."""

    def generate(self, rng: random.Random, level: int) -> Task:
        """Make a task, drawing on `rng` alone. Levels run from 1 to `max_level`."""
        raise NotImplementedError

    def open(self, task: Task) -> Environment:
        """Start an episode of the task. The caller closes it."""
        raise NotImplementedError

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        """Score an episode by its final snapshot."""
        raise NotImplementedError

    def solve(self, task: Task, care: float) -> Solution:
        """Play the task by script. `care`, from 0 to 1, is how much optional work to do. At 1 it always passes."""
        raise NotImplementedError

    @property
    def uses_sandbox(self) -> bool:
        """Whether the `sandbox` settings are part of a stage's fingerprint."""
        return self.slow

    def can_solve(self, task: Task | None = None) -> bool:
        """Whether `solve` can do this task; or, given none, any task that the family generates."""
        return True

    def for_demonstrations(self) -> "TaskFamily":
        """Return the family that generates the cold start's tasks. Its tools and its verifier must be this one's.

        It leaves out any cue to when a check matters. The verifier drops the demonstrations that skip a check which
        mattered, so those that were left would show the right policy.
        """
        return self

    def can_be_shown(self, task: Task) -> bool:
        """Whether the solver's episode is fit to be a demonstration in the cold start."""
        return self.can_solve(task) and self.solution_is_worth_imitating(task)

    def solution_is_worth_imitating(self, task: Task) -> bool:
        """Whether the solver's work is worth imitating. It may do no more than get past the verifier."""
        return True

    def has_bare_answer(self, task: Task | None = None) -> bool:
        """Whether the solver only states an answer, with no working; or, given no task, does so in generated ones."""
        return False

    def check_config(self) -> None:
        """Raise InputError unless tasks can be generated and scored with this `config`, on this machine."""

    def listed_tasks(self) -> TaskLists:
        """Return all of its tasks. Only for a family that `lists_tasks`."""
        raise NotImplementedError

    def read(self, row: Mapping[str, Any]) -> Task:
        """Make the task of a file's row. Only for a family that `reads_rows`."""
        raise NotImplementedError

    def check_data(self, task: Task) -> None:
        """Raise ValueError if the task's data is unusable, without running anything. See `defers_solving`."""

    def listed_solutions(self, task: Task) -> list[str]:
        """Return the solutions that the task's data holds, as text. None of them has been tried."""
        return []

    def portable(self, task: Task) -> Task:
        """Return a file's task as it counts in a fingerprint: with nothing that depends on this machine."""
        return task


STRING = {"type": "string"}
