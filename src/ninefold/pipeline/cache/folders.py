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
from ninefold.core.disk import KEPT, FileDigests, KeptFolder, copy_partial, fsync_paths, read_json, write_atomically

STAGES = "stages"
MANIFEST = "stage.json"
"""Written last, so it is what says that a stage has finished."""
FINGERPRINT = "fingerprint.json"
FILES = "files.json"
MODEL = "model"
METRICS = "metrics.jsonl"
LOGS = (METRICS, "samples.jsonl")
"""A stage is still valid without these files."""
MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_|(pre)?processor_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|efforts)\.json|chat_template\.jinja|merges\.txt|tokenizer\.model"
)
"""The files that a model is loaded from."""
_OUTPUT_FILE = re.compile(r"(trajectories|samples)\.jsonl|(cost|budgets|exams|pictures)\.json")
_log = logging.getLogger(__name__)


class FileInfo(NamedTuple):
    """The size in bytes and the digest of one file that a stage wrote."""

    size: int
    sha256: str


@dataclass(frozen=True)
class Artifact:
    """A finished stage: its folder, and the files that it wrote there."""

    name: str
    path: Path
    files: Mapping[str, FileInfo]
    """By their paths relative to the folder, as the stage wrote them."""
    seconds: float = 0.0
    """How long the stage took."""
    finished: float = 0.0
    """When it finished, in seconds since 1970."""
    extended_from: int = 0
    """The steps of the shorter stage that it went on from, if it did."""

    @property
    def digest(self) -> str:
        """The digest of the files that later stages read."""
        unread = (*LOGS, "cost.json")
        digests = sorted((name, file.sha256) for name, file in self.files.items() if name not in unread)
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()

    @property
    def whole_digest(self) -> str:
        """The digest of every output but the metrics, which is what the manifest records."""
        names = sorted((name for name in self.files if name != METRICS), key=Path)
        digests = [bytes.fromhex(self.files[name].sha256) for name in names]
        return hashlib.sha256(b"".join(digests)).hexdigest()

    @property
    def model_files(self) -> dict[str, FileInfo]:
        """The files in `model/`, by their paths relative to it."""
        prefix = f"{MODEL}/"
        return {name.removeprefix(prefix): file for name, file in self.files.items() if name.startswith(prefix)}


