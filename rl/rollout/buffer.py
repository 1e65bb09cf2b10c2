"""The rollouts between sampling and training: groups that were paused, and groups that were sampled a step ahead."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ninefold.core.settings import not_none, setting
from ninefold.rl.rollout.types import Rollout, Stop
from ninefold.rl.rollout.weight_sync import WeightHandle

DrawGroup = Callable[[int, int], list[Rollout]]
"""Makes the next new group, given its number and the step that begins it."""


@dataclass
class PartialConfig:
    """Partial rollouts, which keep a few long episodes from holding up a step."""

    share: float = setting(1.0, above=0, at_most=1)
    """Sampling pauses once this share of the step's trajectories has ended. 1 waits for all."""
    max_staleness: int = setting(2, at_least=0)
    """A group is trained at most this many steps after the one that began it. That includes `placement.lag`, so with
    0 sampling and learning take turns."""

    def allowed_lag(self, lag: int) -> int:
        """Return as much of a run's lag as this stage allows."""
        return min(lag, self.max_staleness)


@dataclass(frozen=True)
class PauseCondition:
    """When an actor may pause its unfinished rollouts.

    `share` of its trajectories must have ended, with all the groups in `due` and at least one that is worth training.
    """

    share: float = 1.0
    due: frozenset[int] = frozenset()

    def watch(self, rollouts: Sequence[Rollout]) -> Callable[[], bool]:
        """Return a function that tells whether the condition is met, as these rollouts advance in place."""
        groups = in_groups([rollout for rollout in rollouts if rollout.stop is None])
        total = sum(map(len, groups))

        def is_met() -> bool:
            running = [rollout.group for group in groups for rollout in group if rollout.stop is None]
            if total - len(running) < self.share * total or not self.due.isdisjoint(running):
                return False
            whole = (group for group in groups if group[0].group not in running)
            return any(rollout.stop is not Stop.LOST for group in whole for rollout in group)

        return is_met if self.share < 1 else lambda: False


class RolloutGenerator(Protocol):
    """What the buffer needs of the rollout manager."""

    @property
    def weights(self) -> WeightHandle: ...

    def generate(self, rollouts: Sequence[Rollout], pause: PauseCondition | None = None) -> list[Rollout]: ...

    def top_up(self, rollouts: Sequence[Rollout], batch: Sequence[Rollout]) -> list[Rollout]: ...

    def generating(
        self, rollouts: Sequence[Rollout], pause: PauseCondition
    ) -> AbstractContextManager[list[Rollout]]: ...


class Refill(NamedTuple):
    """Sampling a new group for each one that has nothing to teach, in up to `rounds` more batches."""

    is_useless: Callable[[Sequence[Rollout]], bool]
    rounds: int


