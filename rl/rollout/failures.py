"""What a batch's crashed and lost episodes mean for the run: a line in the log, or a stop."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence

from ninefold.core.errors import ServiceLost
from ninefold.data.pictures.text import without_pictures
from ninefold.rl.rollout.types import Rollout, Stop

_WARNINGS_FOR_A_CAUSE = 5
_PROMPT_CHARACTERS = 80
_log = logging.getLogger(__name__)


class FailureMonitor:
    """Logs each batch's failed episodes, and stops the run if they point to an outage."""

    def __init__(self, max_lost: float) -> None:
        self._max_lost = max_lost
        self._warnings: Counter[tuple[str, str]] = Counter()

    def review(self, ended: Sequence[Rollout], earlier: Sequence[Rollout] = ()) -> None:
        """Raises ServiceLost if too many of these episodes say nothing about the policy.

        Where they only top up a batch, their share is of that too: of `earlier`, which has been reviewed.
        """
        lost = [rollout for rollout in ended if rollout.lost]
        crashed = [rollout for rollout in ended if rollout.crashed]
        whole = [*earlier, *ended]
        self._limit(lost, whole, "lost a service")
        # These score 0, but a broken environment or an undeclared outage must not pass for a policy that fails.
        self._limit([r for r in crashed if r.stop is Stop.CRASHED and not r.sampled], whole, "could not start")
        self._limit([r for r in crashed if r.verdict and r.verdict.network_error], whole, "met a network error")
        self._warn(lost, len(ended), "lost a service, and are left out")
        self._warn(crashed, len(ended), "crashed, and score 0")

    def _limit(self, failed: list[Rollout], ended: Sequence[Rollout], what: str) -> None:
        # A task's episodes fail together, and one bad task must not stop a run that would meet it again.
        too_many = self._exceeds(len(failed), len(ended)) and self._exceeds(_tasks(failed), _tasks(ended))
        if failed and (too_many or len(failed) == len(ended)):
            raise ServiceLost(
                f"{len(failed)} of {len(ended)} episodes {what}, which is more than "
                f"rollout.max_lost={self._max_lost:g} allows. {_example(failed[0])}"
            )

    def _exceeds(self, count: int, total: int) -> bool:
        return count > math.ceil(self._max_lost * total)

    def _warn(self, failed: list[Rollout], total: int, what: str) -> None:
        """A cause that keeps coming is left to the metrics, so that it does not bury a new one."""
        examples = {_cause(rollout): rollout for rollout in reversed(failed)}
        for cause, rollout in examples.items():
            self._warnings[cause] += 1
            if self._warnings[cause] <= _WARNINGS_FOR_A_CAUSE:
                count = sum(_cause(other) == cause for other in failed)
                _log.warning("%d of %d episodes %s. %s", count, total, what, _example(rollout))


def _tasks(rollouts: Sequence[Rollout]) -> int:
    return len({rollout.task.key for rollout in rollouts})


def _cause(rollout: Rollout) -> tuple[str, str]:
    """The environment, and the error without the message between its kind and its place."""
    return rollout.task.env, re.sub(r":.*?( \([^()]*, line \d+\))?$", r"\1", rollout.crash or "", flags=re.DOTALL)


def _example(rollout: Rollout) -> str:
    prompt = without_pictures(rollout.task.prompt)
    if len(prompt) > _PROMPT_CHARACTERS:
        # A file's prompts often share their start, or their end.
        prompt = f"{prompt[: _PROMPT_CHARACTERS // 2]} ... {prompt[-_PROMPT_CHARACTERS // 2 :]}"
    return f"On the {rollout.task.env} task {prompt!r}: {rollout.crash}"
