"""What an unfinished stage keeps, so that it can go on. It is all JSON and safetensors: nothing is unpickled."""

import itertools
import json
import logging
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold.core import formats, interrupts
from ninefold.core.disk import PARTIAL, digest_files, flush, remove_matching, write_atomically
from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.rl.rollout.types import Rollout

FOLDER = "checkpoints"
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
    minutes: float = setting(10.0, above=0)
    steps: int | None = setting(None, least=1)
    """Also after every this many steps."""
    keep: int = setting(2, least=1)
    rollouts: int = setting(2048, least=1)
    """A stage that only samples saves after each batch of this many."""


class Checkpoints:
    """Of a stage that trains. Each is written aside and then renamed, so it is whole or absent."""

    def __init__(self, config: CheckpointConfig, stage: Path) -> None:
        self._config, self._folder, self._last = config, stage / FOLDER, time.monotonic()

    def due(self, step: int) -> bool:
        config = self._config
        return time.monotonic() - self._last >= 60 * config.minutes or bool(config.steps and step % config.steps == 0)

    def save(self, step: int, state: dict[str, Any], write: Callable[[Path], None]) -> None:
        """`state` may hold rollouts. `write` adds the learner's files."""
        final = self._folder / f"step-{step:09}"
        partial = self._folder / "partial"
        if final.exists():
            return
        remove_matching(partial, _CHECKPOINT_FILE)
        try:
            partial.mkdir(parents=True, exist_ok=True)
            write(partial)
            (partial / _STATE).write_text(
                json.dumps({"format": formats.CHECKPOINT.version, **state}, default=Rollout.to_dict)
            )
            (partial / _DIGEST).write_text(_digest(partial))
            flush(partial.iterdir())
            partial.rename(final)
            flush([self._folder])
        finally:
            remove_matching(partial, _CHECKPOINT_FILE)
        for old in _newest_first(self._folder)[self._config.keep :]:
            remove_matching(old, _CHECKPOINT_FILE)
        self._last = time.monotonic()

    def latest(self) -> tuple[Path, dict[str, Any]] | None:
        for path in _newest_first(self._folder):
            if _is_whole(path):
                _log.info("Going on from step %d.", int(path.name.removeprefix("step-")))
                return path, _known(json.loads((path / _STATE).read_text()), path)
            # Its weights may be sound, and the only ones, so they stay until the stage has finished.
            aside = path
            while aside.exists():
                aside = aside.with_name(f"{aside.name}.damaged")
            path.rename(aside)
            _log.warning("The checkpoint %s is damaged, so the run goes back to before it.", path)
        return None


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


class RolloutCache:
    """Of a stage that only samples. It asks for the same batches each time, and gets the finished ones from disk."""

    def __init__(self, stage: Path, size: int) -> None:
        self._folder, self._size, self._calls = stage / FOLDER, size, itertools.count()

    def play(self, rollouts: Sequence[Rollout], play: Callable[[Sequence[Rollout]], list[Rollout]]) -> list[Rollout]:
        call, played = next(self._calls), list[Rollout]()
        # A short tail joins the batch before it. Alone, one broken task would look like a broken environment.
        starts = range(0, max(len(rollouts) - self._size // 2, min(len(rollouts), 1)), self._size)
        for start, end in itertools.pairwise([*starts, len(rollouts)]):
            interrupts.check()
            batch = rollouts[start:end]
            path = self._folder / f"batch-{call}-{start}-{len(batch)}.json"
            if (saved := self._read(path)) is None:
                done = play(batch)
                self._folder.mkdir(exist_ok=True)
                # Tasks and harnesses are drawn again for nothing, so only outcomes are kept.
                write_atomically(
                    path, json.dumps({"format": formats.CHECKPOINT.version, "rollouts": [r.outcome() for r in done]})
                )
                played += done
                if end < len(rollouts):
                    _log.info("Sampled %d of %d episodes.", end, len(rollouts))
            else:
                played += map(Rollout.with_outcome, batch, saved)
        return played

    def _read(self, path: Path) -> list[dict[str, Any]] | None:
        try:
            return list(_known(json.loads(path.read_bytes()), path)["rollouts"])
        except FileNotFoundError:
            return None
        except ValueError:
            _log.warning("The checkpoint %s is damaged, so its rollouts are sampled again.", path)
            return None


def _newest_first(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("step-*") if _STEP.fullmatch(path.name)), reverse=True)


def _is_whole(checkpoint: Path) -> bool:
    return (checkpoint / _DIGEST).is_file() and (checkpoint / _DIGEST).read_bytes() == _digest(checkpoint).encode()


def _digest(checkpoint: Path) -> str:
    return digest_files([checkpoint / _STATE, *checkpoint.glob("learner-*.safetensors")])


def _known(saved: dict[str, Any], path: Path) -> dict[str, Any]:
    if saved["format"] > formats.CHECKPOINT.version:
        raise InputError(f"run_dir: {path} was written by a newer version of Ninefold")
    return saved
