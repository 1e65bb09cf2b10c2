"""Partial rollouts: a step trains on the groups that are whole, and the rest go on under the next step's weights."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ninefold.core.settings import setting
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
    """A group is trained at most this many steps after the one that began it."""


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


class RolloutBuffer:
    """The data source of RL and distillation. It samples groups, and holds those that are paused between steps."""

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
    ) -> None:
        """A step samples `prompts` groups of `samples` rollouts, counting those that were paused.

        A `steady` step begins `prompts` groups however many are paused, so its problems are known beforehand.
        """
        self._config = config
        self._generator = generator
        self._draw = draw
        self._prompts = prompts
        self._samples = samples
        self._steps = steps
        self._steady = steady
        self._drawn = 0
        self._deadlines: dict[int, int] = {}
        """For each group that is not yet trained, the last step that may train it."""
        self.paused: list[Rollout] = []

    def take(self, step: int) -> list[Rollout]:
        """Sample under the latest weights, and return the groups that are whole. Paused groups are resumed first."""
        rollouts = list(self.paused)
        room = self._prompts * self._samples - sum(rollout.stop is None for rollout in rollouts)
        new_groups = self._prompts if self._steady else room // self._samples
        for _ in range(new_groups):
            # Nothing may be left over when the stage ends.
            self._deadlines[self._drawn] = min(step + self._config.max_staleness, self._steps - 1)
            rollouts += self._draw(self._drawn, step)
            self._drawn += 1

        due = frozenset(group for group, deadline in self._deadlines.items() if deadline <= step)
        rollouts = self._generator.generate(rollouts, PauseCondition(self._config.share, due))
        unfinished = [rollout.group for rollout in rollouts if rollout.stop is None]
        self._deadlines = {group: self._deadlines[group] for group in unfinished}
        self.paused = [rollout for rollout in rollouts if rollout.group in self._deadlines]
        return [rollout for rollout in rollouts if rollout.group not in self._deadlines]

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
        }

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "deadlines": list(self._deadlines.items()), "paused": self.paused}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Drawing the same groups again restores the random state behind them.
        while self._drawn < state["drawn"]:
            self._draw(self._drawn, 0)
            self._drawn += 1
        self._deadlines = dict(state["deadlines"])
        self.paused = [Rollout.from_dict(saved) for saved in state["paused"]]


def in_groups(rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
    """Split rollouts into their groups, whose members must be next to one another."""
    return [list(group) for _, group in itertools.groupby(rollouts, lambda rollout: rollout.group)]
