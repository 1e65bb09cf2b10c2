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
from ninefold.data.reading.rows import locate
from ninefold.pipeline.cache.folders import STAGES

LAST_RUN = Path(STAGES, "last_config.json")
"""The config of the latest run, the stage folders that it names as its inputs, and whether it finished."""
_REPLACED = ("export", "experts", "results.json", "config.json", "metrics.jsonl", "report.html")
_INPUT_KEY = re.compile(
    r"(.*\.)?model|data\.(sft|general|agents|coding|text)|domains\..*\.(file|held_out)"
    r"|harness\.(train|held_out|modules\..*)|envs\..*"
)
_OPEN_SECTIONS = ("domains.", "efforts.", "envs.", "harness.")
_MOST_LINKS = 40
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Hold the folder for this process. The kernel drops the lock when the process ends, however it ends."""
    stages = run_dir / STAGES
    with contextlib.ExitStack() as stack:
        try:
            taken = [name for name in _REPLACED if (run_dir / name).exists()]
            if taken and not stages.is_dir():
                raise InputError(f"run_dir: {run_dir} is not a run folder, and a run would replace its {taken[0]}")
            stages.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((stages / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"run_dir: another process is running in {run_dir}") from None
        except OSError as error:
            raise InputError(f"run_dir: cannot write to {run_dir}: {error.strerror}") from error
        try:
            yield
        except (OSError, SafetensorError) as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if full or any(words in str(error) for words in ("No space left", "quota exceeded")):
                advice = f"free some space, as with `ninefold prune run_dir={run_dir}`"
                raise RunError(f"the disk that holds {run_dir} is full, so {advice}") from error
            raise


@contextlib.contextmanager
def recorded(run_dir: Path, config: dict[str, Any]) -> Iterator[None]:
    """Around a run: say how its config differs from the last one's, and record it."""
    now = keys_of(redacted(config))
    before = (read_json(run_dir / LAST_RUN) or {}).get("keys", now)
    # A key that only one side has is a new or a retired setting, except where users name the keys.
    keys = [key for key in now | before if key.startswith(_OPEN_SECTIONS) or (key in now and key in before)]
    if changed := [key for key in keys if before.get(key) != now.get(key)]:
        before = redacted(before)
        changes = "".join(f"\n  {key}: {before.get(key)} -> {now.get(key)}" for key in changed)
        _log.warning("The config has changed. Stages that depend on it are redone, in new folders.%s", changes)
    stages = (run_dir / STAGES).resolve()
    read = [path.resolve() for _, path in _inputs(config)]
    own = {path.relative_to(stages).parts[0] for path in read if stages in path.parents}
    facts = {"format": formats.LAST_RUN.version, "keys": now, "reads": sorted(own)}
    write_atomically(run_dir / LAST_RUN, json.dumps(facts | {"finished": False}))
    yield
    write_atomically(run_dir / LAST_RUN, json.dumps(facts | {"finished": True}))


def keys_of(config: dict[str, Any]) -> dict[str, Any]:
    """A config's values by their dotted keys, less the run folder's own place."""
    return dict(_leaves(config | {"run_dir": None}))


def check_inputs(run_dir: Path, config: dict[str, Any]) -> None:
    """Refuse a run that reads something which it would replace, by whatever links it is reached."""
    replaced = {name: (run_dir.resolve() / name, (run_dir / name).resolve()) for name in _REPLACED}
    for key, source in _inputs(config):
        files = source.iterdir() if key.endswith("model") and source.is_dir() else ()
        passed = {place for path in (source, *files) for place in _places_on_the_way(path.absolute())}
        for name, places in replaced.items():
            if passed.intersection(places):
                raise InputError(
                    f"{key}: {source} depends on {run_dir / name}, which this run would replace; "
                    "choose another run_dir, or copy it elsewhere"
                )


def _inputs(config: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    """Each file or folder that a config names to be read, with its key."""
    for leaf in leaves_of(config):
        if isinstance(leaf.value, str) and leaf.value and _INPUT_KEY.fullmatch(leaf.key):
            is_rows = leaf.key.startswith(("data.", "domains.")) and not leaf.key.endswith("model")
            path = locate(leaf.value)[0] if is_rows else leaf.value
            if path and os.path.exists(path):
                yield leaf.key, Path(path)


def _places_on_the_way(path: Path, links: int = 0) -> Iterator[Path]:
    """Every folder, link and file that opening an absolute path goes through."""
    for step in (path, *path.parents):
        place = step.parent.resolve() / step.name
        yield place
        if place.is_symlink() and links < _MOST_LINKS:
            yield from _places_on_the_way(place.parent / os.readlink(place), links + 1)


def _leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
