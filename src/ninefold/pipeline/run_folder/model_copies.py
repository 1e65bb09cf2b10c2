"""`export/` and `experts/`, where a run shows its models, and where users keep files of their own too."""

import contextlib
import functools
import logging
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ninefold.core.disk import copy_beside, flush, read_json
from ninefold.core.errors import RunError
from ninefold.pipeline.cache.folders import MODEL, MODEL_FILE, STAGES, Artifact, StageFolders, is_weights

EXPORT = "export"
EXPERTS = "experts"
_log = logging.getLogger(__name__)


class ModelCopies:
    """Brings those folders up to date. A file is Ninefold's only if a stage's list has its name and its digest."""

    def __init__(self, folders: StageFolders) -> None:
        self._folders = folders

    @functools.cached_property
    def _stages(self) -> list[Artifact]:
        return self._folders.finished()

    def show_export(self, stage: Artifact | None) -> None:
        folder = self._folders.run_dir / EXPORT
        # Writing through such a link would alter a stage.
        in_a_stage = folder.resolve().is_relative_to((self._folders.run_dir / STAGES).resolve())
        if os.path.lexists(folder) and (in_a_stage or not folder.is_dir()):
            self._keep(folder)
        self._update(folder, stage)

    def show_experts(self, experts: Mapping[str, Artifact]) -> None:
        """Link each expert, by the name DOMAIN-EFFORT, and take away those that the run no longer has."""
        folder = self._folders.run_dir / EXPERTS
        if os.path.lexists(folder) and not folder.is_dir():
            self._keep(folder)
        folder.mkdir(exist_ok=True)
        results = read_json(self._folders.run_dir / "results.json") or {}
        begun = (stage.name.rpartition("-")[0] for stage in self._folders.named("*", self._folders.run_dir))
        earlier = {*results.get("stages", ()), *begun}
        for path in list(folder.iterdir()):
            if path.name in experts:
                continue
            if is_expert_link(path):
                path.unlink()
            elif _is_folder(path) and f"expert-{path.name}" in earlier:
                self._update(path, None)
        for name, stage in experts.items():
            self._show_expert(folder / name, stage)

    def _show_expert(self, path: Path, stage: Artifact) -> None:
        places = [f"{MODEL}/{name}" for name in stage.model_files]
        available = all(self._folders.copy_of(stage, place) for place in places)
        if _is_folder(path):
            # A copy of the run made with `cp -rL` has a folder in a link's place.
            if not self._has_weights(path, stage):
                self._update(path, None)
            if path.exists():
                self._update(path, stage if available else None)
                return
        if os.path.lexists(path) and not is_expert_link(path):
            self._keep(path)
        if available:
            self._folders.mend(stage, places)
            link_expert(path, stage)
        else:
            path.unlink(missing_ok=True)
            _log.info("%s is left out, since its weights were pruned.", path)

    def _update(self, folder: Path, stage: Artifact | None) -> None:
        """Make a folder hold a stage's model, or none. Other files stay where they are."""
        wanted = stage.model_files if stage else {}
        names = {*wanted, *(path.name for path in folder.glob("*") if MODEL_FILE.fullmatch(path.name))}
        right = {name for name, file in wanted.items() if self._folders.holds(folder / name, file)}
        wrong = {name for name in names - right if os.path.lexists(folder / name)}
        foreign = {name for name in wrong if not self._homes(folder / name)}
        if any(map(is_weights, foreign)):
            # Weights that no stage knows are kept with the files that they are loaded by.
            wrong = foreign = wrong | right
            right = set()
        elif not any(map(is_weights, names - right)):
            for name in sorted(foreign & wanted.keys()):
                _log.warning("%s has been edited, and is left as it is. Remove it to get the original.", folder / name)
            right |= foreign
            wrong -= foreign
        copies = {name: self._copy(stage, name, folder) for name in sorted(wanted.keys() - right)} if stage else {}
        for name in sorted(wrong):
            if name in foreign:
                self._keep(folder / name)
            else:
                self._take_back(folder / name)
        for name, copy in copies.items():
            copy.rename(folder / name)
        if copies:
            flush([folder])
        with contextlib.suppress(OSError):
            folder.rmdir()
        others = sorted(path.name for path in folder.glob("[!.]*") if path.name not in wanted)
        if others and any(map(is_weights, wrong)):
            _log.warning("The model in %s has changed. These files are as you left them: %s", folder, ", ".join(others))

    def _has_weights(self, folder: Path, stage: Artifact) -> bool:
        files = stage.model_files
        return all(self._folders.holds(folder / name, files[name]) for name in filter(is_weights, files))

    def _copy(self, stage: Artifact, name: str, folder: Path) -> Path:
        source = self._folders.copy_of(stage, f"{MODEL}/{name}")
        if not source:
            raise RunError(f"{stage.path / MODEL / name} was removed or altered, and {folder} needs it")
        return copy_beside(source, folder / name)

    def _homes(self, path: Path) -> list[Path]:
        """The places in stages' folders where this very file belongs."""
        if path.is_symlink() or not path.is_file():
            return []
        file = self._folders.describe(path)
        return [stage.path / MODEL / path.name for stage in self._stages if stage.model_files.get(path.name) == file]

    def _take_back(self, path: Path) -> None:
        """Remove one of Ninefold's own files, if its stage has another. Otherwise it goes back there."""
        file = self._folders.describe(path)
        homes = self._homes(path)
        if any(self._folders.holds(home, file) and home.resolve() != path.resolve() for home in homes):
            path.unlink()
        elif free := [home for home in homes if not os.path.lexists(home) and not home.parent.is_symlink()]:
            free[0].parent.mkdir(exist_ok=True)
            shutil.move(path, free[0])
            _log.info("%s is the only copy, so it goes back to %s", path, free[0].parent)
        else:
            self._keep(path)

    def _keep(self, path: Path) -> None:
        _log.warning("%s is in the way, and no stage has it, so it is moved to %s", path, self._folders.kept.add(path))


def link_expert(path: Path, stage: Artifact) -> None:
    target = Path("..", STAGES, stage.path.name, MODEL)
    if not path.is_symlink() or path.readlink() != target:
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def is_expert_link(path: Path) -> bool:
    """Whether this is a link that Ninefold made."""
    target = rf"\.\./{STAGES}/expert-{re.escape(path.name)}-[0-9a-f]{{12}}/{MODEL}"
    return path.is_symlink() and bool(re.fullmatch(target, os.readlink(path)))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
