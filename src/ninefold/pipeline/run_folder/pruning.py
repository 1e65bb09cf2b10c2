"""`ninefold prune`: freeing disk space in a run folder."""

import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ninefold.core.cluster.logs import LOG_FILE, LOGS
from ninefold.core.disk import KEPT, PARTIAL, read_json, readable_size, remove_matching
from ninefold.core.errors import InputError
from ninefold.core.settings import check_bounds, setting
from ninefold.pipeline.cache.folders import MANIFEST, MODEL, MODEL_FILE, STAGES, Artifact, StageFolders, is_weights
from ninefold.pipeline.run_folder import safeguards
from ninefold.pipeline.run_folder.model_copies import EXPERTS, EXPORT, is_expert_link, link_expert
from ninefold.rl.algorithms import snapshots
from ninefold.rl.training import checkpoints

_FREED_BY_LEVEL = {
    "current": "the weights of stages that were replaced",
    "experts": "all weights but those of export/ and experts/",
    "export": "all weights but those of export/",
}


@dataclass
class PruneConfig:
    """The settings of `ninefold prune`."""

    run_dir: str | None = None
    """The run folder to free space in. It must be given."""
    keep: str = setting("all", choices=("all", *_FREED_BY_LEVEL))
    """Whose weights stay. `all` keeps every finished stage's, `current` those of the stages behind the current
    results, `experts` those of the experts and the export, and `export` the export's alone. Only `all` loses nothing
    that would have to be trained again."""


def prune(config: PruneConfig) -> list[str]:
    """Free what `keep` allows, and return a line for each thing freed, the total, and what else could go."""
    check_bounds(config)
    if not config.run_dir or not Path(config.run_dir, STAGES).is_dir():
        raise InputError(f"run_dir: name the folder of a run; {config.run_dir} has no {STAGES}/")
    run_dir = Path(config.run_dir)
    with safeguards.locked(run_dir):
        pruner = _Pruner(StageFolders(run_dir))
        obstacle = pruner.obstacle(config.keep)
        if obstacle:
            raise InputError(f"keep: {obstacle}")
        freed = [(what, size) for what, size in pruner.free(config.keep) if size]
        lines = [f"{readable_size(size):>10}  {what}" for what, size in freed]
        total = sum(size for _, size in freed)
        return [*lines, f"Freed {readable_size(total)}.", *pruner.advice()]


