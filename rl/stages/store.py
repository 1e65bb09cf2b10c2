"""Stage folders, named by what went into them. A change makes a new folder, so finished work is never overwritten."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold import interrupts
from ninefold.errors import InputError
from ninefold.rl import resuming
from ninefold.rl.disk import digest_files, flush, write_atomically
from ninefold.rl.policy.hardware import return_freed_memory
from ninefold.rl.tracking import METRICS

FORMAT = 1
MANIFEST = "stage.json"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Artifact:
    path: Path
    digest: str
    seconds: float


class Store:
    def __init__(self, run_dir: Path, shared_settings: Any, reuse: Path | None = None) -> None:
        """Every stage depends on `shared_settings`. `reuse` is another run, whose stages are taken where they match."""
        self.used: dict[str, Artifact] = {}
        self._folder, self._shared, self._reuse = run_dir / "stages", shared_settings, reuse
        self._counting, self._out_of = False, ""

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Stages asked for in here are not built. They only tell the progress line how many there will be."""
        self._counting = True
        yield
        self._counting, self._out_of = False, f"/{len(self.used)}"
        self.used.clear()

    def stage(self, name: str, settings: Any, inputs: Sequence[Artifact], build: Callable[[Path], None]) -> Artifact:
        """Call `build` unless it has finished before with these settings and inputs.

        Its folder is empty, but for the checkpoints and metrics of an earlier attempt.
        """
        if self._counting:
            return self.used.setdefault(name, Artifact(self._folder / name, "", 0))
        recipe = {"shared": self._shared, "settings": settings, "inputs": [artifact.digest for artifact in inputs]}
        text = json.dumps(recipe, default=dataclasses.asdict)
        path = self._folder / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        finished = (path / MANIFEST).exists() or self._borrow(path)
        _log.info("[%d%s] %s%s", len(self.used) + 1, self._out_of, name, ": already done" * finished)
        if not finished:
            interrupts.check()
            path.mkdir(parents=True, exist_ok=True)
            for stale in _outputs(path):
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
            return_freed_memory()
            start = time.perf_counter()
            build(path)
            files = [file for output in _outputs(path) for file in (output, *output.rglob("*"))]
            flush(files)
            facts = {
                "format": FORMAT,
                "name": name,
                "digest": digest_files(files),
                "seconds": time.perf_counter() - start,
            }
            write_atomically(path / MANIFEST, json.dumps(facts | json.loads(text), indent=1))
        shutil.rmtree(path / resuming.FOLDER, ignore_errors=True)
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise InputError(f"run_dir: {path} was written by a newer version of Ninefold")
        self.used[name] = Artifact(path, manifest["digest"], manifest["seconds"])
        return self.used[name]

    def _borrow(self, path: Path) -> bool:
        if not (self._reuse and ((source := self._reuse / "stages" / path.name) / MANIFEST).exists()):
            return False
        shutil.rmtree(path, ignore_errors=True)
        # The manifest goes last, since it is what says that a stage is whole.
        shutil.copytree(source, path, ignore=shutil.ignore_patterns(MANIFEST, resuming.FOLDER))
        flush(path.rglob("*"))
        write_atomically(path / MANIFEST, (source / MANIFEST).read_text())
        return True


def _outputs(stage: Path) -> list[Path]:
    return [path for path in stage.iterdir() if path.name not in (resuming.FOLDER, METRICS)]
