"""Stage folders, named by what went into them. A change makes a new folder, so finished work is never overwritten."""

import dataclasses
import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold.errors import InputError

FORMAT = 1
MANIFEST = "stage.json"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Artifact:
    path: Path
    digest: str
    seconds: float


def digest_files(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in sorted(paths):
        if path.is_file():
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


class Store:
    def __init__(self, run_dir: Path, shared_settings: Any, expected: int) -> None:
        """Every stage depends on `shared_settings`. `expected` is how many stages there will be."""
        self.used: dict[str, Artifact] = {}
        self._folder, self._shared, self._expected = run_dir / "stages", shared_settings, expected

    def stage(self, name: str, settings: Any, inputs: Sequence[Artifact], build: Callable[[Path], None]) -> Artifact:
        """Call `build` on an empty folder, unless it has finished before with these settings and inputs."""
        recipe = {"shared": self._shared, "settings": settings, "inputs": [artifact.digest for artifact in inputs]}
        text = json.dumps(recipe, default=dataclasses.asdict)
        path = self._folder / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        finished = (path / MANIFEST).exists()
        _log.info("[%d/%d] %s%s", len(self.used) + 1, self._expected, name, ": already done" * finished)
        if not finished:
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            start = time.perf_counter()
            build(path)
            facts = {
                "format": FORMAT,
                "name": name,
                "digest": digest_files(path.rglob("*")),
                "seconds": time.perf_counter() - start,
            }
            write_atomically(path / MANIFEST, json.dumps(facts | json.loads(text), indent=1))
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise InputError(f"run_dir: {path} was written by a newer version of Ninefold")
        self.used[name] = Artifact(path, manifest["digest"], manifest["seconds"])
        return self.used[name]


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)
