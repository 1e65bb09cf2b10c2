"""The apps' speed on a five-day scenario: the solver's calls played again, and a snapshot of the last state."""

import json
import random
import time

from benchmarks.sandboxes import milliseconds
from ninefold.envs.agents.scenarios.family import DEPARTMENTS, Scenarios
from ninefold.envs.types import Call


def measure(family: Scenarios) -> dict[str, float]:
    task, calls = family.generate(random.Random(0), family.max_level), []
    env, solution = family.open(task), family.solve(task, 1.0)
    action = next(solution)
    while isinstance(action, Call):
        calls.append(action)
        action = solution.send(env.call(action))
    env, start = family.open(task), time.perf_counter()
    for call in calls:
        env.call(call)
    seconds = time.perf_counter() - start
    if (verdict := family.verify(task, env.snapshot())).score < 1:
        raise RuntimeError(verdict.reason)
    sizes = {"events": len(task.data["events"]), "calls": len(calls)}
    return sizes | {"calls_per_second": round(len(calls) / seconds), "snapshot_ms": milliseconds(env.snapshot)}


if __name__ == "__main__":
    print(json.dumps({name: measure(Scenarios(name)) for name in DEPARTMENTS}))
