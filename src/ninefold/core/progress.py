"""Progress lines for work that may or may not take long."""

import logging
import time

SECONDS_BETWEEN_LINES = 30.0
_log = logging.getLogger(__name__)


class Progress:
    """Logs how far some work has got, at most twice a minute. Work that is soon done logs nothing."""

    def __init__(self, what: str) -> None:
        """`what` is a message with a `%d` for the count that is done, and one for the total."""
        self._what = what
        self._started = time.monotonic()
        self._last = self._started

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        if total and now - self._last >= SECONDS_BETWEEN_LINES:
            self._last = now
            _log.info("%s, after %.0f s.", self._what % (done, total), now - self._started)
