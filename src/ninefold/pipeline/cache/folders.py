"""Finished stages on disk: which files each should have, whether it has them, and where else a copy is."""

import glob
import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ninefold.core import formats
from ninefold.core.disk import KEPT, Digests, Kept, copy_beside, flush, read_json, write_atomically
from ninefold.core.errors import InputError

STAGES = "stages"
MANIFEST = "stage.json"
"""Written last, so it is what says that a stage has finished."""
FINGERPRINT = "fingerprint.json"
FILES = "files.json"
MODEL = "model"
METRICS = "metrics.jsonl"
LOGS = (METRICS, "samples.jsonl")
"""A stage holds good without these."""
MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|efforts)\.json|chat_template\.jinja|merges\.txt|tokenizer\.model"
)
"""The files that a model is loaded from."""
_OUTPUT_FILE = re.compile(r"(trajectories|samples)\.jsonl|(cost|budgets|exams)\.json")
_log = logging.getLogger(__name__)


class File(NamedTuple):
    size: int
    sha256: str


@dataclass(frozen=True)
class Artifact:
    """A finished stage."""

    name: str
    path: Path
    files: Mapping[str, File]
    """By their places in the folder, as the stage wrote them."""
    seconds: float = 0.0
    finished: float = 0.0
    """When, in seconds since 1970."""

    @property
    def digest(self) -> str:
        """Of the files that later stages read."""
        read = sorted((place, file.sha256) for place, file in self.files.items() if place not in (*LOGS, "cost.json"))
        return hashlib.sha256(json.dumps(read).encode()).hexdigest()

    @property
    def whole_digest(self) -> str:
        """Of every output, which is what the manifest records."""
        places = sorted((place for place in self.files if place != METRICS), key=Path)
        return hashlib.sha256(b"".join(bytes.fromhex(self.files[place].sha256) for place in places)).hexdigest()

    @property
    def model_files(self) -> dict[str, File]:
        """By their places in `model/`."""
        prefix = f"{MODEL}/"
        return {place.removeprefix(prefix): file for place, file in self.files.items() if place.startswith(prefix)}


class StageFolders:
    """A run's stage folders. `reuse` is another run, which is only ever read."""

    def __init__(self, run_dir: Path, reuse: Path | None = None) -> None:
        self.run_dir = run_dir
        self.runs = [run_dir, reuse] if reuse else [run_dir]
        self.digests = Digests(run_dir / STAGES / "digests.json")
        self.kept = Kept(run_dir)
        self._mending = threading.Lock()

    def named(self, name: str, run: Path) -> list[Path]:
        """Every folder of a stage, finished or not."""
        return sorted((run / STAGES).glob(f"{name}-{'[0-9a-f]' * 12}/"))

    def finished(self) -> list[Artifact]:
        return [stage for folder in self.named("*", self.run_dir) if (stage := self.read(folder))]

    def read(self, folder: Path) -> Artifact | None:
        """None if the stage is unfinished, or too damaged to tell what it wrote."""
        manifest = read_json(folder / MANIFEST) or {}
        if manifest.get("format", formats.STAGE.version) > formats.STAGE.version:
            raise InputError(f"run_dir: {folder} was written by a newer version of Ninefold")
        if not {"name", "digest", "seconds"} <= manifest.keys():
            return None
        for files in self._file_lists(folder):
            stage = Artifact(manifest["name"], folder, files, manifest["seconds"], manifest.get("finished", 0.0))
            if stage.whole_digest == manifest["digest"]:
                return stage
        return None

    def _file_lists(self, folder: Path) -> Iterable[dict[str, File]]:
        """The stored list. Failing that, what is there now, with and then without files that a user may have added."""
        if stored := read_json(folder / FILES):
            yield {place: File(*file) for place, file in stored.get("files", {}).items()}
        files = self.outputs(folder)
        yield files
        usual = (MODEL_FILE, _OUTPUT_FILE, re.compile(METRICS))
        yield {place: file for place, file in files.items() if any(each.fullmatch(Path(place).name) for each in usual)}

    def outputs(self, folder: Path) -> dict[str, File]:
        """What a stage's folder holds now: `model/`, and JSON files."""
        paths = [*output_files(folder), *(folder / MODEL).rglob("[!.]*")]
        return {path.relative_to(folder).as_posix(): self.describe(path) for path in paths if path.is_file()}

    def describe(self, path: Path) -> File:
        return File(path.stat().st_size, self.digests.of(path))

    def holds(self, path: Path, file: File) -> bool:
        return path.is_file() and path.stat().st_size == file.size and self.digests.of(path) == file.sha256

    def finish(self, name: str, folder: Path, files: Mapping[str, File], seconds: float) -> Artifact:
        """Record that a stage is whole."""
        stage = Artifact(name, folder, files, seconds, time.time())
        paths = [folder / place for place in files if (folder / place).exists()]
        flush({*paths, *(path.parent for path in paths)})
        self.list_files(stage)
        facts = {"name": name, "digest": stage.whole_digest, "seconds": seconds, "finished": stage.finished}
        write_atomically(folder / MANIFEST, json.dumps({"format": formats.STAGE.version, **facts}, indent=1))
        flush([folder])
        return stage

    def list_files(self, stage: Artifact) -> None:
        write_atomically(stage.path / FILES, json.dumps({"format": formats.STAGE.version, "files": stage.files}))

    def faults(self, stage: Artifact) -> list[str]:
        """The places whose files are missing, or are not as the stage wrote them."""
        return [place for place, file in stage.files.items() if not self.holds(stage.path / place, file)]

    def copy_of(self, stage: Artifact, place: str) -> Path | None:
        """Where a stage's file can be read whole: in the stage, or wherever else this run or `reuse` has its bytes."""
        file = stage.files[place]
        if self.holds(stage.path / place, file):
            return stage.path / place
        patterns = [f"{STAGES}/*/{glob.escape(place)}"]
        if place.startswith(f"{MODEL}/"):
            name = glob.escape(place.removeprefix(f"{MODEL}/"))
            patterns = [f"export/{name}", f"experts/*/{name}", *patterns]
        # A copy that was counted on may be set aside before it is read.
        patterns += [f"{KEPT}/*/{pattern}" for pattern in patterns]
        found = (path for run in self.runs for pattern in patterns for path in sorted(run.glob(pattern)))
        return next((path for path in found if self.holds(path, file)), None)

    def mend(self, stage: Artifact, places: Iterable[str]) -> None:
        """Put back each of these files of which there is a copy. An altered one is moved to `kept/`."""
        with self._mending:
            for place in places:
                target = stage.path / place
                source = self.copy_of(stage, place)
                if source == target:
                    continue
                partial = copy_beside(source, target) if source else None
                if os.path.lexists(target):
                    _log.warning("%s is not as its stage wrote it, so it is moved to %s", target, self.kept.add(target))
                if partial:
                    partial.rename(target)


def output_files(folder: Path) -> list[Path]:
    """The JSON files that a stage's own work may have written."""
    found = [*folder.glob("[!.]*.json"), *folder.glob("[!.]*.jsonl")]
    return [path for path in found if path.name not in (MANIFEST, FINGERPRINT, FILES)]


def is_weights(place: str) -> bool:
    return place.endswith(".safetensors")
