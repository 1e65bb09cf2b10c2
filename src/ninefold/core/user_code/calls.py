"""Calls into a user's code: each has a time limit, cannot exit the process, and is retried if its service is lost."""

import contextlib
import sysconfig
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ninefold.core.errors import ServiceLost, first_line
from ninefold.core.interrupts import Interrupted
from ninefold.core.user_code.time_limits import TimeIsUp, exiting_after, within

T = TypeVar("T")
_LIBRARIES = (str(Path(__file__).parents[2]), *map(sysconfig.get_path, ("stdlib", "purelib")), "<")
_GRACE_SECONDS = 10.0


@dataclass
class CallRules:
    """How this process makes such calls."""

    seconds: float = 300.0
    retries: int = 3
    first_wait: float = 1.0
    """Seconds before the first retry. Each later one waits twice as long."""
    expendable: bool = False
    """Whether to end the process if a call cannot be interrupted. An actor is replaced; the driver is not."""


RULES = CallRules()
_down: set[str] = set()


class CallFailed(Exception):
    """A user's code exited, ran out of time or gave a bad value. The message says it all."""


class _StillLost(ServiceLost):
    """A lost service that has had its retries."""


def call_user(name: str, function: Callable[[], T]) -> T:
    """Return what `function` does. Its exceptions pass through, and `name` says what it is in messages."""
    return retried(name, lambda: _limited(name, function))


def retried(name: str, function: Callable[[], T]) -> T:
    """Call `function` again while it raises ServiceLost.

    Once a call has used up its retries, others of that `name` get none until one succeeds. An outage then costs one
    wait, and not one for each episode.
    """
    retries = 0
    while True:
        try:
            result = function()
        except _StillLost:
            raise
        except ServiceLost as error:
            if name in _down or retries >= RULES.retries:
                _down.add(name)
                raise _StillLost(f"{name}: {first_line(error)}") from error
            time.sleep(RULES.first_wait * 2**retries)
            retries += 1
        else:
            _down.discard(name)
            return result


def explain(error: BaseException) -> str:
    """An error in one line, with its place: in the user's file if it passed through one."""
    if isinstance(error, CallFailed):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}{place_of(error) or place_of(error, skipped=())}"


def _limited(name: str, function: Callable[[], T]) -> T:
    seconds = RULES.seconds
    try:
        with exiting_after(seconds + _GRACE_SECONDS) if RULES.expendable else contextlib.nullcontext():
            return within(seconds, function)
    except (Exception, KeyboardInterrupt, Interrupted):
        raise
    except TimeIsUp as error:
        raise CallFailed(f"{name} took more than rollout.call_timeout={seconds:g} seconds{place_of(error)}") from None
    except BaseException as error:
        raise CallFailed(f"{name} raised {error!r}{place_of(error)}") from None


def place_of(error: BaseException, skipped: tuple[str, ...] = _LIBRARIES) -> str:
    """The last line of a user's file that an error passed through, as " (FILE, line N)". Empty if there is none."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(skipped)]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
