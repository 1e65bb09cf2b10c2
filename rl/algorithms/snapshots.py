"""Snapshots of a stage's weights, and choosing the best of them on validation tasks."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ninefold.core.disk import PARTIAL, fsync_paths
from ninefold.core.errors import ServiceLost
from ninefold.core.settings import setting
from ninefold.rl.algorithms.probe import probe_rollouts
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.rollout.types import scored
from ninefold.rl.training.tracking import StageLog, read_steps

FOLDER = "snapshots"
_SCORE = "validation/score"
_log = logging.getLogger(__name__)


@dataclass
class SnapshotConfig:
    """Copies of the weights from during the stage, as models that can be loaded."""

    every: int | None = setting(None, at_least=1)
    """A snapshot is kept after every this many steps. With null, none is."""
    best: bool = False
    """Whether the stage hands on the snapshot that scores best on validation tasks, and not its last weights. One
    training task in ten is then set aside for validation, in every stage."""
    validation_tasks: int = setting(128, at_least=1)
    """The most of those that each snapshot is scored on, in each domain."""


@dataclass(frozen=True)
class Snapshots:
    """Takes one stage's snapshots, and scores them if the best is wanted."""

    config: SnapshotConfig
    stage: Path
    steps: int
    save: Callable[[Path], None]
    """Writes the present weights in a folder."""
    prompts: PromptBuilder
    cells: Sequence[Cell]
    generate: Generate
    log: StageLog

    def __call__(self, step: int) -> None:
        """Take a snapshot, if one is due after this many steps. The last weights are one only if they may lose."""
        every = self.config.every
        if not every or not (self.config.best if step == self.steps else step and step % every == 0):
            return
        self._write(snapshot_folder(self.stage, step))
        if self.config.best:
            rollouts = probe_rollouts(self.prompts, self.cells, "validation", self.config.validation_tasks)
            kept = scored(self.generate(rollouts))
            if not kept:
                raise ServiceLost("every episode of the validation lost a service")
            self.log.step(step, {_SCORE: fmean(rollout.score for rollout in kept)})

    def best(self, first_step: int) -> Path:
        """Return the best snapshot from `first_step` on. Of equals, it takes the latest."""
        logged = read_steps(self.stage)
        scores = {line["step"]: line[_SCORE] for line in logged if _SCORE in line and line["step"] >= first_step}
        step = max(scores, key=lambda step: (scores[step], step))
        message = "The best snapshot is of step %d, with a validation score of %.3f. The last step has %.3f."
        _log.info(message, step, scores[step], scores[self.steps])
        return snapshot_folder(self.stage, step)

    def _write(self, folder: Path) -> None:
        """A step that is taken again replaces its snapshot."""
        partial = folder.with_name(f".{folder.name}{PARTIAL}")
        shutil.rmtree(partial, ignore_errors=True)
        self.save(partial)
        fsync_paths(partial.iterdir())
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)


def snapshot_folder(stage: Path, step: int) -> Path:
    """Return where a stage keeps its weights after this many steps."""
    return stage / FOLDER / f"step-{step:06}"
