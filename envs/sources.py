"""Where a domain's tasks come from, and the split between training and held-out tasks."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from ninefold.core import seeds
from ninefold.envs.general.answer_format import with_answer_format
from ninefold.envs.types import Task, TaskFamily

Split = Literal["train", "held_out", "validation"]
HELD_OUT_ONE_IN = 5
VALIDATION_ONE_IN = 10
_REPEATS_BEFORE_GIVING_UP = 2000


def split_of(key: str) -> Split:
    """Return the split of the task with this key. No seed or setting can move a held-out task into training."""
    return "held_out" if seeds.derive("split", key) % HELD_OUT_ONE_IN == 0 else "train"


def is_for_validation(key: str) -> bool:
    """Tell whether a training task is one of those that a run sets aside, if it chooses among snapshots."""
    return seeds.derive("validation", key) % VALIDATION_ONE_IN == 0


class Source(Protocol):
    """A stream of tasks."""

    @property
    def families(self) -> Mapping[str, TaskFamily]: ...

    def draw(self, rng: random.Random, split: Split) -> Iterator[Task]:
        """Yield a split's tasks for ever, perhaps with repeats; or nothing, if it has none."""


@dataclass(frozen=True)
class GeneratedSource:
    """Tasks from a family's generator, each at one of `levels`."""

    family: TaskFamily
    levels: Sequence[int]
    answer_format: str = ""
    has_validation: bool = False

    @property
    def families(self) -> Mapping[str, TaskFamily]:
        return {self.family.name: self.family}

    def draw(self, rng: random.Random, split: Split) -> Iterator[Task]:
        misses = 0
        # The checks before a run have found tasks in the other two splits.
        while split != "validation" or misses < _REPEATS_BEFORE_GIVING_UP:
            task = self.family.generate(rng, rng.choice(self.levels))
            misses += 1
            if self._split_of(task) == split:
                misses = 0
                yield with_answer_format(task, self.answer_format)

    def _split_of(self, task: Task) -> Split:
        split = split_of(task.key)
        return "validation" if split == "train" and self.has_validation and is_for_validation(task.key) else split


@dataclass(frozen=True)
class ListedSource:
    """Tasks from lists, in a new random order on each pass."""

    families: Mapping[str, TaskFamily]
    train: Sequence[Task]
    held_out: Sequence[Task] = ()
    usable: Callable[[TaskFamily, Task], bool] = lambda family, task: True
    """Whether to yield a task. It may be slow, so it is asked only as the task is drawn."""
    validation: Sequence[Task] = ()

    def draw(self, rng: random.Random, split: Split) -> Iterator[Task]:
        tasks = {"train": self.train, "held_out": self.held_out, "validation": self.validation}[split]
        drawn = True
        while drawn:
            drawn = False
            for task in rng.sample(tasks, len(tasks)):
                if self.usable(self.families[task.env], task):
                    drawn = True
                    yield task


@dataclass(frozen=True)
class MixedSource:
    """Tasks from several sources, by weight. A source that has none is dropped."""

    sources: Sequence[Source]
    weights: Sequence[float]

    @property
    def families(self) -> Mapping[str, TaskFamily]:
        return {name: family for source in self.sources for name, family in source.families.items()}

    def draw(self, rng: random.Random, split: Split) -> Iterator[Task]:
        streams = [source.draw(rng, split) for source in self.sources]
        weights = list(self.weights)
        while len(streams) > 1:
            (index,) = rng.choices(range(len(streams)), weights)
            task = next(streams[index], None)
            if task:
                yield task
            else:
                del streams[index]
                del weights[index]
        yield from streams[0]


def distinct_tasks(source: Source, rng: random.Random, split: Split, count: int) -> list[Task]:
    """Return `count` different tasks of a split, or as many as the source has."""
    found: dict[str, Task] = {}
    repeats = 0
    for task in source.draw(rng, split):
        repeats = repeats + 1 if task.key in found else 0
        found.setdefault(task.key, task)
        if len(found) == count or repeats > _REPEATS_BEFORE_GIVING_UP:
            break
    return list(found.values())
