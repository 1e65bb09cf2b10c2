"""The stage cache. A stage is built once for each fingerprint, in a folder of its own, and is never overwritten."""

import copy
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from safetensors import SafetensorError

from ninefold.core import formats, interrupts
from ninefold.core.disk import read_json, write_atomically
from ninefold.core.errors import InputError, RunError, ServiceLost
from ninefold.pipeline.cache import fingerprint as fingerprints
from ninefold.pipeline.cache.fingerprint import Fingerprint
from ninefold.pipeline.cache.folders import (
    FINGERPRINT,
    LOGS,
    MANIFEST,
    METRICS,
    MODEL,
    STAGES,
    Artifact,
    StageFolders,
    output_files,
)
from ninefold.rl.models.hardware import return_freed_memory
from ninefold.rl.training import checkpoints

SCRATCH = "scratch"
"""A folder in which a build may put what it needs only until it ends."""
_ATTEMPTS = ".attempts.json"
"""The time spent on a stage that was stopped."""
_REASONS_SHOWN = 4
_log = logging.getLogger(__name__)

Comparison = Callable[[Path, str, Fingerprint, Sequence[Artifact]], list[str]]
"""Says how a folder that has no stored fingerprint differs from a stage, given its name, fingerprint and inputs."""


@dataclass
class _Found:
    """What the disk has for one stage."""

    finished: Artifact | None = None
    unfinished: Path | None = None
    reasons: list[str] = field(default_factory=list)
    """Why the nearest folder of this stage will not do."""


