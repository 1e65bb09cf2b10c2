"""An environment with a simulated user: a guest who tells the size of the party and the hour only when asked.

ninefold run --config-dir examples experiment=booking

The guest follows a script. To have a model play the guest, add `+envs.booking.model=NAME`, and perhaps its `url`.
"""

import random
import re
from collections.abc import Generator
from typing import Any

from ninefold import Answer, Env, SimulatedUser

_MOST_REPLIES = 4


class Booking(Env):
    """The agent has to ask for both facts, and then confirm them."""

    system_prompt = "You take bookings. Ask for what you need, and end with: Booked for PEOPLE at HOUR."

    def __init__(self, model: str | None = None, url: str | None = None) -> None:
        self._guest = SimulatedUser(model, url, max_tokens=32) if model else None

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        prompt = [
            {"role": "user", "content": f"Hello, this is room {rng.randrange(100)}."},
            {"role": "assistant", "content": "Good evening."},
            {"role": "user", "content": "I would like a table."},
        ]
        return {"prompt": prompt, "people": rng.randint(1, 9), "hour": rng.randint(1, 9)}

    def user_turn(self, task: dict[str, Any], state: dict[str, Any]) -> str | None:
        replies = sum(message["role"] == "assistant" for message in state["conversation"])
        if state["reply"].startswith("Booked") or replies > _MOST_REPLIES:
            return None
        if self._guest:
            wishes = f"You want a table for {task['people']} at {task['hour']}. Answer only what you are asked."
            return self._guest.respond(wishes, state["conversation"])
        if "many" in state["reply"]:
            return f"We are {task['people']}."
        return f"At {task['hour']}." if "When" in state["reply"] else "Sorry?"

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> dict[str, float]:
        booked = re.fullmatch(r"Booked for (\d) at (\d)\.", state["reply"])
        people, hour = map(int, booked.groups()) if booked else (0, 0)
        return {"people": 0.5 * (people == task["people"]), "hour": 0.5 * (hour == task["hour"])}

    def solve(self, task: dict[str, Any], care: float) -> Generator[Answer, str, None]:
        yield Answer("For how many?")
        yield Answer("When?")
        yield Answer(f"Booked for {task['people']} at {task['hour']}.")
