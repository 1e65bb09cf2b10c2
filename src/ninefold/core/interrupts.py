"""Ctrl-C and SIGTERM as a request, which work honours at the next point where it can be saved."""

import contextlib
import logging
import signal
from collections.abc import Iterator

_log = logging.getLogger(__name__)
_requests: list[int] = []


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


def check() -> None:
    if _requests:
        raise Interrupted(_requests[0])


def request(number: int = signal.SIGTERM) -> None:
    _requests.append(number)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    def handle(number: int, _: object) -> None:
        if _requests:
            # A second signal does not wait.
            raise KeyboardInterrupt
        request(number)
        _log.warning("Saving, and then stopping. The same command goes on from here.")

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        _requests.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
