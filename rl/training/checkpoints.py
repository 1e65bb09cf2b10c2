"""Checkpoints on disk, from which an unfinished stage resumes. They are JSON and safetensors, never pickles."""

import functools
import itertools
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold.core import formats
from ninefold.core.background import in_background
from ninefold.core.disk import PARTIAL, digest_files, fsync_paths, remove_matching
from ninefold.core.errors import first_line
from ninefold.core.settings import setting
from ninefold.data.pictures.storage import dumps_with_pictures, loads_with_pictures
from ninefold.rl.rollout.types import Rollout

FOLDER = "checkpoints"
END = "end"
"""The folder of a finished stage's last state. It has no weights, since the stage has saved those."""
_STATE = "state.json"
_DIGEST = "sha256"
_STEP = re.compile(r"step-\d{9}")
_CHECKPOINT = re.compile(r"partial|step-\d{9}(\.damaged)*")
# Only files with these names are ever removed. safetensors writes under `.tmp` and six characters, and then renames.
_CHECKPOINT_FILE = re.compile(r"state\.json|sha256|learner-\d+\.safetensors|\.tmp\w{6}")
_BATCH_FILE = re.compile(rf"\.?batch(-\d+){{3}}\.json({re.escape(PARTIAL)})?")
_log = logging.getLogger(__name__)


@dataclass
class CheckpointConfig:
    """How often an unfinished stage is saved. It is also saved on Ctrl-C or SIGTERM."""

    minutes: float = setting(10.0, above=0)
    """A stage that trains saves a checkpoint after this many minutes."""
    steps: int | None = setting(None, at_least=1)
    """It also saves after every this many steps. With null, only the time counts."""
    keep: int = setting(2, at_least=1)
    """How many of a stage's latest checkpoints are kept."""
    rollouts: int = setting(2048, at_least=1)
    """A stage that only samples saves after each batch of this many rollouts."""
    extendable: bool = True
    """Whether a finished stage keeps its optimiser's state, so that raising its `steps` goes on from where it ended."""


class Checkpoints:
    """Writes and finds a training stage's checkpoints. Each is written aside and renamed, so it is whole or absent.

    They are written in the background, one at a time. Leaving a `with` block waits for the last.
    """

    def __init__(self, config: CheckpointConfig, stage: Path) -> None:
        self._config = config
        self._folder = stage / FOLDER
        self._last = time.monotonic()
        self._writing: Future[None] | None = None

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.wait()
        # That is a second Ctrl-C, which does not wait.
        elif not isinstance(error, KeyboardInterrupt):
            try:
                self.wait()
            except Exception as failure:
                _log.warning("The last checkpoint could not be written: %s", first_line(failure))

    def due(self, step: int) -> bool:
        """Tell whether enough time or steps have passed for another checkpoint."""
        config = self._config
        if config.steps and step % config.steps == 0:
            return True
        return time.monotonic() - self._last >= 60 * config.minutes

    def start_saving(self, step: int, state: dict[str, Any], start_writing: Callable[[Path], Future[None]]) -> None:
        """Start writing a checkpoint, once the one before is written. `start_writing` adds the learner's files.

        `state` may hold rollouts. It is serialised later, so it must not change.
        """
        self._start(self._folder / f"step-{step:09}", state, start_writing)

    def save_end(self, state: dict[str, Any], start_writing: Callable[[Path], Future[None]]) -> None:
        """Write the state in which the stage ends, which outlasts its checkpoints."""
        remove_end(self._folder.parent)
        self._start(self._folder.parent / END, state, start_writing)
        self.wait()

    def _start(self, final: Path, state: dict[str, Any], start_writing: Callable[[Path], Future[None]]) -> None:
        self.wait()
        partial = self._folder / "partial"
        if final.exists():
            return
        remove_matching(partial, _CHECKPOINT_FILE)
        partial.mkdir(parents=True, exist_ok=True)
        self._last = time.monotonic()
        self._writing = in_background(functools.partial(self._finish, partial, final, state, start_writing(partial)))

    def check(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that is under way."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Wait until nothing is being written. Raises the error of a write that failed."""
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def latest(self) -> tuple[Path, dict[str, Any]] | None:
        """Return the newest undamaged checkpoint's folder and state, if there is one."""
        self.wait()
        for path in _newest_first(self._folder):
            if _is_whole(path):
                _log.info("Going on from step %d.", int(path.name.removeprefix("step-")))
                return path, read_state(path)
            # Its weights may be sound, and the only ones, so they stay until the stage has finished.
            aside = path
            while aside.exists():
                aside = aside.with_name(f"{aside.name}.damaged")
            path.rename(aside)
            _log.warning("The checkpoint %s is damaged, so the run goes back to before it.", path)
        return None

    def _finish(self, partial: Path, final: Path, state: dict[str, Any], learner_files: Future[None]) -> None:
        """Complete a checkpoint, and remove the oldest."""
        try:
            learner_files.result()
            (partial / _STATE).write_text(dumps_with_pictures(formats.CHECKPOINT.stamped(state), Rollout.to_dict))
            (partial / _DIGEST).write_text(_digest(partial))
            fsync_paths(partial.iterdir())
            partial.rename(final)
            fsync_paths([self._folder])
        finally:
            remove_matching(partial, _CHECKPOINT_FILE)
        for old in _newest_first(self._folder)[self._config.keep :]:
            remove_matching(old, _CHECKPOINT_FILE)
        self._last = time.monotonic()


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Read all of a checkpoint but the learner's part."""
    state = loads_with_pictures((checkpoint / _STATE).read_text())
    formats.CHECKPOINT.check(state, checkpoint)
    return state


def has_end(stage: Path) -> bool:
    """Tell whether a stage has the whole of what `save_end` wrote."""
    return _is_whole(stage / END)


def remove_end(stage: Path) -> int:
    """Remove what `save_end` wrote. Returns the bytes freed."""
    return remove_matching(stage / END, _CHECKPOINT_FILE)


def clear(stage: Path) -> int:
    """Remove what a stage saved in order to resume, now that it has finished. Returns the bytes freed."""
    folder = stage / FOLDER
    checkpoints = [path for path in folder.glob("*") if _CHECKPOINT.fullmatch(path.name)]
    return sum(remove_matching(path, _CHECKPOINT_FILE) for path in checkpoints) + remove_matching(folder, _BATCH_FILE)


def keep_only_latest(stage: Path) -> int:
    """Remove the checkpoints before an unfinished stage's latest whole one. Returns the bytes freed."""
    steps = _newest_first(stage / FOLDER)
    older = list(itertools.dropwhile(lambda path: not _is_whole(path), steps))[1:]
    return sum(remove_matching(path, _CHECKPOINT_FILE) for path in (*older, stage / FOLDER / "partial"))


def _newest_first(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("step-*") if _STEP.fullmatch(path.name)), reverse=True)


def _is_whole(checkpoint: Path) -> bool:
    return (checkpoint / _DIGEST).is_file() and (checkpoint / _DIGEST).read_bytes() == _digest(checkpoint).encode()


def _digest(checkpoint: Path) -> str:
    return digest_files([checkpoint / _STATE, *checkpoint.glob("learner-*.safetensors")])
