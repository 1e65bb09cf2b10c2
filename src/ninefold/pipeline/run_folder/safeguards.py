"""A run folder as a whole: who may write to it, what a run may not read from it, and what changed since last time."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ninefold.core import formats
from ninefold.core.disk import read_json, write_atomically
from ninefold.core.errors import InputError, RunError
from ninefold.core.redaction import leaves_of, redacted
from ninefold.data.reading.reader import locate_source
from ninefold.pipeline.cache.folders import STAGES

LAST_RUN = Path(STAGES, "last_config.json")
"""The config of the latest run, the stage folders that it names as its inputs, and whether it finished."""
_REPLACED_BY_A_RUN = ("export", "experts", "results.json", "config.json", "metrics.jsonl", "report.html")
_INPUT_KEY = re.compile(
    r"(.*\.)?model|mopd\.teacher|data\.(sft|general|agents|coding|text)|domains\..*\.(file|held_out)"
    r"|harness\.(train|held_out|modules\..*)|envs\..*"
)
_USER_NAMED_SECTIONS = ("domains.", "efforts.", "envs.", "harness.")
_MAX_LINKS = 40
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Lock a run folder for this process. The kernel drops the lock when the process ends, however it ends.

    Inside the block, a full disk is reported as a RunError.
    """
    stages = run_dir / STAGES
    with contextlib.ExitStack() as stack:
        try:
            existing = [name for name in _REPLACED_BY_A_RUN if (run_dir / name).exists()]
            if existing and not stages.is_dir():
                raise InputError(f"run_dir: {run_dir} is not a run folder, and a run would replace its {existing[0]}")
            stages.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context((stages / "lock").open("a"))
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"run_dir: another process is running in {run_dir}") from None
        except OSError as error:
            raise InputError(f"run_dir: cannot write to {run_dir}: {error.strerror}") from error
        try:
            yield
        except (OSError, SafetensorError) as error:
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if is_full or any(words in str(error) for words in ("No space left", "quota exceeded")):
                advice = f"free some space, as with `ninefold prune run_dir={run_dir}`"
                raise RunError(f"the disk that holds {run_dir} is full, so {advice}") from error
            raise


@contextlib.contextmanager
def recording_config(run_dir: Path, config: dict[str, Any]) -> Iterator[None]:
    """Record a run's config, and whether the block finishes. First log how it differs from the last run's."""
    current = flat_config(redacted(config))
    last_run = read_json(run_dir / LAST_RUN) or {}
    _log_changes(last_run.get("keys", current), current)

    stages = (run_dir / STAGES).resolve()
    inputs = [path.resolve() for _, path in _input_paths(config)]
    stages_read = {path.relative_to(stages).parts[0] for path in inputs if stages in path.parents}
    record = formats.LAST_RUN.stamped({"keys": current, "reads": sorted(stages_read)})
    write_atomically(run_dir / LAST_RUN, json.dumps(record | {"finished": False}))
    yield
    write_atomically(run_dir / LAST_RUN, json.dumps(record | {"finished": True}))


def _log_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    # A key that only one side has is a new or a retired setting, except where users name the keys.
    keys = [key for key in after | before if key.startswith(_USER_NAMED_SECTIONS) or (key in after and key in before)]
    changed = [key for key in keys if before.get(key) != after.get(key)]
    if changed:
        before = redacted(before)
        changes = "".join(f"\n  {key}: {before.get(key)} -> {after.get(key)}" for key in changed)
        _log.warning("The config has changed. Stages that depend on it are redone, in new folders.%s", changes)


def flat_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config's values by their dotted keys. `run_dir` is None, since a run folder may be moved."""
    return dict(_flatten(config | {"run_dir": None}))


def check_inputs(run_dir: Path, config: dict[str, Any]) -> None:
    """Refuse a run that reads something which it would replace, by whatever links it is reached."""
    replaced = {name: (run_dir.resolve() / name, (run_dir / name).resolve()) for name in _REPLACED_BY_A_RUN}
    for key, source in _input_paths(config):
        files = source.iterdir() if key.endswith("model") and source.is_dir() else ()
        traversed = {real_path for path in (source, *files) for real_path in _traversed_paths(path.absolute())}
        for name, outputs in replaced.items():
            if traversed.intersection(outputs):
                raise InputError(
                    f"{key}: {source} depends on {run_dir / name}, which this run would replace; "
                    "choose another run_dir, or copy it elsewhere"
                )


def _input_paths(config: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    """Yield each file or folder that a config names to be read, with its key."""
    for leaf in leaves_of(config):
        if isinstance(leaf.value, str) and leaf.value and _INPUT_KEY.fullmatch(leaf.key):
            is_data_source = leaf.key.startswith(("data.", "domains.")) and not leaf.key.endswith("model")
            path = locate_source(leaf.value)[0] if is_data_source else leaf.value
            if path and os.path.exists(path):
                yield leaf.key, Path(path)


def _traversed_paths(path: Path, links: int = 0) -> Iterator[Path]:
    """Yield every folder, link and file that opening an absolute path goes through."""
    for step in (path, *path.parents):
        real_path = step.parent.resolve() / step.name
        yield real_path
        if real_path.is_symlink() and links < _MAX_LINKS:
            yield from _traversed_paths(real_path.parent / os.readlink(real_path), links + 1)


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
