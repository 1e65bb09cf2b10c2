"""Finding the finished stage that a longer one can go on from."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from ninefold.core.disk import read_json, write_atomically
from ninefold.pipeline.cache import fingerprint as fingerprints
from ninefold.pipeline.cache.fingerprint import Fingerprint
from ninefold.pipeline.cache.folders import MANIFEST, MODEL, Artifact, StageFolders, is_weights
from ninefold.pipeline.graph import Growth, Shorter
from ninefold.rl.algorithms.snapshots import snapshot_folder
from ninefold.rl.training import checkpoints

_STEPS = re.compile(r"(pretrain|sft|warmup|mopd|domains\.\w+\.experts\.\w+)\.steps")
_LINEAGE = ".lineage.json"
"""In a stage's folder: its steps, its last weights' digest, and its fingerprint less whatever follows from `steps`."""


def growth_of(steps: int, settings: Fingerprint, free_inputs: frozenset[str] = frozenset()) -> Growth:
    """Return the growth of a stage with these settings, of which only its `steps` may change."""
    return Growth(steps, {key: entry for key, entry in settings.items() if not _STEPS.fullmatch(key)}, free_inputs)


def record(folders: StageFolders, folder: Path, growth: Growth, inputs: Sequence[Artifact]) -> None:
    """Note, in a stage that has just been built, what a longer one has to match."""
    stored = json.loads(fingerprints.to_json(_lineage(growth, inputs)))
    stored |= {"steps": growth.steps, "weights": _digest(folders, _last_weights(folder, growth.steps))}
    write_atomically(folder / _LINEAGE, json.dumps(stored))


def find_shorter(folders: StageFolders, name: str, growth: Growth, inputs: Sequence[Artifact]) -> Shorter | None:
    """Return the run's longest version of a stage that differs only in having fewer steps, and is still whole."""
    lineage = _lineage(growth, inputs)
    found = []
    for folder in folders.folders_of(name, folders.run_dir):
        stored = read_json(folder / _LINEAGE)
        if not (stored and (folder / MANIFEST).exists()) or stored["steps"] >= growth.steps:
            continue
        if not fingerprints.differences(stored, lineage):
            weights = _last_weights(folder.absolute(), stored["steps"])
            found.append((Shorter(folder, stored["steps"], weights), stored["weights"]))
    for shorter, digest in sorted(found, key=lambda pair: -pair[0].steps):
        if _digest(folders, shorter.weights) == digest and checkpoints.has_end(shorter.folder):
            return shorter
    return None


def _lineage(growth: Growth, inputs: Sequence[Artifact]) -> Fingerprint:
    lineage = dict(growth.settings)
    for each in inputs:
        if each.name not in growth.free_inputs:
            lineage |= fingerprints.content_entry(f"its input {each.name}", each.digest)
    return lineage


def _last_weights(stage: Path, steps: int) -> Path:
    """A stage that hands on its best snapshot has its last weights as another."""
    snapshot = snapshot_folder(stage, steps)
    return snapshot if snapshot.is_dir() else stage / MODEL


def _digest(folders: StageFolders, model: Path) -> str:
    return folders.digests.total(path for path in model.glob("*") if is_weights(path.name))
