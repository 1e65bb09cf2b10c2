"""The apps' speed on a five-day scenario: the solver's calls replayed, and a snapshot of the last state."""

import json
import random
import time

from benchmarks.sandboxes import median_ms
from ninefold.envs.agents.scenarios.family import DEPARTMENTS, Scenarios
from ninefold.envs.types import Call


def measure(family: Scenarios) -> dict[str, float]:
    """Record the solver's calls on one task, and time them in a new environment."""
    task = family.generate(random.Random(0), family.max_level)
    env = family.open(task)
    solution = family.solve(task, 1.0)
    calls = []
    action = next(solution)
    while isinstance(action, Call):
        calls.append(action)
        action = solution.send(env.call(action))

    env = family.open(task)
    start = time.perf_counter()
    for call in calls:
        env.call(call)
    seconds = time.perf_counter() - start
    verdict = family.verify(task, env.snapshot())
    if verdict.score < 1:
        raise RuntimeError(verdict.reason)
    sizes = {"events": len(task.data["events"]), "calls": len(calls)}
    return sizes | {"calls_per_second": round(len(calls) / seconds), "snapshot_ms": median_ms(env.snapshot)}


if __name__ == "__main__":
    print(json.dumps({name: measure(Scenarios(name)) for name in DEPARTMENTS}))
