"""A run folder as a whole: who may write to it, and what changed since the last run."""

import contextlib
import errno
import fcntl
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ninefold.errors import InputError, RunError
from ninefold.rl.disk import write_atomically

_REPLACED = ("export", "experts", "results.json", "config.json", "metrics.jsonl", "report.html")
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def claimed(run_dir: Path, config: dict[str, Any]) -> Iterator[None]:
    """The kernel drops the lock when this process ends, however it ends."""
    stages = run_dir / "stages"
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
            _say_what_differs(stages / "last_config.json", config)
            yield
        except (OSError, SafetensorError) as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if full or any(words in str(error) for words in ("No space left", "quota exceeded")):
                raise RunError(f"the disk that holds {run_dir} is full, so free some space") from error
            raise


def _say_what_differs(path: Path, config: dict[str, Any]) -> None:
    now = dict(_leaves(config | {"run_dir": None}))
    before = json.loads(path.read_text())["keys"] if path.exists() else now
    if keys := [key for key in now | before if before.get(key) != now.get(key)]:
        changes = "".join(f"\n  {key}: {before.get(key)} -> {now.get(key)}" for key in keys)
        _log.warning("The config has changed. Stages that depend on it are redone, in new folders.%s", changes)
    write_atomically(path, json.dumps({"format": 1, "keys": now}))


def _leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