class StageFolders:
    """Reads, verifies and repairs a run's stage folders. The runs that it reuses are only ever read."""

    def __init__(self, run_dir: Path, *reused: Path | None) -> None:
        """Each of `reused` is a run's folder, or a sweep's, which holds several."""
        self.run_dir = run_dir
        others = [run for folder in filter(None, reused) for run in runs_in(folder)]
        self.runs = [run_dir, *(run for run in dict.fromkeys(others) if run.resolve() != run_dir.resolve())]
        self.digests = FileDigests(run_dir / STAGES / "digests.json")
        self.kept = KeptFolder(run_dir)
        self._restore_lock = threading.Lock()

    def folders_of(self, name: str, run: Path) -> list[Path]:
        """Return every folder of a stage in a run, finished or not. `name` may be a glob pattern."""
        return sorted((run / STAGES).glob(f"{name}-{'[0-9a-f]' * 12}/"))

    def finished(self) -> list[Artifact]:
        """Return every finished stage of this run, those that were replaced too."""
        stages = [self.read(folder) for folder in self.folders_of("*", self.run_dir)]
        return [stage for stage in stages if stage]

    def read(self, folder: Path) -> Artifact | None:
        """Return the stage in a folder, or None if it is unfinished, or too damaged to tell what it wrote."""
        manifest = read_json(folder / MANIFEST) or {}
        if "format" in manifest:
            formats.STAGE.check(manifest, folder)
        if not {"name", "digest", "seconds"} <= manifest.keys():
            return None
        for files in self._file_lists(folder):
            history = (manifest["seconds"], manifest.get("finished", 0.0), manifest.get("extended_from", 0))
            stage = Artifact(manifest["name"], folder, files, *history)
            if stage.whole_digest == manifest["digest"]:
                return stage
        return None

    def _file_lists(self, folder: Path) -> Iterable[dict[str, FileInfo]]:
        """Yield the lists that may be what a stage wrote, the likeliest first.

        The stored list comes first. Then what the folder holds, with and without files that a user may have added.
        """
        stored = read_json(folder / FILES)
        if stored:
            yield {name: FileInfo(*file) for name, file in stored.get("files", {}).items()}
        files = self.outputs(folder)
        yield files
        yield {name: file for name, file in files.items() if _is_usual_output(Path(name).name)}

    def outputs(self, folder: Path) -> dict[str, FileInfo]:
        """Return the outputs that a stage's folder holds: `model/`, and JSON files."""
        paths = [*output_files(folder), *(folder / MODEL).rglob("[!.]*")]
        return {path.relative_to(folder).as_posix(): self.describe(path) for path in paths if path.is_file()}

    def describe(self, path: Path) -> FileInfo:
        """Return a file's size and digest."""
        return FileInfo(path.stat().st_size, self.digests.of(path))

    def has_file(self, path: Path, file: FileInfo) -> bool:
        """Whether there is a file at `path` with this size and digest."""
        return path.is_file() and path.stat().st_size == file.size and self.digests.of(path) == file.sha256

    def finish(
        self, name: str, folder: Path, files: Mapping[str, FileInfo], seconds: float, extended_from: int = 0
    ) -> Artifact:
        """Mark a stage as finished: flush its files, and then write their list and the manifest."""
        stage = Artifact(name, folder, files, seconds, time.time(), extended_from)
        paths = [folder / output for output in files if (folder / output).exists()]
        fsync_paths({*paths, *(path.parent for path in paths)})
        self.write_file_list(stage)
        manifest = {"name": name, "digest": stage.whole_digest, "seconds": seconds, "finished": stage.finished}
        if extended_from:
            manifest["extended_from"] = extended_from
        write_atomically(folder / MANIFEST, json.dumps(formats.STAGE.stamped(manifest), indent=1))
        fsync_paths([folder])
        return stage

    def write_file_list(self, stage: Artifact) -> None:
        """Write a stage's `files.json`."""
        write_atomically(stage.path / FILES, json.dumps(formats.STAGE.stamped({"files": stage.files})))

    def damaged_files(self, stage: Artifact) -> list[str]:
        """Return the relative paths of a stage's files that are missing, or are not as it wrote them."""
        return [name for name, file in stage.files.items() if not self.has_file(stage.path / name, file)]

    def find_copy(self, stage: Artifact, relative_path: str) -> Path | None:
        """Return an intact copy of a stage's file: its own, or any other with its bytes in this run or in `reuse`."""
        file = stage.files[relative_path]
        if self.has_file(stage.path / relative_path, file):
            return stage.path / relative_path
        patterns = [f"{STAGES}/*/{glob.escape(relative_path)}"]
        if relative_path.startswith(f"{MODEL}/"):
            name = glob.escape(relative_path.removeprefix(f"{MODEL}/"))
            patterns = [f"export/{name}", f"experts/*/{name}", *patterns]
        # A copy that was counted on may be set aside before it is read.
        patterns += [f"{KEPT}/*/{pattern}" for pattern in patterns]
        candidates = (path for run in self.runs for pattern in patterns for path in sorted(run.glob(pattern)))
        return next((path for path in candidates if self.has_file(path, file)), None)

    def restore_files(self, stage: Artifact, relative_paths: Iterable[str]) -> None:
        """Restore each of these files from a copy, where there is one. An altered file is moved to `kept/`."""
        with self._restore_lock:
            for relative_path in relative_paths:
                target = stage.path / relative_path
                source = self.find_copy(stage, relative_path)
                if source == target:
                    continue
                partial = copy_partial(source, target) if source else None
                if os.path.lexists(target):
                    moved_to = self.kept.add(target)
                    _log.warning("%s is not as its stage wrote it, so it is moved to %s", target, moved_to)
                if partial:
                    partial.rename(target)


def runs_in(folder: Path) -> list[Path]:
    """Return the run folders that a folder is, or directly holds."""
    return [path for path in (folder, *sorted(folder.glob("*/"))) if (path / STAGES).is_dir()]


def output_files(folder: Path) -> list[Path]:
    """Return the JSON files in a stage's folder, less the cache's own."""
    found = [*folder.glob("[!.]*.json"), *folder.glob("[!.]*.jsonl")]
    return [path for path in found if path.name not in (MANIFEST, FINGERPRINT, FILES)]


def is_weights(name: str) -> bool:
    """Whether a file of this name holds a model's weights."""
    return name.endswith(".safetensors")


def _is_usual_output(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in (MODEL_FILE, _OUTPUT_FILE, METRICS))
