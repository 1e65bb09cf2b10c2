"""What a user might write, with the mistakes that they might make."""

import json
import os
import random
import sys
import threading
import time
from pathlib import Path

from ninefold import Answer, Call, Env, HarnessModule, McpEnv, ServiceLost, Verdict, tool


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
        return {"lax": 1, "strict": 0, "text": "7"}.get(self.fault, state["total"] == task["goal"])

    def solve(self, task, care):
        yield Call("add", {"amount": task["goal"]})
        if self.fault != "silent":
            yield Answer("Done.")


class Greeting(Env):
    """Any reply that is not empty is left to the judge."""

    uses_judge = True

    def __init__(self, fault=None):
        self.fault = fault
        if fault == "undeclared":
            self.uses_judge = False

    def generate(self, rng, level):
        return {"prompt": f"Greet guest {rng.randrange(100)}."}

    def verify(self, task, state):
        return Verdict(0, provisional=bool(state["reply"].strip()) or self.fault == "lax")

    def solve(self, task, care):
        yield Answer("Hello there."[: 5 + int(care * 7)])


def undecided(task, reply):
    return Verdict(0, provisional=bool(reply))


def shouting(task, reply, weight=1.0):
    return weight * (reply == task["prompt"].upper())


ASKED = []


def noting(task, reply):
    ASKED.append(reply)
    return shouting(task, reply)


def exact(task, state):
    return state["reply"] == f"Answer: {task['answer']}"


def moody(task, reply):
    """The prompt says what it does."""
    return MOODS[task["prompt"]]()


def _spin():
    while True:
        pass


def _sleep():
    """On Python 3.11, code under `sys.settrace` stalls until an abandoned thread wakes, so this is brief."""
    time.sleep(3)


def _ignore_the_interruption():
    try:
        _sleep()
    except BaseException:
        return 1


MOODS = {
    "fine": lambda: 1,
    "raises": lambda: 1 / 0,
    "exits": lambda: sys.exit(0),
    "sleeps": _sleep,
    "spins": _spin,
    "ignores": _ignore_the_interruption,
    "nothing": lambda: None,
    "nan": lambda: float("nan"),
    "words": lambda: "1",
    "dies": lambda: os._exit(0),
    # This holds the GIL, and never looks for signals.
    "freezes": lambda: sum(range(10**13)),
}


class Moody(Env):
    def start(self, task):
        return {"mood": task["prompt"], "calls": 0}

    @tool
    def act(self, state):
        """Do what the prompt says."""
        state["calls"] += 1
        state["outcome"] = MOODS[state["mood"]]()

    def verify(self, task, state):
        return state["calls"] == 1


class MoodyModule(HarnessModule):
    def __init__(self, mood):
        self.mood = mood

    def result(self, state, text):
        state["outcome"] = MOODS[self.mood]()
        return text


def lenient(task, reply):
    return float(reply == f"Answer: {task['answer']}")


def touchy(task, reply):
    if not lenient(task, reply):
        raise ValueError(f"cannot read {reply}")
    return 1


OUTAGE = {"from": None, "calls": 0}


def dependent(task, reply):
    """Its service goes down at the call that `OUTAGE` names."""
    OUTAGE["calls"] += 1
    if OUTAGE["from"] is not None and OUTAGE["calls"] >= OUTAGE["from"]:
        raise ServiceLost("the grading service does not answer")
    return len(reply) % 3


def patchy(task, reply, every=10):
    """Exits on one call in `every`."""
    ASKED.append(reply)
    if len(ASKED) % every == 0:
        sys.exit(1)
    return lenient(task, reply)


def scaled(task, reply, wrong, right):
    return right if lenient(task, reply) else wrong


def unbound(task, reply):
    if reply:
        score = 1
    return score


def misspelt(task, reply):
    return reply == task["anwser"]


def batched(task, reply):
    return [0.0]


def lonely(reply):
    return 0.0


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
        command = [sys.executable, Path(__file__).with_name("notes_server.py")]
        super().__init__(command, inspect="dump", replay_safe=True)

    def generate(self, rng, level):
        return {"prompt": "Keep the number.", "number": str(rng.randrange(1000))}

    def prepare(self, task):
        return [Call("keep", {"text": "first"})]

    def verify(self, task, state):
        return json.loads(state["server"]) == ["first", task["number"]]

    def solve(self, task, care):
        yield Call("keep", {"text": task["number"]})
        yield Answer("Kept.")
