"""Runs model-written Python in pydantic-monty: no files, no network, and limits on time and memory."""

import atexit
import functools
from dataclasses import dataclass

from pydantic_monty import CollectString, Monty, MontyCrashedError, MontyError, ResourceLimits

_MAX_SECONDS = 1.0
LIMITS: ResourceLimits = {"max_feed_duration_secs": _MAX_SECONDS, "max_memory": 64 << 20, "max_recursion_depth": 200}
_MAX_PRINTED_BYTES = 1 << 16
_WATCHDOG_SECONDS = 10.0


@dataclass(frozen=True)
class Outcome:
    values: tuple[int | None, ...] = ()
    """One for each input. Anything but an exact int is None, so an object cannot claim to equal the answer."""
    error: str | None = None


@functools.lru_cache(maxsize=1 << 15)
def apply(source: str, function: str, inputs: tuple[int, ...]) -> Outcome:
    """Call `function` from `source` on each input. Expected values never enter the sandbox."""
    printed = CollectString(_MAX_PRINTED_BYTES)
    calls = ", ".join(f"{function}({value})" for value in inputs)
    try:
        with _pool().checkout(limits=LIMITS, os_policy={"sleep": "zero"}) as session:
            session.feed_run(source, print_callback=printed)
            results = session.feed_run(f"[{calls}]", print_callback=printed)
    except MontyError as error:
        return Outcome(error=_name(error))
    return Outcome(tuple(value if type(value) is int and value.bit_length() < 1024 else None for value in results))


def run_script(source: str, seconds: float) -> str:
    """What the program printed, and then the error that ended it. It gets no more time than `LIMITS` allows."""
    printed, limits, failure = CollectString(_MAX_PRINTED_BYTES), LIMITS.copy(), ""
    limits["max_feed_duration_secs"] = min(max(seconds, 0.001), _MAX_SECONDS)
    try:
        with _pool().checkout(limits=limits, os_policy={"sleep": "zero"}) as session:
            session.feed_run(source, print_callback=printed)
    except MontyError as error:
        failure = _name(error)
    return printed.output + failure


def _name(error: MontyError) -> str:
    if isinstance(error, MontyCrashedError):
        return "TimeoutError" if error.timed_out else "the interpreter crashed"
    return type(error.exception()).__name__


@functools.cache
def _pool() -> Monty:
    pool = Monty(max_processes=1, request_timeout=_WATCHDOG_SECONDS).__enter__()
    atexit.register(pool.__exit__, None, None, None)
    return pool