class Observer(Protocol):
    """Something that watches the whole groups, and on whose state the later draws depend."""

    def observe(self, group: Sequence[Rollout]) -> None: ...

    def describe(self) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class RolloutBuffer:
    """The data source of RL and distillation. A step trains on the groups that are whole, and the rest go on later."""

    def __init__(
        self,
        config: PartialConfig,
        generator: RolloutGenerator,
        draw: DrawGroup,
        *,
        prompts: int,
        samples: int,
        steps: int,
        steady: bool = False,
        lag: int = 0,
        refill: Refill | None = None,
        curriculum: Observer | None = None,
    ) -> None:
        """A step samples `prompts` groups of `samples` rollouts, counting those that were paused.

        A `steady` step begins `prompts` groups however many are paused, so its problems are known beforehand.
        With a `lag` of 1, each step's groups are sampled during the step before.
        """
        self._config = config
        self._generator = generator
        self._draw = draw
        self._prompts = prompts
        self._samples = samples
        self._steps = steps
        self._steady = steady
        self._lag = config.allowed_lag(lag)
        self._refill = refill
        self._curriculum = curriculum
        self._drawn = 0
        self._deadlines: dict[int, int] = {}
        """For each group that is not yet whole, the last step that may train it."""
        self.paused: list[Rollout] = []
        self._ready: list[Rollout] | None = None
        """The next step's groups, if they were sampled ahead."""

    def take(self, step: int) -> list[Rollout]:
        """Return the step's whole groups. Unless they were sampled ahead, sample them under the latest weights."""
        if self._ready is None:
            return self._refilled(self._whole_groups(self._generator.generate(*self._work(step))), step)
        # A judge changes verdicts, and a checkpoint of this step may yet be written.
        ready = [copy.copy(rollout) for rollout in self._ready]
        self._ready = None
        return ready

    @contextlib.contextmanager
    def prefetching(self, step: int) -> Iterator[None]:
        """With a lag, sample a step's groups under the present weights while the block runs, and then wait for them."""
        if not self._lag or step == self._steps:
            yield
            return
        with self._generator.generating(*self._work(step)) as rollouts:
            yield
        self._ready = self._refilled(self._whole_groups(rollouts), step)

    def describe(self, taken: Sequence[Rollout]) -> dict[str, float]:
        """Return metrics of what `take` has just given. Staleness is the updates since a token was sampled."""
        latest = self._generator.weights.version
        ages = [latest - version for rollout in taken for segment in rollout.segments for version in segment.versions]
        return {
            "sampled_tokens": sum(rollout.sampled for rollout in taken),
            "groups_trained": len(in_groups(taken)),
            "groups_paused": len(self._deadlines),
            "staleness/mean": sum(ages) / max(1, len(ages)),
            "staleness/max": max(ages, default=0),
            **(self._curriculum.describe() if self._curriculum else {}),
        }

    def state_dict(self) -> dict[str, Any]:
        deadlines = list(self._deadlines.items())
        state = {"drawn": self._drawn, "deadlines": deadlines, "paused": self.paused, "ready": self._ready}
        return state | {"curriculum": self._curriculum.state_dict()} if self._curriculum else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._curriculum:
            self._curriculum.load_state_dict(state["curriculum"])
        # Drawing the same groups again restores the random state behind them.
        while self._drawn < state["drawn"]:
            self._draw(self._drawn, 0)
            self._drawn += 1
        self._deadlines = dict(state["deadlines"])
        self.paused = [Rollout.from_dict(saved) for saved in state["paused"]]
        ready = state.get("ready")
        self._ready = None if ready is None else [Rollout.from_dict(saved) for saved in ready]

    def _work(self, step: int) -> tuple[list[Rollout], PauseCondition]:
        """Return what to sample for a step, with the paused groups first, and when to pause again."""
        rollouts = list(self.paused)
        room = self._prompts * self._samples - sum(rollout.stop is None for rollout in rollouts)
        new_groups = self._prompts if self._steady else room // self._samples
        for _ in range(new_groups):
            # Nothing may be left over when the stage ends.
            self._deadlines[self._drawn] = min(step - self._lag + self._config.max_staleness, self._steps - 1)
            rollouts += self._draw(self._drawn, step)
            self._drawn += 1
        due = frozenset(group for group, deadline in self._deadlines.items() if deadline <= step)
        return rollouts, PauseCondition(self._config.share, due)

    def _whole_groups(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Keep the groups that are unfinished, and return the rest."""
        unfinished = [rollout.group for rollout in rollouts if rollout.stop is None]
        self._deadlines = {group: self._deadlines[group] for group in unfinished}
        self.paused = [rollout for rollout in rollouts if rollout.group in self._deadlines]
        return [rollout for rollout in rollouts if rollout.group not in self._deadlines]

    def _refilled(self, whole: list[Rollout], step: int) -> list[Rollout]:
        """Return a step's whole groups with any that replace the useless ones. Those stay too, for the metrics."""
        latest = whole
        for _ in range(self._refill.rounds if self._refill else 0):
            new = []
            for _ in filter(not_none(self._refill).is_useless, in_groups(latest)):
                new += self._draw(self._drawn, step)
                self._drawn += 1
            if not new:
                break
            latest = self._generator.top_up(new, whole)
            whole = whole + latest
        if self._curriculum:
            for group in in_groups(whole):
                self._curriculum.observe(group)
        return whole


def in_groups(rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
    """Split rollouts into their groups, whose members must be next to one another."""
    return [list(group) for _, group in itertools.groupby(rollouts, lambda rollout: rollout.group)]
