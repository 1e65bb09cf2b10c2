"""What a user might write, with the mistakes that they might make."""

import json
import random
import sys
import threading
from pathlib import Path

from ninefold import Answer, Call, Env, HarnessModule, McpEnv, tool


class Tally(Env):
    def __init__(self, fault=None):
        # A lock cannot be pickled.
        self.fault, self.lock = fault, threading.Lock()

    def generate(self, rng, level):
        goal = {"unseeded": random.Random(), "constant": random.Random(0)}.get(self.fault, rng).randrange(1, 99)
        return {"prompt": f"Count to {goal}.", "goal": goal}

    def start(self, task):
        return {"total": 0, "seen": set() if self.fault == "set" else []}

    @tool
    def add(self, state, amount: int, note: str | None = None):
        """Add to the total."""
        state["totl" if self.fault == "typo" else "total"] += amount

    def verify(self, task, state):
        return {"lax": 1, "strict": 0, "large": 7}.get(self.fault, state["total"] == task["goal"])

    def solve(self, task, care):
        yield Call("add", {"amount": task["goal"]})
        if self.fault != "silent":
            yield Answer("Done.")


def shouting(task, reply, weight=1.0):
    return weight * (reply == task["prompt"].upper())


ASKED = []


def noting(task, reply):
    ASKED.append(reply)
    return shouting(task, reply)


def exact(task, state):
    return state["reply"] == f"Answer: {task['answer']}"


class Pedometer(HarnessModule):
    def prompt(self, state, text):
        return f"{text}\nYour calls are counted."

    def result(self, state, text):
        state["calls"] = state.get("calls", 0) + 1
        return text

    @tool
    def steps(self, state):
        """How many calls you have made."""
        return state.get("calls", 0)


class Notes(McpEnv):
    def __init__(self):
        super().__init__([sys.executable, Path(__file__).with_name("notes_server.py")], inspect="dump")

    def generate(self, rng, level):
        return {"prompt": "Keep the number.", "number": str(rng.randrange(1000))}

    def prepare(self, task):
        return [Call("keep", {"text": "first"})]

    def verify(self, task, state):
        return json.loads(state["server"]) == ["first", task["number"]]

    def solve(self, task, care):
        yield Call("keep", {"text": task["number"]})
        yield Answer("Kept.")
