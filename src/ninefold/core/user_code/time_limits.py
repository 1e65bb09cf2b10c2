"""A time limit on one function call.

On the main thread the call stays there and a signal interrupts it, since graders such as math-verify set alarms of
their own and work nowhere else. Signals reach no other thread, so there the call gets a thread that can be abandoned.
"""

import contextlib
import ctypes
import faulthandler
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
# SIGURG is ignored by default, and the called code may need SIGALRM for itself.
_SIGNAL = signal.SIGURG
_POLL_SECONDS = 0.1
_deadline: float | None = None


class TimeLimitExceeded(BaseException):
    """Raised inside a call that runs too long. It is no Exception, so the call's own handlers let it through."""


def run_with_time_limit(seconds: float, function: Callable[[], T]) -> T:
    """Return `function()`, or raise TimeLimitExceeded after `seconds`."""
    if threading.current_thread() is not threading.main_thread():
        return _run_in_thread(seconds, function)
    global _deadline
    _start_watchdog()
    outer_deadline = _deadline
    deadline = time.monotonic() + seconds
    try:
        try:
            _deadline = deadline
            result = function()
        finally:
            _deadline = outer_deadline
    except TimeLimitExceeded:
        # The signal may have come before the line above.
        _deadline = outer_deadline
        raise
    if time.monotonic() > deadline:
        # It caught the interruption, so its result is that of half a call.
        raise TimeLimitExceeded
    return result


@contextlib.contextmanager
def exit_after(seconds: float) -> Iterator[None]:
    """End this process if the main thread's block outlasts `seconds`, even in C code that holds the GIL."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _is_overdue() -> bool:
    deadline = _deadline
    return deadline is not None and time.monotonic() > deadline


@functools.cache
def _start_watchdog() -> None:
    """Start, once, the thread that signals the main thread whenever its deadline has passed."""
    main_thread = threading.get_ident()

    def interrupt(*_: object) -> None:
        if _is_overdue():
            raise TimeLimitExceeded

    def watch() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            if _is_overdue():
                signal.pthread_kill(main_thread, _SIGNAL)

    signal.signal(_SIGNAL, interrupt)
    threading.Thread(target=watch, name="time-limits", daemon=True).start()


def _run_in_thread(seconds: float, function: Callable[[], T]) -> T:
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        # Left alone, an endless loop would take its share of the GIL for the rest of the run.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimeLimitExceeded)
        )
        raise TimeLimitExceeded
    if errors:
        raise errors[0]
    return results[0]
