"""`Env`, the class that a user's environment is built on, and the sessions that run its episodes."""

import copy
import json
import pickle
import random
from typing import Any

from ninefold.core.user_code.calls import CallFailed, call_user
from ninefold.envs.custom.methods import run_tool, tools_of
from ninefold.envs.files import FileEnvironment, Files, StateFiles
from ninefold.envs.tools import bound_tools, find_tool, observation_of
from ninefold.envs.types import Call, Environment, Snapshot, Solution, Verdict


class Env:
    """An environment: how its tasks are made, its `@tool` methods, and how an episode is scored.

    A task is a dict with a `prompt`, and an episode's state is another dict. Both hold only what JSON can. One instance
    serves many episodes at once, so whatever changes belongs in `state`.
    """

    max_level = 1
    slow = False
    """Set it if an episode takes a second or more, so that start-up tries only a few."""
    most_open: int | None = None
    """How many episodes an actor may have going at once, if each holds something costly."""
    can_pause = True
    """Whether a partial rollout may pause an episode. Clear it if `state` does not hold all that the episode needs."""
    uses_judge = False
    """Set it on the class to have the judge score a reply whenever `verify` gives a provisional `Verdict`."""
    has_files = False
    """Set it if `state["files"]` maps paths to text. The agent then gets its harness's tools to read and edit them."""
    unsaved: tuple[str, ...] = ()
    """Keys of the state that `start` sets and no tool changes. They are not stored, and `verify` does not get them."""
    words: tuple[str, ...] = ()
    """Names that vary between tasks. A tokenizer trained from scratch keeps each one whole."""

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        """Make a task, drawing on `rng` alone. Not needed if the tasks come from a file."""
        raise NotImplementedError("it has no generate(), so its tasks must come from a file")

    def start(self, task: dict[str, Any]) -> dict[str, Any]:
        """Return the state that an episode begins in. The agent's last words are added to it as `reply`."""
        return {}

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> float | Verdict:
        """Score the final state with any finite number, of which 1 or more passes."""
        raise NotImplementedError("it has no verify()")

    def solve(self, task: dict[str, Any], care: float) -> Solution:
        """Optional: yield each Call, be sent its result, and end with an Answer. This makes the cold start's data.

        `care`, from 0 to 1, is how much optional work to do. At 1 it must pass.
        """
        raise NotImplementedError("it has no solve()")

    def open(self, task: dict[str, Any]) -> Environment:
        """Start an episode. A subclass has no need to override this."""
        state = call_user("start()", lambda: self.start(task))
        if not isinstance(state, dict):
            raise TypeError("start() must return a dict")
        return _GuardedSession(self, {"reply": ""} | state)


class Session(FileEnvironment):
    """One episode of an `Env` whose code is trusted. It keeps the agent's reply only if `state` has a `reply`."""

    def __init__(self, env: Env, state: dict[str, Any]) -> None:
        self._env = env
        env_class: type = type(env)
        self._env_tools = bound_tools(env_class)
        self._state = self._copy(state)
        self.tools = tools_of(env)
        self.files = Files({})
        # An `Env` may have a tool or an attribute of its own by either name.
        self._has_files = type(env).has_files is True
        self._unsaved = type(env).unsaved if isinstance(type(env).unsaved, tuple) else ()
        if self._has_files:
            self.tools = FileEnvironment.tools + self.tools
            self.files = StateFiles(self._state)

    def call(self, call: Call) -> str:
        if self._has_files and call.name not in self._env_tools:
            return super().call(call)
        return self._run_tool(call)

    def submit(self, reply: str) -> None:
        if "reply" in self._state:
            self._state["reply"] = reply

    def snapshot(self) -> Snapshot:
        return self._copy(self._saved_state())

    def restore(self, snapshot: Snapshot) -> None:
        restored = {key: self._state[key] for key in self._unsaved} | self._copy(snapshot)
        # In place, since `files` looks at this dict.
        self._state.clear()
        self._state.update(restored)

    def _saved_state(self) -> dict[str, Any]:
        return {key: value for key, value in self._state.items() if key not in self._unsaved}

    def _run_tool(self, call: Call) -> str:
        method = find_tool(self._env_tools, call.name)
        return observation_of(method(self._env, self._state, **call.arguments))

    def _copy(self, state: dict[str, Any]) -> dict[str, Any]:
        # Several times as fast as deepcopy.
        return dict(pickle.loads(pickle.dumps(state)))


class _GuardedSession(Session):
    """One episode of a user's `Env`. Its tools are run by `run_tool`, and its state may hold anything by mistake."""

    def submit(self, reply: str) -> None:
        self._state["reply"] = reply

    def snapshot(self) -> Snapshot:
        try:
            json.dumps(self._saved_state())
        except (TypeError, ValueError) as error:
            raise CallFailed(f"its state does not survive JSON: {error}") from None
        return super().snapshot()

    def _run_tool(self, call: Call) -> str:
        return run_tool(self._env, call.name, self._state, call.arguments)

    def _copy(self, state: dict[str, Any]) -> dict[str, Any]:
        return copy.deepcopy(state)