class _Pruner:
    """Removes what a run folder can do without.

    A file goes only if Ninefold wrote it, and a stage's weights only if they are as the stage wrote them.
    """

    def __init__(self, folders: StageFolders) -> None:
        self._folders = folders
        self._run_dir = folders.run_dir
        self._last_run = read_json(self._run_dir / safeguards.LAST_RUN) or {}
        results = read_json(self._run_dir / "results.json") or {}
        current_folders = {stage["folder"] for stage in results.get("stages", {}).values()}
        self._stages = folders.finished()
        self._current = [stage for stage in self._stages if stage.path.name in current_folders]
        self._export = next((stage for stage in self._current if stage.name == "export"), None)

    def obstacle(self, keep: str) -> str | None:
        """Return why this level of `keep` is not safe for the run, or None if it is."""
        if keep == "all":
            return None
        if not (self._last_run.get("finished") and self._current):
            return f"{keep} is for a run that has finished, so first run its command to the end"
        if self._export and not all(self._is_exported(self._export, name) for name in _weight_files(self._export)):
            return f"{self._run_dir / EXPORT} is missing or damaged, so first run the run's command again"
        if keep == "export" and not self._export:
            return "this run has no export, so its experts are all that it made"
        return None

    def free(self, keep: str) -> Iterator[tuple[str, int]]:
        """Remove each thing, and yield what it was and its size."""
        for stage in self._stages:
            # Once its weights are gone, only this list can vouch for a stage.
            self._folders.write_file_list(stage)
        yield from self._remove_working_files()
        if keep != "all":
            yield f"{LOGS}/: what actors and ranks printed", remove_matching(self._run_dir / LOGS, LOG_FILE)
        yield from self._relink_copied_experts()
        for stage in self._stages_to_end(keep):
            yield f"{STAGES}/{stage.path.name}: its optimiser's state", checkpoints.remove_end(stage.path)
        for stage in self._stages_to_strip(keep):
            yield f"{STAGES}/{stage.path.name}: its weights", self._remove(stage, self._intact_weights(stage))
            freed = sum(remove_matching(folder, MODEL_FILE) for folder in _snapshots_of(stage))
            yield f"{STAGES}/{stage.path.name}: its snapshots", freed
            link = self._run_dir / EXPERTS / stage.name.removeprefix("expert-")
            if is_expert_link(link) and link.resolve() == (stage.path / MODEL).resolve():
                link.unlink()
        yield from self._remove_duplicate_weights()
        self._folders.digests.save()

    def advice(self) -> Iterator[str]:
        """Yield a line for each further thing that could be freed."""
        freed_by_last_level = 0
        for keep, what in _FREED_BY_LEVEL.items():
            size = sum(
                _bytes_under(end) for stage in self._stages_to_end(keep) for end in stage.path.glob(checkpoints.END)
            )
            for stage in self._stages_to_strip(keep):
                size += sum(stage.files[name].size for name in self._intact_weights(stage))
                size += sum(map(_bytes_under, _snapshots_of(stage)))
            if size > freed_by_last_level and not self.obstacle(keep):
                yield f"keep={keep} would free {readable_size(size)} more: {what}. They have no other copy."
                freed_by_last_level = size
        kept_size = _bytes_under(self._run_dir / KEPT)
        if kept_size:
            held = readable_size(kept_size)
            yield f"{KEPT}/ holds {held} that earlier runs set aside. Only you can tell what may go."

    def _remove_working_files(self) -> Iterator[tuple[str, int]]:
        """Remove the checkpoints that no resume needs, weights that were served to vLLM, and half-written files."""
        intact = {stage.path for stage in self._stages if not self._folders.damaged_files(stage)}
        for folder in self._folders.folders_of("*", self._run_dir):
            if folder in intact:
                yield f"{STAGES}/{folder.name}: its checkpoints", checkpoints.clear(folder)
            elif not (folder / MANIFEST).exists():
                yield f"{STAGES}/{folder.name}: checkpoints before its latest", checkpoints.keep_only_latest(folder)
        served = self._run_dir / STAGES / "served"
        versions = [*served.glob("[0-9a-f]" * 16), *served.glob(f".*{PARTIAL}/{MODEL}")]
        yield "weights that were served to vLLM", sum(remove_matching(path, MODEL_FILE) for path in versions)
        half_written = 0
        for pattern in (EXPORT, f"{EXPERTS}/*", f"{STAGES}/*", f"{STAGES}/*/{MODEL}"):
            for path in list(filter(Path.is_file, self._run_dir.glob(f"{pattern}/.*{PARTIAL}"))):
                half_written += _bytes_under(path)
                path.unlink()
        yield "half-written files", half_written

    def _relink_copied_experts(self) -> Iterator[tuple[str, int]]:
        """Turn back into links the folders that `cp -rL` made, where one holds nothing but its stage's files."""
        for stage in self._current:
            copy = self._run_dir / EXPERTS / stage.name.removeprefix("expert-")
            if not stage.name.startswith("expert-") or copy.is_symlink() or not copy.is_dir():
                continue
            files = stage.model_files
            is_plain_copy = all(
                path.name in files
                and self._folders.has_file(path, files[path.name])
                and not (stage.path / MODEL / path.name).resolve().is_relative_to(copy.resolve())
                for path in copy.iterdir()
            )
            if is_plain_copy and not self._folders.damaged_files(stage):
                size = _bytes_under(copy)
                shutil.rmtree(copy)
                link_expert(copy, stage)
                yield f"{EXPERTS}/{copy.name}: a copy of its stage, and now a link to it", size

    def _remove_duplicate_weights(self) -> Iterator[tuple[str, int]]:
        """Remove weights of which the run has another copy. A run that needs such a file again copies it back."""
        first_holder: dict[tuple[str, str], Artifact] = {}
        in_use = self._folders_in_use()
        # The first holder of a file keeps it, so stages in use come first, and then the current ones.
        for stage in sorted(self._stages, key=lambda stage: (stage.path not in in_use, stage not in self._current)):
            for name in self._intact_weights(stage):
                original = first_holder.setdefault((name, stage.files[name].sha256), stage)
                if stage.path in in_use:
                    continue
                if stage.name == "export" and self._is_exported(stage, name):
                    del first_holder[name, stage.files[name].sha256]
                    yield f"{STAGES}/{stage.path.name}/{name}: {EXPORT}/ has the same", self._remove(stage, [name])
                elif original is not stage and stage not in self._current:
                    what = f"{STAGES}/{stage.path.name}/{name}: {original.path.name} has the same"
                    yield what, self._remove(stage, [name])

    def _stages_to_end(self, keep: str) -> list[Artifact]:
        """Return the stages that this level of `keep` leaves with no optimiser's state to be extended from."""
        kept = {"all": self._stages, "current": self._current}.get(keep, [])
        return [stage for stage in self._stages if stage not in kept]

    def _stages_to_strip(self, keep: str) -> list[Artifact]:
        """Return the stages whose weights this level of `keep` does without."""
        if keep == "all":
            return []
        in_use = self._folders_in_use(own_links=keep != "export")
        # The current export's weights go only as a second copy.
        kept = [self._export] if self._export else []
        if keep == "current":
            kept += self._current
        elif keep == "experts":
            # By their stages, since a copy of the folder may have lost its links.
            kept += [stage for stage in self._current if stage.name.startswith("expert-")]
        # A stage that stays may have lost its own weights as a second copy of another's.
        sources = [self._folders.find_copy(stage, name) for stage in kept for name in _weight_files(stage)]
        in_use |= {source.parents[1] for source in sources if source}
        return [stage for stage in self._stages if stage not in kept and stage.path not in in_use]

    def _folders_in_use(self, *, own_links: bool = True) -> set[Path]:
        """Return the stage folders that the run's config names, or that a link outside `stages/` leads to.

        Without `own_links`, the links that Ninefold made in `experts/` do not count.
        """
        found = {self._run_dir / STAGES / name for name in self._last_run.get("reads", ())}
        stages = (self._run_dir / STAGES).resolve()
        for pattern in ("*", f"{EXPORT}/*", f"{EXPERTS}/*", f"{EXPERTS}/*/*"):
            for link in filter(Path.is_symlink, self._run_dir.glob(pattern)):
                if stages in link.resolve().parents and (own_links or not is_expert_link(link)):
                    found.add(self._run_dir / STAGES / link.resolve().relative_to(stages).parts[0])
        return found

    def _is_exported(self, stage: Artifact, name: str) -> bool:
        return self._folders.has_file(self._run_dir / EXPORT / name.removeprefix(f"{MODEL}/"), stage.files[name])

    def _intact_weights(self, stage: Artifact) -> list[str]:
        """Return a stage's weight files that are as it wrote them, in its own folder and not behind a link."""
        return [
            name
            for name in _weight_files(stage)
            if (stage.path / name).resolve() == (self._run_dir / STAGES).resolve() / stage.path.name / name
            and self._folders.has_file(stage.path / name, stage.files[name])
        ]

    def _remove(self, stage: Artifact, names: Collection[str]) -> int:
        """Remove these files of a stage, and return the bytes freed."""
        for name in names:
            (stage.path / name).unlink()
        return sum(stage.files[name].size for name in names)


def _snapshots_of(stage: Artifact) -> list[Path]:
    return [path for path in (stage.path / snapshots.FOLDER).glob("step-*") if not path.is_symlink()]


def _weight_files(stage: Artifact) -> list[str]:
    return list(filter(is_weights, stage.files))


def _bytes_under(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")) if each.is_file())
