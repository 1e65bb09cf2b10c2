"""The stage cache. A stage is built once for each fingerprint, in a folder of its own, and is never overwritten."""

import hashlib
import itertools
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
from ninefold.core.errors import RunError, ServiceLost
from ninefold.pipeline.cache import extension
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
from ninefold.pipeline.cache.forecast import Forecast, StageForecast, State, listed
from ninefold.pipeline.graph import Growth, Shorter, StageGraph
from ninefold.rl.algorithms import snapshots
from ninefold.rl.models.hardware import return_freed_memory
from ninefold.rl.training import checkpoints, rollout_log

SCRATCH = "scratch"
"""A folder in which a build may put what it needs only until it ends."""
_ATTEMPTS = ".attempts.json"
"""The time spent on a stage that was stopped."""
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
    shorter: Shorter | None = None


class StageCache:
    """Builds the stages that a run asks for, unless they are in its folder or in the run that it reuses.

    A finished stage whose weights were pruned still counts, until something has to be built from them.
    """

    def __init__(self, folders: StageFolders, compare_older: Comparison | None = None) -> None:
        self.folders = folders
        self._compare_older = compare_older
        self._graph = StageGraph()
        self._inputs_of_work: set[str] = set()
        """The stages from which something has still to be built."""
        self._positions = itertools.count(1)
        self.shorter: dict[str, Shorter | None] = {}
        """For each stage that `obtain` has been asked for, the one that its build is to go on from."""

    def plan(self, graph: StageGraph) -> Forecast:
        """Work out which of a graph's stages are cached, and which pruned ones are needed again. It writes nothing."""
        self._graph = graph
        # A pruned stage that turns out to be needed makes more work, which may need more pruned stages.
        while True:
            known = len(self._inputs_of_work)
            forecast = self._forecast(graph)
            if len(self._inputs_of_work) == known:
                return forecast

    def obtain(
        self, name: str, fingerprint: Fingerprint, inputs: Sequence[Artifact], build: Callable[[Path], None]
    ) -> Artifact:
        """Return the finished stage with this fingerprint and these inputs. If there is none, `build` makes it.

        It gets a folder with no output, but perhaps an earlier attempt's checkpoints and metrics.
        Its outputs are the `model/` folder and the JSON files that it leaves there.
        """
        fingerprint = _with_inputs(fingerprint, inputs)
        found = self._find(name, fingerprint, inputs)
        self._announce(name, found)
        self.shorter[name] = found.shorter
        if found.finished and self._is_own(found.finished.path):
            stage = self._reuse(found.finished, fingerprint)
        else:
            interrupts.check()
            folder = self._begin(found.unfinished or self._free_folder(name, fingerprint), fingerprint)
            stage = (
                self._copy_from_other_run(found.finished, folder)
                if found.finished
                else self._build(name, folder, inputs, build)
            )
            checkpoints.clear(folder)
        self.folders.digests.save()
        return stage

    def _forecast(self, graph: StageGraph) -> Forecast:
        finished: dict[str, Artifact] = {}
        states = {}
        for stage in graph:
            found = _Found()
            if all(each.name in finished for each in stage.inputs):
                inputs = [finished[each.name] for each in stage.inputs]
                found = self._find(stage.name, _with_inputs(stage.fingerprint, inputs), inputs)
            if found.finished:
                finished[stage.name] = found.finished
            else:
                self._inputs_of_work.update(each.name for each in stage.inputs)
            states[stage.name] = StageForecast(self._state(found), found.reasons)
        return Forecast(graph, states)

    def _state(self, found: _Found) -> State:
        if found.finished:
            return State.CACHED if self._is_own(found.finished.path) else State.COPY
        if found.unfinished:
            return State.RESUME
        if found.shorter:
            return State.EXTEND
        return State.REDO if found.reasons else State.RUN

    def _announce(self, name: str, found: _Found) -> None:
        status = ""
        if found.finished:
            extended_from = found.finished.extended_from
            status = f": already done, as an extension of {extended_from} steps" if extended_from else ": already done"
        elif found.shorter and not found.unfinished:
            status = f": extended, from the {found.shorter.steps} steps that are done"
        elif found.reasons:
            status = f": redone, because {listed(found.reasons)}"
        total = f"/{len(self._graph)}" if self._graph else ""
        _log.info("[%d%s] %s%s", next(self._positions), total, name, status)

    def _find(self, name: str, fingerprint: Fingerprint, inputs: Sequence[Artifact]) -> _Found:
        """Look through the stage's folders, in this run and then in the one that it reuses."""
        found = _Found()
        faults: list[str] = []
        misses: list[list[str]] = []
        for run in self.folders.runs:
            matches = []
            for folder in self.folders.folders_of(name, run):
                if not any(folder.glob("[!.]*")):
                    continue
                differences = self._differences(folder, name, fingerprint, inputs)
                if differences:
                    misses.append(differences)
                    continue
                stage = self.folders.read(folder)
                if stage:
                    matches.append(stage)
                elif (folder / MANIFEST).exists():
                    faults.append(f"files in {folder} are missing or damaged")
                elif self._is_own(folder):
                    found.unfinished = folder
            for stage in sorted(matches, key=lambda stage: -stage.finished):
                fault = self._fault(stage)
                if fault is None:
                    return _Found(stage, found.unfinished)
                faults.append(fault)
        growth = self._growth(name)
        found.shorter = extension.find_shorter(self.folders, name, growth, inputs) if growth else None
        if not (found.unfinished or found.shorter):
            found.reasons = faults[:1] or min(misses, key=len, default=[])
        return found

    def _growth(self, name: str) -> Growth | None:
        stage = self._graph.stages.get(name)
        return stage.growth if stage else None

    def _differences(self, folder: Path, name: str, fingerprint: Fingerprint, inputs: Sequence[Artifact]) -> list[str]:
        stored = read_json(folder / FINGERPRINT)
        if stored:
            formats.FINGERPRINT.check(stored, folder)
            return fingerprints.differences(stored, fingerprint)
        if self._compare_older:
            return self._compare_older(folder, name, fingerprint, inputs)
        return [f"{folder / FINGERPRINT} is missing or damaged"]

    def _fault(self, stage: Artifact) -> str | None:
        """Say why a finished stage cannot serve this run."""
        for place in self.folders.damaged_files(stage):
            path = stage.path / place
            if place in LOGS or (place.startswith(f"{MODEL}/") and not self._needs(stage, path)):
                continue
            if not self.folders.find_copy(stage, place):
                return f"{path} is {'damaged' if path.exists() else 'missing'}, and the run needs it"
        return None

    def _needs(self, stage: Artifact, model_file: Path) -> bool:
        """Tell whether the run needs a file of a stage's model, which is missing or damaged."""
        if stage.name in self._inputs_of_work:
            return True
        if stage.name not in self._graph.products:
            return False
        was_pruned = self._graph.products[stage.name] and not model_file.exists()
        return not was_pruned

    def _is_own(self, folder: Path) -> bool:
        return folder.parent == self.folders.run_dir / STAGES

    def _reuse(self, stage: Artifact, fingerprint: Fingerprint) -> Artifact:
        if not read_json(stage.path / FINGERPRINT):
            self.folders.write_file_list(stage)
            write_atomically(stage.path / FINGERPRINT, fingerprints.to_json(fingerprint))
        faults = self.folders.damaged_files(stage)
        pruned = [place for place in faults if place.startswith(f"{MODEL}/") and not (stage.path / place).exists()]
        self.folders.restore_files(stage, [place for place in faults if place not in pruned])
        if not faults:
            checkpoints.clear(stage.path)
        return stage

    def _free_folder(self, name: str, fingerprint: Fingerprint) -> Path:
        """Name a new folder. A damaged stage, or one made under an earlier default, may have the hash's own name."""
        label = fingerprints.short_hash(fingerprint)
        while True:
            folder = self.folders.run_dir / STAGES / f"{name}-{label}"
            if not any(folder.glob("[!.]*")):
                return folder
            label = hashlib.sha256(label.encode()).hexdigest()[:12]

    def _begin(self, folder: Path, fingerprint: Fingerprint) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / FINGERPRINT, fingerprints.to_json(fingerprint))
        # Nothing tells a killed attempt's outputs from a user's files.
        for path in (folder / MODEL, folder / SCRATCH, *output_files(folder)):
            if path.name != METRICS and os.path.lexists(path):
                _log.warning("%s is in an unfinished stage, so it is moved to %s", path, self.folders.kept.add(path))
        return folder

    def _copy_from_other_run(self, source: Artifact, folder: Path) -> Artifact:
        self.folders.restore_files(replace(source, path=folder), source.files)
        copy_records(source.path, folder)
        return self.folders.finish(source.name, folder, source.files, source.seconds, source.extended_from)

    def _build(self, name: str, folder: Path, inputs: Sequence[Artifact], build: Callable[[Path], None]) -> Artifact:
        for each in inputs:
            self.folders.restore_files(each, each.files)
            lost = [place for place in self.folders.damaged_files(each) if place not in LOGS]
            if lost:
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
        growth = self._growth(name)
        if growth:
            extension.record(self.folders, folder, growth, inputs)
        seconds = time.perf_counter() - start
        shorter = self.shorter[name]
        if shorter:
            seconds += (read_json(shorter.folder / MANIFEST) or {}).get("seconds", 0.0)
        stage = self.folders.finish(
            name, folder, self.folders.outputs(folder), seconds, shorter.steps if shorter else 0
        )
        (folder / _ATTEMPTS).unlink(missing_ok=True)
        return stage


def copy_records(source: Path, target: Path) -> None:
    """Copy one stage's stored rollouts and snapshots to another's folder. No later stage depends on them."""
    for name in (rollout_log.FOLDER, snapshots.FOLDER):
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, copy_function=shutil.copyfile, dirs_exist_ok=True)


def _with_inputs(fingerprint: Fingerprint, inputs: Sequence[Artifact]) -> Fingerprint:
    """An input counts by what it holds, so one that is redone with the same result redoes nothing after it."""
    whole = dict(fingerprint)
    for each in inputs:
        whole |= fingerprints.content_entry(f"its input {each.name}", each.digest)
    return whole
