"""Compares algebra with math-verify, which runs in a child process, `math_verify_worker.py`.

math-verify's own time-outs are signals, which work only on a main thread and cannot stop everything. A child can be
killed.
"""

import atexit
import functools
import json
import select
import subprocess
import sys
import threading
from fractions import Fraction
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 5.0
_START_TIMEOUT_SECONDS = 120.0
_lock = threading.Lock()


class TimedOut(Exception):
    """An expression took too long to work out."""


def equal(given: str, expected: str) -> bool:
    """Whether two expressions, equations or sets are equal."""
    return bool(_call_worker("equal", given, expected))


def is_unsimplified(given: str, expected: str, form: str, *question_expressions: str) -> bool:
    """Whether a right value copies the question, leaves arithmetic undone, or is not in the `form` asked for."""
    return bool(_call_worker("is_unsimplified", given, expected, form, *question_expressions))


def evaluate(text: str) -> Fraction | None:
    """Return the value of a real constant, to a float's precision."""
    value = _call_worker("evaluate", text)
    return None if value is None else Fraction(value)


def _call_worker(*request: str) -> Any:
    reply = _cached_reply(request)
    if reply is None:
        raise TimedOut
    return json.loads(reply)


@functools.lru_cache(maxsize=4096)
def _cached_reply(request: tuple[str, ...]) -> str | None:
    """Return the worker's reply, or None after a time-out, which is cached like any other result."""
    with _lock:
        worker = _worker()
        assert worker.stdin is not None
        print(json.dumps(request), file=worker.stdin, flush=True)
        line = _read_line(worker, TIMEOUT_SECONDS)
        if line:
            return line
        _stop(worker)
        _worker.cache_clear()
        if line is None:
            return None
        raise RuntimeError("the math-verify process died")


@functools.cache
def _worker() -> "subprocess.Popen[str]":
    # -P keeps this folder's modules from shadowing the standard library's.
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_verify_worker.py"))]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(_stop, worker)
    if not _read_line(worker, _START_TIMEOUT_SECONDS):
        raise RuntimeError("math-verify did not start")
    return worker


def _read_line(worker: "subprocess.Popen[str]", seconds: float) -> str | None:
    """Return the worker's next line, "" if it has died, or None after `seconds`."""
    assert worker.stdout is not None
    ready, _, _ = select.select([worker.stdout], [], [], seconds)
    return worker.stdout.readline() if ready else None


def _stop(worker: "subprocess.Popen[str]") -> None:
    worker.kill()
    worker.wait()
