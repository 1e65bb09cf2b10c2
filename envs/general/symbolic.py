"""math-verify in a child process.

Its own time-outs are signals, which work only on a main thread and cannot stop everything. A child can be killed.
"""

import atexit
import functools
import json
import logging
import select
import subprocess
import sys
import threading

TIMEOUT_SECONDS = 5.0
_START_SECONDS = 120.0
_lock = threading.Lock()


@functools.lru_cache(maxsize=4096)
def equal(given: str, expected: str) -> bool | None:
    """Whether two expressions are equal, or None if deciding took too long."""
    with _lock:
        child = _child()
        assert child.stdin is not None
        print(json.dumps([given, expected]), file=child.stdin, flush=True)
        line = _read(child, TIMEOUT_SECONDS)
        if line:
            return bool(json.loads(line))
        _stop(child)
        _child.cache_clear()
        if line is None:
            return None
        raise RuntimeError("the math-verify process died")


@functools.cache
def _child() -> "subprocess.Popen[str]":
    # -P keeps this folder's modules from shadowing the standard library's.
    child = subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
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


def _serve() -> None:
    from math_verify import parse, verify

    def compare(*texts: str) -> bool:
        given, expected = (parse(f"\\boxed{{{text.strip('$')}}}", parsing_timeout=None) for text in texts)
        return bool(verify(expected, given, timeout_seconds=None))

    logging.disable(logging.WARNING)
    compare("\\frac{1}{2}", "0.5")  # The parser's slow first call must not count against an answer.
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(compare(*json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