class StageCache:
    """Builds the stages that a run asks for, unless they are in its folder or in the run that it reuses.

    A finished stage whose weights were pruned still counts, until something has to be built from them.
    """

    def __init__(self, folders: StageFolders, compare_older: Comparison | None = None) -> None:
        self.folders = folders
        self.used: dict[str, Artifact] = {}
        self._compare_older = compare_older
        self._inputs_of_work: set[str] = set()
        self._products: dict[str, bool] = {}
        self._planned: dict[str, bool] | None = None
        self._total = 0

    def plan(self, ask: Callable[[], object]) -> dict[str, bool]:
        """Call `ask`, which asks for every stage, and write nothing.

        Returns the stages that the run folder lacks, each with whether it must be built rather than copied.
        """
        # A pruned stage that turns out to be needed makes more work, which may need more pruned stages.
        while True:
            known = len(self._inputs_of_work) + len(self._products)
            planned = self._planned = {}
            ask()
            self._planned = None
            self._total = len(self.used)
            self.used.clear()
            if known == len(self._inputs_of_work) + len(self._products):
                return planned

    @property
    def is_planning(self) -> bool:
        return self._planned is not None

    def require(self, stage: Artifact, *, may_be_pruned: bool = False) -> None:
        """While planning, mark a stage whose model is handed to the user. It is redone if that is damaged or gone."""
        self._products[stage.name] = may_be_pruned

    def fork(self) -> "StageCache":
        """The same store for another thread, which counts its own stages."""
        other = copy.copy(self)
        other.used = {}
        return other

    def stage(
        self, name: str, fingerprint: Fingerprint, inputs: Sequence[Artifact], build: Callable[[Path], None]
    ) -> Artifact:
        """Return the finished stage with this fingerprint and these inputs. If there is none, `build` makes it.

        It gets a folder with no output, but perhaps an earlier attempt's checkpoints and metrics.
        Its outputs are the `model/` folder and the JSON files that it leaves there.
        """
        fingerprint = dict(fingerprint)
        for each in inputs:
            fingerprint |= fingerprints.content(f"its input {each.name}", each.digest)
        if self._planned is not None:
            self.used[name] = self._foresee(name, fingerprint, inputs, self._planned)
            return self.used[name]
        found = self._find(name, fingerprint, inputs)
        position = f"{len(self.used) + 1}/{self._total}" if self._total else len(self.used) + 1
        _log.info("[%s] %s%s", position, name, self._status(found))
        if found.finished and self._is_own(found.finished.path):
            stage = self._reuse(found.finished, fingerprint)
        else:
            interrupts.check()
            folder = self._begin(found.unfinished or self._free_folder(name, fingerprint), fingerprint)
            stage = self._borrow(found.finished, folder) if found.finished else self._build(name, folder, inputs, build)
            checkpoints.clear(folder)
        self.folders.digests.save()
        self.used[name] = stage
        return stage

    def _foresee(
        self, name: str, fingerprint: Fingerprint, inputs: Sequence[Artifact], planned: dict[str, bool]
    ) -> Artifact:
        awaits_input = any(planned.get(each.name) for each in inputs)
        finished = None if awaits_input else self._find(name, fingerprint, inputs).finished
        if finished:
            if not self._is_own(finished.path):
                planned[name] = False
            return finished
        planned[name] = True
        self._inputs_of_work.update(each.name for each in inputs)
        return Artifact(name, self.folders.run_dir / STAGES / name, {})

    def _find(self, name: str, fingerprint: Fingerprint, inputs: Sequence[Artifact]) -> _Found:
        found = _Found()
        faults: list[str] = []
        misses: list[list[str]] = []
        for run in self.folders.runs:
            matches = []
            for folder in self.folders.named(name, run):
                if not any(folder.glob("[!.]*")):
                    continue
                if differences := self._differences(folder, name, fingerprint, inputs):
                    misses.append(differences)
                elif stage := self.folders.read(folder):
                    matches.append(stage)
                elif (folder / MANIFEST).exists():
                    faults.append(f"files in {folder} are missing or damaged")
                elif self._is_own(folder):
                    found.unfinished = folder
            for stage in sorted(matches, key=lambda stage: -stage.finished):
                if fault := self._fault(stage):
                    faults.append(fault)
                else:
                    return _Found(stage, found.unfinished)
        if not found.unfinished:
            found.reasons = faults[:1] or min(misses, key=len, default=[])
        return found

    def _differences(self, folder: Path, name: str, fingerprint: Fingerprint, inputs: Sequence[Artifact]) -> list[str]:
        if stored := read_json(folder / FINGERPRINT):
            if stored["format"] > formats.FINGERPRINT.version:
                raise InputError(f"run_dir: {folder} was written by a newer version of Ninefold")
            return fingerprints.differences(stored, fingerprint)
        if self._compare_older:
            return self._compare_older(folder, name, fingerprint, inputs)
        return [f"{folder / FINGERPRINT} is missing or damaged"]

    def _fault(self, stage: Artifact) -> str | None:
        """Why a finished stage cannot serve this run."""
        for place in self.folders.faults(stage):
            path = stage.path / place
            if place in LOGS or (place.startswith(f"{MODEL}/") and not self._needs(stage, path)):
                continue
            if not self.folders.copy_of(stage, place):
                return f"{path} is {'damaged' if path.exists() else 'missing'}, and the run needs it"
        return None

    def _needs(self, stage: Artifact, model_file: Path) -> bool:
        if stage.name in self._inputs_of_work:
            return True
        return stage.name in self._products and (model_file.exists() or not self._products[stage.name])

    def _status(self, found: _Found) -> str:
        if found.finished:
            return ": already done"
        if not found.reasons:
            return ""
        hidden = len(found.reasons) - _REASONS_SHOWN
        more = f"; and {hidden} more" if hidden > 0 else ""
        return f": redone, because {'; '.join(found.reasons[:_REASONS_SHOWN])}{more}"

    def _is_own(self, folder: Path) -> bool:
        return folder.parent == self.folders.run_dir / STAGES

    def _reuse(self, stage: Artifact, fingerprint: Fingerprint) -> Artifact:
        if not read_json(stage.path / FINGERPRINT):
            self.folders.list_files(stage)
            write_atomically(stage.path / FINGERPRINT, fingerprints.to_json(fingerprint))
        faults = self.folders.faults(stage)
        pruned = [place for place in faults if place.startswith(f"{MODEL}/") and not (stage.path / place).exists()]
        self.folders.mend(stage, [place for place in faults if place not in pruned])
        if not faults:
            checkpoints.clear(stage.path)
        return stage

    def _free_folder(self, name: str, fingerprint: Fingerprint) -> Path:
        """A damaged stage, or one made under an earlier default, may have the name that the hash gives."""
        label = fingerprints.short_hash(fingerprint)
        while any((folder := self.folders.run_dir / STAGES / f"{name}-{label}").glob("[!.]*")):
            label = hashlib.sha256(label.encode()).hexdigest()[:12]
        return folder

    def _begin(self, folder: Path, fingerprint: Fingerprint) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / FINGERPRINT, fingerprints.to_json(fingerprint))
        # Nothing tells a killed attempt's outputs from a user's files.
        for path in (folder / MODEL, folder / SCRATCH, *output_files(folder)):
            if path.name != METRICS and os.path.lexists(path):
                _log.warning("%s is in an unfinished stage, so it is moved to %s", path, self.folders.kept.add(path))
        return folder

    def _borrow(self, source: Artifact, folder: Path) -> Artifact:
        self.folders.mend(replace(source, path=folder), source.files)
        return self.folders.finish(source.name, folder, source.files, source.seconds)

    def _build(self, name: str, folder: Path, inputs: Sequence[Artifact], build: Callable[[Path], None]) -> Artifact:
        for each in inputs:
            self.folders.mend(each, each.files)
            if lost := [place for place in self.folders.faults(each) if place not in LOGS]:
                raise RunError(f"{each.path / lost[0]} was removed or altered, and {name} needs it")
        return_freed_memory()
        earlier = (read_json(folder / _ATTEMPTS) or {}).get("seconds", 0.0)
        start = time.perf_counter() - earlier
        try:
            build(folder)
        except (interrupts.Interrupted, RunError, ServiceLost):
            write_atomically(folder / _ATTEMPTS, json.dumps({"seconds": time.perf_counter() - start}))
            raise
        except (OSError, SafetensorError):
            # Most likely the disk is full. The half-written model is a moment old, and would keep it so.
            shutil.rmtree(folder / MODEL, ignore_errors=True)
            raise
        finally:
            shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        seconds = time.perf_counter() - start
        stage = self.folders.finish(name, folder, self.folders.outputs(folder), seconds)
        (folder / _ATTEMPTS).unlink(missing_ok=True)
        return stage
