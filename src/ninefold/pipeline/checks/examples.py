"""A few tasks of each environment in a run, to try a user's code on and to measure."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.core.user_code.targets import user_code_errors
from ninefold.envs.custom.family import family_errors
from ninefold.envs.sources import split_of
from ninefold.envs.types import Task, TaskFamily, Tool
from ninefold.envs.validate import VerifierCrashed, record, validate_task
from ninefold.pipeline.datasets import Part, RunData

TASKS_TO_TRY = 32
_DRAWS_FOR_BOTH_SPLITS = 200
_SLOW_FACTOR = 100
_log = logging.getLogger(__name__)


class Examples(NamedTuple):
    """Some tasks of one family in one part of a domain."""

    family: TaskFamily
    tools: tuple[Tool, ...]
    tasks: list[Task]
    part: Part


def affordable_count(count: int, slow: bool) -> int:
    """Return how many of `count` episodes there is time for before a run."""
    return max(1, count // _SLOW_FACTOR) if slow else count


def examples_of(data: RunData) -> dict[str, list[Examples]]:
    """Return, by domain, a file's first rows or some of the hardest generated tasks. A user's code is tried on them."""
    return {name: [each for part in parts for each in _examples(data, part)] for name, parts in data.parts.items()}


def _examples(data: RunData, part: Part) -> Iterator[Examples]:
    for name, placed in _placed_tasks(data, part).items():
        family = data.families[name]
        # The dry run tries an environment's own agent, which no script can stand in for.
        if family.is_user_code and not family.brings_agent:
            _validate(family, placed)
        where, last = placed[-1]
        with family_errors(family, where), contextlib.closing(family.open(last)) as env:
            tools = env.tools
        yield Examples(family, tools, [task for _, task in placed], part)


def _placed_tasks(data: RunData, part: Part) -> dict[str, list[tuple[str, Task]]]:
    """Return some tasks of each family in a part, each with the place that an error in it should name."""
    if not part.tables:
        where = f"envs.{part.family.name}"
        with family_errors(part.family, where):
            return {part.family.name: [(where, task) for task in _generated(part)]}
    by_family: dict[str, list[tuple[str, Task]]] = {}
    for table in part.tables:
        for row, task in table.numbered():
            placed = by_family.setdefault(task.env, [])
            if len(placed) < affordable_count(TASKS_TO_TRY, data.families[task.env].slow):
                placed.append((f"{table.source}, row {row}", task))
    return by_family


def _generated(part: Part) -> list[Task]:
    """Generate tasks of the highest level. A user's generator is checked, and gives one of each lower level too."""
    family = part.family
    rl_levels = part.config.levels or []
    sft_levels = part.config.sft_levels or []
    *lower, highest = sorted({*rl_levels, *sft_levels})

    def draw(count: int, levels: Sequence[int]) -> Iterator[Task]:
        rng = seeds.stream("examples")
        return (family.generate(rng, level) for level in itertools.islice(itertools.cycle(levels), count))

    tasks = list(draw(affordable_count(TASKS_TO_TRY, family.slow), [highest]))
    if not family.is_user_code:
        return tasks
    if tasks != list(draw(len(tasks), [highest])):
        raise InputError(f"envs.{family.name}: generate() must take all its randomness from `rng`")
    for levels in (rl_levels, sft_levels):
        splits = (split_of(task.key) for task in draw(_DRAWS_FOR_BOTH_SPLITS, levels))
        first = next(splits)
        if all(split == first for split in splits):
            raise InputError(f"envs.{family.name}: makes too few different tasks to both train and hold out")
    return [*draw(len(lower), lower), *tasks]


def _validate(family: TaskFamily, placed: list[tuple[str, Task]]) -> None:
    """Validate a user's family on these tasks. Its verifier may crash on some of them, but not on most."""
    crashes = []
    for where, task in placed:
        with user_code_errors(where):
            if family.has_user_tools:
                # First, since `can_solve` may ask for the recording too, and would have it made with no pauses.
                record(family, task, pausing=True)
            try:
                validate_task(family, task, solved=family.can_solve(task), pausing=True)
            except VerifierCrashed as error:
                crashes.append(f"{where}: {error}")
    solved = sum(family.can_solve(task) for _, task in placed) - len(crashes)
    if len(crashes) >= max(solved, 1):
        raise InputError(crashes[0])
    for crash in crashes:
        _log.warning("%s", crash)
    solver = "its solver passes" if solved == len(placed) else f"{solved} have a solution for the cold start"
    pauses = "snapshots restore" if family.can_pause else "its episodes will not be paused"
    _log.info("envs.%s, on %d tasks: %s, doing nothing fails, and %s", family.name, len(placed), solver, pauses)
