"""A few tasks of each environment in a run, to try a user's code on and to measure."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.core.user_code.targets import user_code_errors
from ninefold.envs.catalog import can_solve
from ninefold.envs.custom.family import blaming, is_custom
from ninefold.envs.sources import split_of
from ninefold.envs.types import Task, TaskFamily, Tool
from ninefold.envs.validate import VerifierCrashed, is_users_env, record, validate_task
from ninefold.pipeline.datasets import Data, Part

TASKS_TO_TRY = 32
_DRAWS_FOR_BOTH_SIDES = 200
_SLOW_FACTOR = 100
_log = logging.getLogger(__name__)


class Examples(NamedTuple):
    """Some tasks of one family in one part of a domain."""

    family: TaskFamily
    tools: tuple[Tool, ...]
    tasks: list[Task]
    part: Part


def affordable(count: int, slow: bool) -> int:
    return max(1, count // _SLOW_FACTOR) if slow else count


def examples_of(data: Data) -> dict[str, list[Examples]]:
    """By domain: a file's first rows, or some of the hardest generated tasks. A user's code is tried on them."""
    return {name: [each for part in parts for each in _examples(data, part)] for name, parts in data.parts.items()}


def _examples(data: Data, part: Part) -> Iterator[Examples]:
    found: dict[str, list[tuple[str, Task]]] = {}
    for table in part.tables:
        for row, task in table.numbered():
            if len(own := found.setdefault(task.env, [])) < affordable(TASKS_TO_TRY, data.families[task.env].slow):
                own.append((f"{table.source}, row {row}", task))
    if not part.tables:
        with blaming(part.family, f"envs.{part.family.name}"):
            found[part.family.name] = [(f"envs.{part.family.name}", task) for task in _generated(part)]
    for name, tried in found.items():
        family, tasks = data.families[name], [task for _, task in tried]
        if is_custom(family):
            _rehearse(family, tried)
        with blaming(family, tried[-1][0]), contextlib.closing(family.open(tasks[-1])) as env:
            tools = env.tools
        yield Examples(family, tools, tasks, part)


def _generated(part: Part) -> list[Task]:
    family, levels = part.family, [*(part.config.levels or ()), *(part.config.sft_levels or ())]

    def draw(count: int, levels: Sequence[int]) -> Iterator[Task]:
        rng = seeds.stream("examples")
        return (family.generate(rng, level) for level in itertools.islice(itertools.cycle(levels), count))

    tasks = list(draw(affordable(TASKS_TO_TRY, family.slow), [max(levels)]))
    if is_custom(family):
        if tasks != list(draw(len(tasks), [max(levels)])):
            raise InputError(f"envs.{family.name}: generate() must take all its randomness from `rng`")
        for chosen in (part.config.levels or (), part.config.sft_levels or ()):
            sides = (split_of(task.key) for task in draw(_DRAWS_FOR_BOTH_SIDES, chosen))
            first = next(sides)
            if all(side == first for side in sides):
                raise InputError(f"envs.{family.name}: makes too few different tasks to both train and hold out")
        tasks[:0] = draw(len(set(levels)) - 1, sorted(set(levels)))
    return tasks


def _rehearse(family: TaskFamily, tried: list[tuple[str, Task]]) -> None:
    crashes = []
    for where, task in tried:
        with user_code_errors(where):
            if is_users_env(family):
                # First, since `can_solve` may ask for the recording too, and would have it made with no pauses.
                record(family, task, pausing=True)
            try:
                validate_task(family, task, solved=can_solve(family, task), pausing=True)
            except VerifierCrashed as error:
                crashes.append(f"{where}: {error}")
    solved = sum(can_solve(family, task) for _, task in tried) - len(crashes)
    if len(crashes) >= max(solved, 1):
        raise InputError(crashes[0])
    for crash in crashes:
        _log.warning("%s", crash)
    solver = "its solver passes" if solved == len(tried) else f"{solved} have a solution for the cold start"
    pauses = "snapshots restore" if getattr(family, "can_pause", True) else "its episodes will not be paused"
    _log.info("envs.%s, on %d tasks: %s, doing nothing fails, and %s", family.name, len(tried), solver, pauses)
