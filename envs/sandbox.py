"""Runs model-written Python in pydantic-monty: no files, no network, and limits on time and memory."""

import atexit
import functools
from dataclasses import dataclass

from pydantic_monty import CollectString, Monty, MontyCrashedError, MontyError, ResourceLimits

LIMITS: ResourceLimits = {"max_feed_duration_secs": 1.0, "max_memory": 64 << 20, "max_recursion_depth": 200}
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
    except MontyCrashedError as error:
        return Outcome(error="TimeoutError" if error.timed_out else "the interpreter crashed")
    except MontyError as error:
        return Outcome(error=type(error.exception()).__name__)
    return Outcome(tuple(value if type(value) is int and value.bit_length() < 1024 else None for value in results))


@functools.cache
def _pool() -> Monty:
    pool = Monty(max_processes=1, request_timeout=_WATCHDOG_SECONDS).__enter__()
    atexit.register(pool.__exit__, None, None, None)
    return pool
