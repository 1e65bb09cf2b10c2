"""`export/` and `experts/`, where a run publishes its models, and where users keep files of their own too."""

import contextlib
import functools
import logging
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ninefold.core.disk import copy_partial, fsync_paths, read_json
from ninefold.core.errors import RunError
from ninefold.pipeline.cache.folders import MODEL, MODEL_FILE, STAGES, Artifact, StageFolders, is_weights

EXPORT = "export"
EXPERTS = "experts"
_log = logging.getLogger(__name__)


class ModelCopies:
    """Brings `export/` and `experts/` up to date, without losing any file of a user's.

    A file is Ninefold's only if a stage's list has its name and its digest. Any other file is foreign.
    """

    def __init__(self, folders: StageFolders) -> None:
        self._folders = folders

    @functools.cached_property
    def _stages(self) -> list[Artifact]:
        return self._folders.finished()

    def publish_export(self, stage: Artifact | None) -> None:
        """Make `export/` hold a copy of this stage's model, or no model."""
        folder = self._folders.run_dir / EXPORT
        # Writing through such a link would alter a stage.
        in_a_stage = folder.resolve().is_relative_to((self._folders.run_dir / STAGES).resolve())
        if os.path.lexists(folder) and (in_a_stage or not folder.is_dir()):
            self._move_to_kept(folder)
        self._sync_folder(folder, stage)

    def publish_experts(self, experts: Mapping[str, Artifact]) -> None:
        """Link each expert in `experts/`, by the name DOMAIN-EFFORT, and remove those that the run does not have."""
        folder = self._folders.run_dir / EXPERTS
        if os.path.lexists(folder) and not folder.is_dir():
            self._move_to_kept(folder)
        folder.mkdir(exist_ok=True)
        results = read_json(self._folders.run_dir / "results.json") or {}
        stage_folders = self._folders.folders_of("*", self._folders.run_dir)
        started = [stage_folder.name.rpartition("-")[0] for stage_folder in stage_folders]
        earlier_stages = {*results.get("stages", ()), *started}
        for path in list(folder.iterdir()):
            if path.name in experts:
                continue
            if is_expert_link(path):
                path.unlink()
            elif _is_real_folder(path) and f"expert-{path.name}" in earlier_stages:
                self._sync_folder(path, None)
        for name, stage in experts.items():
            self._link_or_sync_expert(folder / name, stage)

    def _link_or_sync_expert(self, path: Path, stage: Artifact) -> None:
        model_paths = [f"{MODEL}/{name}" for name in stage.model_files]
        available = all(self._folders.find_copy(stage, model_path) for model_path in model_paths)
        if _is_real_folder(path):
            # A copy of the run made with `cp -rL` has a folder in a link's place.
            if not self._has_weights(path, stage):
                self._sync_folder(path, None)
            if path.exists():
                self._sync_folder(path, stage if available else None)
                return
        if os.path.lexists(path) and not is_expert_link(path):
            self._move_to_kept(path)
        if available:
            self._folders.restore_files(stage, model_paths)
            link_expert(path, stage)
        else:
            path.unlink(missing_ok=True)
            _log.info("%s is left out, since its weights were pruned.", path)

    def _sync_folder(self, folder: Path, stage: Artifact | None) -> None:
        """Make a folder hold a stage's model, or none. Other files stay where they are."""
        wanted = stage.model_files if stage else {}
        present = [path.name for path in folder.glob("*") if MODEL_FILE.fullmatch(path.name)]
        names = {*wanted, *present}
        up_to_date = {name for name, file in wanted.items() if self._folders.has_file(folder / name, file)}
        stale = {name for name in names - up_to_date if os.path.lexists(folder / name)}
        foreign = {name for name in stale if not self._stage_paths(folder / name)}
        if any(map(is_weights, foreign)):
            # Weights that no stage knows are kept with the files that they are loaded by.
            stale |= up_to_date
            foreign = set(stale)
            up_to_date = set()
        elif not any(map(is_weights, names - up_to_date)):
            # The weights do not change, so a user's edits to the other files stay.
            for name in sorted(foreign & wanted.keys()):
                _log.warning("%s has been edited, and is left as it is. Remove it to get the original.", folder / name)
            up_to_date |= foreign
            stale -= foreign

        # Copy before removing, so that a failed copy leaves the folder as it was.
        missing = sorted(wanted.keys() - up_to_date)
        copies = {name: self._copy_partial(stage, name, folder) for name in missing} if stage else {}
        for name in sorted(stale):
            if name in foreign:
                self._move_to_kept(folder / name)
            else:
                self._remove_own_file(folder / name)
        for name, copy in copies.items():
            copy.rename(folder / name)
        if copies:
            fsync_paths([folder])
        with contextlib.suppress(OSError):
            folder.rmdir()  # Only if it is empty.
        others = sorted(path.name for path in folder.glob("[!.]*") if path.name not in wanted)
        if others and any(map(is_weights, stale)):
            _log.warning("The model in %s has changed. These files are as you left them: %s", folder, ", ".join(others))

    def _has_weights(self, folder: Path, stage: Artifact) -> bool:
        files = stage.model_files
        return all(self._folders.has_file(folder / name, files[name]) for name in filter(is_weights, files))

    def _copy_partial(self, stage: Artifact, name: str, folder: Path) -> Path:
        source = self._folders.find_copy(stage, f"{MODEL}/{name}")
        if not source:
            raise RunError(f"{stage.path / MODEL / name} was removed or altered, and {folder} needs it")
        return copy_partial(source, folder / name)

    def _stage_paths(self, path: Path) -> list[Path]:
        """Return the paths in stage folders where a file with this name and these bytes belongs."""
        if path.is_symlink() or not path.is_file():
            return []
        file = self._folders.describe(path)
        return [stage.path / MODEL / path.name for stage in self._stages if stage.model_files.get(path.name) == file]

    def _remove_own_file(self, path: Path) -> None:
        """Remove one of Ninefold's own files, if its stage has another copy. Otherwise move it back there."""
        file = self._folders.describe(path)
        originals = self._stage_paths(path)
        if any(
            self._folders.has_file(original, file) and original.resolve() != path.resolve() for original in originals
        ):
            path.unlink()
            return
        for original in originals:
            if not os.path.lexists(original) and not original.parent.is_symlink():
                original.parent.mkdir(exist_ok=True)
                shutil.move(path, original)
                _log.info("%s is the only copy, so it goes back to %s", path, original.parent)
                return
        self._move_to_kept(path)

    def _move_to_kept(self, path: Path) -> None:
        moved_to = self._folders.kept.add(path)
        _log.warning("%s is in the way, and no stage has it, so it is moved to %s", path, moved_to)


def link_expert(path: Path, stage: Artifact) -> None:
    """Make `path`, in `experts/`, a relative link to a stage's model."""
    target = Path("..", STAGES, stage.path.name, MODEL)
    if not path.is_symlink() or path.readlink() != target:
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def is_expert_link(path: Path) -> bool:
    """Whether this is a link that Ninefold made."""
    target = rf"\.\./{STAGES}/expert-{re.escape(path.name)}-[0-9a-f]{{12}}/{MODEL}"
    return path.is_symlink() and bool(re.fullmatch(target, os.readlink(path)))


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
