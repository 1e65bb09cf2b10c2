"""Runs `algebra.py`, which holds math-verify, in a child process.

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
_START_SECONDS = 120.0
_lock = threading.Lock()


class TimedOut(Exception):
    """An expression took too long to work out."""


def equal(given: str, expected: str) -> bool:
    """Whether two expressions, equations or sets are equal."""
    return bool(_ask("equal", given, expected))


def is_unworked(given: str, expected: str, form: str, *asked: str) -> bool:
    """Whether an answer that equals the reference leaves work undone. `asked` are the question's expressions."""
    return bool(_ask("is_unworked", given, expected, form, *asked))


def evaluate(text: str) -> Fraction | None:
    """Return the value of a real constant, to a float's precision."""
    value = _ask("evaluate", text)
    return None if value is None else Fraction(value)


def _ask(*request: str) -> Any:
    reply = _reply(request)
    if reply is None:
        raise TimedOut
    return json.loads(reply)


@functools.lru_cache(maxsize=4096)
def _reply(request: tuple[str, ...]) -> str | None:
    """Return the child's reply, or None after a time-out, which is cached like any other result."""
    with _lock:
        child = _child()
        assert child.stdin is not None
        print(json.dumps(request), file=child.stdin, flush=True)
        line = _read(child, TIMEOUT_SECONDS)
        if line:
            return line
        _stop(child)
        _child.cache_clear()
        if line is None:
            return None
        raise RuntimeError("the math-verify process died")


@functools.cache
def _child() -> "subprocess.Popen[str]":
    # -P keeps this folder's modules from shadowing the standard library's.
    command = [sys.executable, "-P", str(Path(__file__).with_name("algebra.py"))]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(_stop, child)
    if not _read(child, _START_SECONDS):
        raise RuntimeError("math-verify did not start")
    return child


def _read(child: "subprocess.Popen[str]", seconds: float) -> str | None:
    assert child.stdout is not None
    return child.stdout.readline() if select.select([child.stdout], [], [], seconds)[0] else None


def _stop(child: "subprocess.Popen[str]") -> None:
    child.kill()
    child.wait()
