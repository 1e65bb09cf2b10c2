"""`Env`, the class that a user's environment is built on, and the sessions that run its episodes."""

import json
import pickle
import random
from typing import Any

from ninefold.core.user_code.calls import CallFailed, call_user
from ninefold.envs.custom.methods import call_on_state, copy_of, overrides, run_tool, tools_of
from ninefold.envs.files import FileEnvironment, Files, StateFiles
from ninefold.envs.tools import bound_tools, find_tool, observation_of
from ninefold.envs.types import EARLIER, Call, Environment, Snapshot, Solution, Verdict


class Env:
    """An environment: how its tasks are made, its `@tool` methods, and how an episode is scored.

    A task is a dict with a `prompt`, and an episode's state is another dict. Both hold only what JSON can. One instance
    serves many episodes at once, so whatever changes belongs in `state`. Any method but `solve` may be `async`.
    """

    system_prompt = ""
    """The system message of any task that has no `system` of its own."""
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
        """Make a task, drawing on `rng` alone. Its `prompt` is text or messages. A file of tasks needs none.

        `images` may list Pillow's images or paths. The other methods get them as Pillow's images.
        """
        raise NotImplementedError("it has no generate(), so its tasks must come from a file")

    def start(self, task: dict[str, Any]) -> dict[str, Any]:
        """Return the state that an episode begins in. The agent's last words are added to it as `reply`."""
        return {}

    def user_turn(self, task: dict[str, Any], state: dict[str, Any]) -> str | None:
        """Optional: answer the agent's `state["reply"]` as the user, or return None to end the episode.

        `state["conversation"]` has the messages so far, each with a `role` and a `content`.
        """
        return None

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> float | dict[str, float] | Verdict:
        """Score the final state with any finite number, of which 1 or more passes, or with named parts to add up."""
        raise NotImplementedError("it has no verify()")

    def teardown(self, state: dict[str, Any]) -> None:
        """Optional: release what `start` took, when the episode ends or crashes. Such episodes are never paused."""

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
        return _GuardedSession(self, task, {"reply": ""} | state)


class Session(FileEnvironment):
    """One episode of an `Env` whose code is trusted. It keeps the agent's reply only if `state` has a `reply`."""

    def __init__(self, env: Env, state: dict[str, Any]) -> None:
        self._env = env
        env_class: type = type(env)
        self._env_tools = bound_tools(env_class)
        self.tools = tools_of(env)
        self.files = Files({})
        # An `Env` may have a tool or an attribute of its own by either name.
        self._has_files = type(env).has_files is True
        self._unsaved = type(env).unsaved if isinstance(type(env).unsaved, tuple) else ()
        self._state = self._copy(state)
        if self._has_files:
            self.tools = FileEnvironment.tools + self.tools
            self.files = StateFiles(self._state)

    def call(self, call: Call) -> str:
        if self._has_files and call.name not in self._env_tools:
            return super().call(call)
        return self._run_tool(call)

    def submit(self, reply: str) -> str | None:
        if "reply" in self._state:
            self._state["reply"] = reply
        return None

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

    def __init__(self, env: Env, task: dict[str, Any], state: dict[str, Any]) -> None:
        self._task = task
        self._has_user_turns = overrides(env, Env, "user_turn")
        self._is_open = True
        if self._has_user_turns:
            opening = [*task.get(EARLIER, ()), {"role": "user", "content": task["prompt"]}]
            state = state | {"conversation": opening}
        super().__init__(env, state)

    def submit(self, reply: str) -> str | None:
        state = self._state
        state["reply"] = reply
        if not self._has_user_turns:
            return None
        state["conversation"].append({"role": "assistant", "content": reply})
        message = call_on_state("user_turn()", lambda: self._env.user_turn(self._task, state), state, self._unsaved)
        if not isinstance(message, str | None):
            raise CallFailed(f"user_turn() must return text or None, not {message!r:.40}")
        if message:
            state["conversation"].append({"role": "user", "content": message})
        return message or None

    def close(self) -> None:
        if self._is_open and overrides(self._env, Env, "teardown"):
            self._is_open = False
            call_user("teardown()", lambda: self._env.teardown(self._state))

    def snapshot(self) -> Snapshot:
        try:
            json.dumps(self._saved_state())
        except (TypeError, ValueError) as error:
            raise CallFailed(f"its state does not survive JSON: {error}") from None
        return super().snapshot()

    def _run_tool(self, call: Call) -> str:
        return run_tool(self._env, call.name, self._state, call.arguments, self._unsaved)

    def _copy(self, state: dict[str, Any]) -> dict[str, Any]:
        return copy_of(state, self._unsaved)
