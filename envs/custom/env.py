"""The class that a user's environment is built on."""

import copy
import json
import random
from typing import Any

from ninefold.core.user_code.calls import CallFailed, call_user
from ninefold.envs.custom.methods import run_tool, tools_of
from ninefold.envs.types import Call, Environment, Snapshot, Solution, Verdict


class Env:
    """A task is a dict with a `prompt`, and an episode's state is another. Both hold only what JSON can.

    One instance serves many episodes at once, so whatever changes belongs in `state`.
    """

    max_level = 1
    slow = False
    """Set it if an episode takes a second or more, so that start-up tries only a few."""
    most_open: int | None = None
    """How many episodes an actor may have going at once, if each holds something costly."""
    can_pause = True
    """Whether a partial rollout may pause an episode. Clear it if `state` does not hold all that the episode needs."""
    uses_judge = False
    """Set it to have the judge score a reply whenever `verify` returns `Verdict(1, provisional=True)`."""
    words: tuple[str, ...] = ()
    """Names that vary between tasks. A tokenizer trained from scratch keeps each one whole."""

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        """A task, drawn with `rng` alone. Not needed if the tasks come from a file."""
        raise NotImplementedError("it has no generate(), so its tasks must come from a file")

    def start(self, task: dict[str, Any]) -> dict[str, Any]:
        """The state that an episode begins in. The agent's last words are added to it as `reply`."""
        return {}

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> float | Verdict:
        """The final state's score: any finite number, of which 1 or more passes."""
        raise NotImplementedError("it has no verify()")

    def solve(self, task: dict[str, Any], care: float) -> Solution:
        """Optional: yields each Call, is sent its result, and ends with an Answer. It makes the cold start's data.

        `care`, from 0 to 1, is how much optional work to do. At 1 it must pass.
        """
        raise NotImplementedError("it has no solve()")

    def open(self, task: dict[str, Any]) -> Environment:
        return _Session(self, call_user("start()", lambda: self.start(task)))


class _Session(Environment):
    def __init__(self, env: Env, state: dict[str, Any]) -> None:
        if not isinstance(state, dict):
            raise TypeError("start() must return a dict")
        self.tools = tools_of(env)
        self._env, self._state = env, {"reply": ""} | copy.deepcopy(state)

    def call(self, call: Call) -> str:
        return run_tool(self._env, call.name, self._state, call.arguments)

    def submit(self, reply: str) -> None:
        self._state["reply"] = reply

    def snapshot(self) -> Snapshot:
        try:
            json.dumps(self._state)
        except (TypeError, ValueError) as error:
            raise CallFailed(f"its state does not survive JSON: {error}") from None
        return copy.deepcopy(self._state)

    def restore(self, snapshot: Snapshot) -> None:
        self._state = copy.deepcopy(snapshot)

    def close(self) -> None:
        pass
