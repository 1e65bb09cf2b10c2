"""Keeping secrets out of what a command logs or raises."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from typing import Any

from ninefold.core.errors import InputError, RunError, ServiceLost
from ninefold.core.redaction import redacted


@contextlib.contextmanager
def redacted_errors() -> Iterator[None]:
    """An error whose traceback would show a secret is replaced by one that shows the placeholder."""
    try:
        yield
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        if redacted(text) == text:
            raise
        for kind in (InputError, RunError, ServiceLost):
            if isinstance(error, kind):
                raise kind(redacted(str(error))) from None
        raise RuntimeError(f"this error held a secret, which is left out:\n{redacted(text)}") from None


@contextlib.contextmanager
def redacted_logs() -> Iterator[None]:
    """Records are changed as they are made, since libraries and a user's program have handlers of their own."""
    make = logging.getLogRecordFactory()

    def make_redacted(*args: Any, **options: Any) -> logging.LogRecord:
        record = make(*args, **options)
        # A message that does not fit its arguments is for the handler to report.
        with contextlib.suppress(TypeError, ValueError, KeyError):
            text = record.getMessage()
            if record.exc_info:
                text += "\n" + logging.Formatter().formatException(record.exc_info)
            if redacted(text) != text:
                record.msg = redacted(text)
                record.args = ()
                record.exc_info = None
        return record

    logging.setLogRecordFactory(make_redacted)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make)
