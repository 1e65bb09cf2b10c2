"""A curriculum, which passes over some of the tasks that RL meets, according to their pass rates."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ninefold.core import seeds
from ninefold.core.settings import setting
from ninefold.envs.types import Task
from ninefold.rl.rollout.types import Rollout, passed, scored

_MOST_PASSED_OVER = 1000
"""In a row. A stage's problems may have none of the level that is wanted."""


@dataclass
class CurriculumConfig:
    """Choosing tasks by how often the policy passes them."""

    kind: str = setting("none", choices=("none", "levels", "rows"))
    """`levels` starts generated tasks at their lowest level, and raises it. `rows` favours the tasks that were passed
    sometimes but not always, when they were last drawn."""
    pass_rate: float = setting(0.7, above=0, at_most=1)
    """For `levels`: the level rises once this share of its rollouts pass."""
    groups: int = setting(16, at_least=1)
    """For `levels`: how many of the level's latest groups that share is measured on."""
    least_weight: float = setting(0.2, above=0, at_most=1)
    """How often all the lower levels together, or a task that was always or never passed, are drawn. 1 is as often
    as any other."""


class Curriculum:
    """Filters a stage's streams of tasks. It records each choice, so that a resumed stage can draw the same again."""

    def __init__(self, config: CurriculumConfig, levels: Mapping[str, Sequence[int]], seed: int) -> None:
        """`levels` has those of each environment whose tasks are generated, ascending."""
        self._config = config
        self._levels = levels
        self._seed = seed
        self._draws = 0
        self._passed_over: list[int] = []
        """How many tasks came before the chosen one, for each draw so far."""
        self._ceilings = {env: own[0] for env, own in levels.items()}
        self._recent: dict[str, list[float]] = defaultdict(list)
        """By environment, the pass rates of the latest groups at its ceiling."""
        self._pass_rates: dict[str, float] = {}
        """Of each task's latest group."""

    def chosen(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Yield the tasks of an endless stream that are wanted at the time."""
        while True:
            if self._draws < len(self._passed_over):
                task = next(itertools.islice(tasks, self._passed_over[self._draws], None))
            else:
                task = self._choose(tasks)
            self._draws += 1
            yield task

    def observe(self, group: Sequence[Rollout]) -> None:
        """Take note of a whole group's pass rate."""
        kept = scored(group)
        if not kept:
            return
        task = kept[0].task
        pass_rate = fmean(map(passed, kept))
        if self._config.kind == "rows":
            self._pass_rates[_short_key(task)] = pass_rate
        elif task.level == self._ceilings.get(task.env):
            self._observe_level(task.env, pass_rate)

    def describe(self) -> dict[str, float]:
        """Return the curriculum's metrics."""
        if self._config.kind == "rows":
            return {"curriculum/passed_over": sum(self._passed_over)}
        return {f"curriculum/{env}/level": level for env, level in self._ceilings.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "passed_over": list(self._passed_over),
            "ceilings": dict(self._ceilings),
            "recent": dict(self._recent),
            "pass_rates": dict(self._pass_rates),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passed_over = list(state["passed_over"])
        self._ceilings = dict(state["ceilings"])
        self._recent = defaultdict(list, state["recent"])
        self._pass_rates = dict(state["pass_rates"])

    def _choose(self, tasks: Iterator[Task]) -> Task:
        rng = seeds.stream(self._seed, "curriculum", self._draws)
        passed_over = 0
        task = next(tasks)
        # Only a task of the same environment takes its place, so a mix keeps its weights.
        env = task.env
        while passed_over < _MOST_PASSED_OVER and (task.env != env or rng.random() >= self._weight(task)):
            passed_over += 1
            task = next(tasks)
        self._passed_over.append(passed_over)
        return task

    def _weight(self, task: Task) -> float:
        """Return the chance that a task is taken when its turn comes."""
        least = self._config.least_weight
        if self._config.kind == "rows":
            pass_rate = self._pass_rates.get(_short_key(task), 0.5)
            return max(least, 4 * pass_rate * (1 - pass_rate))
        ceiling = self._ceilings.get(task.env, task.level)
        if task.level < ceiling:
            return least / max(1, self._levels[task.env].index(ceiling))
        return float(task.level == ceiling)

    def _observe_level(self, env: str, pass_rate: float) -> None:
        config = self._config
        recent = [*self._recent[env], pass_rate][-config.groups :]
        higher = [level for level in self._levels[env] if level > self._ceilings[env]]
        if higher and len(recent) == config.groups and fmean(recent) >= config.pass_rate:
            self._ceilings[env] = higher[0]
            recent = []
        self._recent[env] = recent


def _short_key(task: Task) -> str:
    return f"{seeds.derive(task.env, task.key):x}"
