"""An environment of your own: turn a dial to a code that only a tool reveals.

ninefold check --config-dir examples experiment=lock
ninefold run --config-dir examples experiment=lock
"""

import random
from collections.abc import Generator
from typing import Any

from ninefold import Answer, Call, Env, ToolError, tool


class Lock(Env):
    """Level n has a code of n digits."""

    max_level = 3

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        return {"prompt": f"Open locker {rng.randrange(100)}.", "code": [rng.randrange(10) for _ in range(level)]}

    def start(self, task: dict[str, Any]) -> dict[str, Any]:
        return {"code": task["code"], "dialled": []}

    @tool
    def peek(self, state: dict[str, Any]) -> str:
        """Read the code."""
        return " ".join(map(str, state["code"]))

    @tool
    def dial(self, state: dict[str, Any], digit: int) -> str:
        """Dial the next digit."""
        if not 0 <= digit <= 9:
            raise ToolError("the dial goes from 0 to 9")
        state["dialled"].append(digit)
        return "Click."

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> float:
        return state["dialled"] == task["code"]

    def solve(self, task: dict[str, Any], care: float) -> Generator[Call | Answer, str, None]:
        code = yield Call("peek")
        for digit in code.split():
            yield Call("dial", {"digit": int(digit)})
        yield Answer("It is open.")
