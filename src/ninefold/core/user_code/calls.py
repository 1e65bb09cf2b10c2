"""Calls into a user's code: each has a time limit, cannot exit the process, and is retried if its service is lost."""

import contextlib
import os
import sysconfig
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from ninefold.core.errors import ServiceLost, first_line
from ninefold.core.interrupts import Interrupted
from ninefold.core.user_code.coroutines import awaited
from ninefold.core.user_code.time_limits import TimeLimitExceeded, exit_after, run_with_time_limit

T = TypeVar("T")
# Not resolved: tracebacks name `rl/`, `envs/` and the other linked folders by their paths inside the package.
_PACKAGE = Path(__file__).parents[2]
_FOLDERS = (_PACKAGE, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_LIBRARIES = (*(f"{folder}{os.sep}" for folder in _FOLDERS), "<")
"""How the file names of frames that are not the user's start. "<" is for `<string>` and `<frozen ...>`."""
_GRACE_SECONDS = 10.0
"""How long after its time limit a call that ignores the interruption ends its process."""


@dataclass
class CallLimits:
    """The time limit and the retries for this process's calls into a user's code."""

    seconds: float = 300.0
    """The time limit on one call."""
    retries: int = 3
    """How many more times a call is tried after it raises ServiceLost."""
    first_wait: float = 1.0
    """Seconds before the first retry. Each later one waits twice as long."""
    exit_if_stuck: bool = False
    """Whether to end the process if a call cannot be interrupted. An actor is replaced; the driver is not."""


CALL_LIMITS = CallLimits()
_down: set[str] = set()
"""The names of the calls whose service is still down after all its retries."""


class CallFailed(Exception):
    """A user's code exited, ran out of time or returned a bad value. The message is complete without a traceback."""


class _RetriesExhausted(ServiceLost):
    """A service is still down after its retries, so an outer `call_with_retries` does not try again."""


def call_user(name: str, function: Callable[[], T]) -> T:
    """Call a user's function, with the time limit and the retries. `name` says what it is in messages.

    Its own exceptions pass through. A time-out or a `sys.exit` becomes CallFailed. A coroutine is awaited.
    """
    return call_with_retries(name, lambda: _call_with_time_limit(name, lambda: cast(T, awaited(function()))))


def call_with_retries(name: str, function: Callable[[], T]) -> T:
    """Call `function` again while it raises ServiceLost.

    Once a call has used up its retries, others of that `name` get none until one succeeds. An outage then costs one
    wait, and not one for each episode.
    """
    retries = 0
    while True:
        try:
            result = function()
        except _RetriesExhausted:
            raise
        except ServiceLost as error:
            if name in _down or retries >= CALL_LIMITS.retries:
                _down.add(name)
                raise _RetriesExhausted(f"{name}: {first_line(error)}") from error
            time.sleep(CALL_LIMITS.first_wait * 2**retries)
            retries += 1
        else:
            _down.discard(name)
            return result


def describe_error(error: BaseException) -> str:
    """Describe an error in one line, with where it arose: in the user's file, if it passed through one."""
    if isinstance(error, CallFailed):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}{error_location(error) or error_location(error, skipped=())}"


def _call_with_time_limit(name: str, function: Callable[[], T]) -> T:
    seconds = CALL_LIMITS.seconds
    hard_limit = exit_after(seconds + _GRACE_SECONDS) if CALL_LIMITS.exit_if_stuck else contextlib.nullcontext()
    try:
        with hard_limit:
            return run_with_time_limit(seconds, function)
    except (Exception, KeyboardInterrupt, Interrupted):
        raise
    except TimeLimitExceeded as error:
        raise CallFailed(
            f"{name} took more than rollout.call_timeout={seconds:g} seconds{error_location(error)}"
        ) from None
    except BaseException as error:
        raise CallFailed(f"{name} raised {error!r}{error_location(error)}") from None


def error_location(error: BaseException, skipped: tuple[str, ...] = _LIBRARIES) -> str:
    """Return " (FILE, line N)" for the last line of a user's file that an error passed through, or else ""."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(skipped)]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
