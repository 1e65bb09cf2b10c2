"""Saving and restoring a training stage's whole state: the learner, the position in the data, and the log."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ninefold.core import interrupts
from ninefold.core.errors import ServiceLost
from ninefold.rl.training.algorithm import DataSource
from ninefold.rl.training.checkpoints import Checkpoints
from ninefold.rl.training.learners.base import Learner
from ninefold.rl.training.tracking import StageLog

_DATA = "course"
"""The key under which checkpoints store the data source's state."""


class Resumption:
    """Lets the training loop be stopped, and go on later with the very same result."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        data: DataSource[Any],
        learner: Learner,
        log: StageLog,
        inherit: Callable[[], tuple[Path, dict[str, Any]]] | None = None,
    ) -> None:
        """`inherit` gives the checkpoint to start from, for a stage that has none of its own."""
        self._checkpoints = checkpoints
        self._data = data
        self._learner = learner
        self._log = log
        self._inherit = inherit
        self._first_step = 0
        self._state: dict[str, Any] = {}
        """At the latest save point."""

    def restore(self) -> int:
        """Load the latest checkpoint, if there is one, and return the step to go on from."""
        latest = self._checkpoints.latest()
        if latest is None and self._inherit:
            latest = self._inherit()
        if latest is None:
            self._log.rewind(0, [])
            return 0
        folder, state = latest
        self._learner.load_state(folder, state["version"])
        self._data.load_state_dict(state[_DATA])
        self._log.rewind(*state["log"])
        self._first_step = int(state["step"])
        return self._first_step

    def save_end(self) -> None:
        """After the last step, write what a longer stage would need beside the weights."""
        state = self._state | {"log": self._log.mark()}
        self._checkpoints.save_end(state, functools.partial(self._learner.start_saving, masters=False))

    @contextlib.contextmanager
    def save_point(self, step: int) -> Iterator[None]:
        """Guard the work before a step's update, which must leave the learner as it is.

        The state on entry is saved in the background if a checkpoint is due. If the work is interrupted or loses a
        service, it is saved before the error is raised.
        """
        self._checkpoints.check()
        learner = self._learner
        state = {"step": step, "version": learner.version, _DATA: self._data.state_dict(), "log": self._log.mark()}
        self._state = state
        if self._first_step < step < learner.steps and self._checkpoints.due(step):
            self._checkpoints.start_saving(step, state, learner.start_saving)
        try:
            interrupts.check()
            yield
        except (interrupts.Interrupted, ServiceLost):
            self._checkpoints.start_saving(step, state, learner.start_saving)
            self._checkpoints.wait()
            raise
