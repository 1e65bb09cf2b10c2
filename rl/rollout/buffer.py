"""Partial rollouts: a step trains on the groups that are whole, and the rest go on under the next step's weights."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ninefold.core.cursor import Cursor
from ninefold.core.settings import setting
from ninefold.rl.rollout.types import Rollout, Stop


@dataclass
class PartialConfig:
    share: float = setting(1.0, above=0, most=1)
    """Sampling pauses once this share of the step's trajectories has ended. 1 waits for all."""
    max_staleness: int = setting(2, least=0)
    """A group is trained at most this many steps after the one that began it."""


@dataclass(frozen=True)
class PauseCondition:
    """When an actor may pause: `share` of its trajectories have ended, and so have `due` and a group worth training."""

    share: float = 1.0
    due: frozenset[int] = frozenset()

    def watch(self, rollouts: Sequence[Rollout]) -> Callable[[], bool]:
        groups = in_groups([rollout for rollout in rollouts if rollout.stop is None])
        total = sum(map(len, groups))

        def met() -> bool:
            left = [rollout.group for group in groups for rollout in group if rollout.stop is None]
            enough = total - len(left) >= self.share * total
            whole = (group for group in groups if group[0].group not in left)
            scored = (rollout.stop is not Stop.LOST for group in whole for rollout in group)
            return enough and self.due.isdisjoint(left) and any(scored)

        return met if self.share < 1 else lambda: False


class RolloutBuffer:
    """The groups that are begun and not yet trained."""

    def __init__(
        self,
        config: PartialConfig,
        prompts: int,
        samples: int,
        steps: int,
        draw: Callable[[int], list[Rollout]],
        sample: Callable[[Sequence[Rollout], PauseCondition], list[Rollout]],
        steady: bool = False,
    ) -> None:
        """`draw` makes a new group, given its number.

        A `steady` step begins `prompts` groups however many are paused, so its problems are known beforehand.
        """
        self._steady = steady
        self._config, self._prompts, self._samples, self._steps = config, prompts, samples, steps
        self._groups, self._sample = Cursor((number, draw(number)) for number in itertools.count()), sample
        self._deadlines: dict[int, int] = {}
        self.paused: list[Rollout] = []

    def collect(self, step: int) -> list[Rollout]:
        """Whole groups. The paused go first, and new groups bring the work back up to prompts x samples."""
        rollouts = list(self.paused)
        room = self._prompts * self._samples - sum(rollout.stop is None for rollout in rollouts)
        new = self._prompts if self._steady else room // self._samples
        for number, group in itertools.islice(self._groups, new):
            rollouts += group
            # Nothing may be left over when the stage ends.
            self._deadlines[number] = min(step + self._config.max_staleness, self._steps - 1)
        due = frozenset(number for number, deadline in self._deadlines.items() if deadline <= step)
        rollouts = self._sample(rollouts, PauseCondition(self._config.share, due))
        self._deadlines = {r.group: self._deadlines[r.group] for r in rollouts if r.stop is None}
        self.paused = [rollout for rollout in rollouts if rollout.group in self._deadlines]
        return [rollout for rollout in rollouts if rollout.group not in self._deadlines]

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._groups.position, "deadlines": list(self._deadlines.items()), "paused": self.paused}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._groups.seek(state["drawn"])
        self._deadlines, self.paused = dict(state["deadlines"]), list(map(Rollout.from_dict, state["paused"]))

    def describe(self, batch: Sequence[Rollout], version: int) -> dict[str, float]:
        """Staleness is how many updates lie between a token's sampling and its training."""
        ages = [version - used for rollout in batch for segment in rollout.segments for used in segment.versions]
        return {
            "groups_trained": len(in_groups(batch)),
            "groups_paused": len(self._deadlines),
            "staleness/mean": sum(ages) / max(1, len(ages)),
            "staleness/max": max(ages, default=0),
        }


def in_groups(rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
    return [list(group) for _, group in itertools.groupby(rollouts, lambda rollout: rollout.group)]
