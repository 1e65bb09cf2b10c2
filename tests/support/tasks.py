"""Generated tasks, and their solvers at work."""

import json
import os

import pytest

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Answer

GENERATED = [name for name in FAMILIES if name not in ("harbor", "program", "cuda_kernel")]
TINY = ["reasoning", "relay", "repair"]
EMBEDDED = [*TINY, "word_problem", "research", "analysis", "gym", "hr", "legal", "finance", "writing"]


def make_task(env="reasoning", level=1, seed=0):
    return FAMILIES[env].generate(seeds.stream("test", seed), level)


def require(env):
    """Skips where a system package is missing. CI installs them all, so there it fails."""
    try:
        FAMILIES[env].open(make_task(env)).close()
    except InputError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def solved(task, care=1.0, families=FAMILIES, route=None):
    """The environment, after the scripted solver has been through it. `route` makes each call in its place."""
    family = families[task.env]
    env, solution = family.open(task), family.solve(task, care)
    action = next(solution)
    while not isinstance(action, Answer):
        action = solution.send(route(env, action) if route else env.call(action))
    env.submit(action.text)
    return env


def verdict(task, env):
    return FAMILIES[task.env].verify(task, json.loads(json.dumps(env.snapshot())))
