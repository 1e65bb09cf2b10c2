"""Graceful stops: Ctrl-C and SIGTERM take effect at the next point where the work can be saved."""

import contextlib
import logging
import signal
from collections.abc import Iterator

_log = logging.getLogger(__name__)
_pending_signals: list[int] = []


class Interrupted(BaseException):
    """Raised by `check` once a stop has been requested. `status` is the exit status for the signal."""

    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number


def check() -> None:
    """Raise Interrupted if a stop has been requested. Call it where the work can be resumed."""
    if _pending_signals:
        raise Interrupted(_pending_signals[0])


def request(signal_number: int = signal.SIGTERM) -> None:
    """Request a stop, as if this signal had arrived."""
    _pending_signals.append(signal_number)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Inside the block, the first Ctrl-C or SIGTERM only requests a stop, which `check` or its end acts on."""

    def handle(signal_number: int, _: object) -> None:
        if _pending_signals:
            # A second signal does not wait.
            raise KeyboardInterrupt
        request(signal_number)
        _log.warning("Saving, and then stopping. The same command goes on from here.")

    old_handlers = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
        # A stop that came after the last check must not be lost, or a sweep would go on to its next run.
        check()
    finally:
        _pending_signals.clear()
        for signal_number, handler in old_handlers.items():
            signal.signal(signal_number, handler)
