"""Resuming a stage that only samples, such as an evaluation."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ninefold.core import formats, interrupts
from ninefold.core.disk import write_atomically
from ninefold.data.pictures.storage import dumps_with_pictures, loads_with_pictures
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.training.checkpoints import FOLDER

_log = logging.getLogger(__name__)


class RolloutCache:
    """Samples in batches, and saves each. A resumed stage asks for the same rollouts, and reads those it finished."""

    def __init__(self, stage: Path, batch_size: int, generate: Generate) -> None:
        self._folder = stage / FOLDER
        self._batch_size = batch_size
        self._generate = generate
        self._calls = itertools.count()

    def generate(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Run rollouts to their end, and return them in the same order."""
        call = next(self._calls)
        results: list[Rollout] = []
        for start, end in self._batch_bounds(len(rollouts)):
            interrupts.check()
            batch = rollouts[start:end]
            path = self._folder / f"batch-{call}-{start}-{len(batch)}.json"
            stored = _read_batch(path)
            if stored is not None:
                results += map(Rollout.with_outcome, batch, stored["rollouts"])
                continue
            finished = self._generate(batch)
            self._folder.mkdir(exist_ok=True)
            # Tasks and harnesses cost nothing to draw again, so only outcomes are kept.
            saved = formats.CHECKPOINT.stamped({"rollouts": [rollout.outcome() for rollout in finished]})
            write_atomically(path, dumps_with_pictures(saved))
            results += finished
            if end < len(rollouts):
                _log.info("Sampled %d of %d episodes.", end, len(rollouts))
        return results

    def _batch_bounds(self, count: int) -> list[tuple[int, int]]:
        # A short tail joins the batch before it. Alone, one broken task would look like a broken environment.
        last_start = max(count - self._batch_size // 2, min(count, 1))
        return list(itertools.pairwise([*range(0, last_start, self._batch_size), count]))


def _read_batch(path: Path) -> dict[str, Any] | None:
    try:
        saved = loads_with_pictures(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        _log.warning("The checkpoint %s is damaged, so its rollouts are sampled again.", path)
        return None
    formats.CHECKPOINT.check(saved, path)
    return saved
