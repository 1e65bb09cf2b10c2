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
    """Inside the block, replace an error whose traceback would show a secret by one that shows a placeholder."""
    try:
        yield
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        if redacted(text) == text:
            raise
        for error_type in (InputError, RunError, ServiceLost):
            if isinstance(error, error_type):
                raise error_type(redacted(str(error))) from None
        raise RuntimeError(f"this error held a secret, which is left out:\n{redacted(text)}") from None


@contextlib.contextmanager
def redacted_logs() -> Iterator[None]:
    """Inside the block, replace the secrets in every log record by placeholders.

    Records are changed as they are made, since libraries and a user's program have handlers of their own.
    """
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*args: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*args, **options)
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

    logging.setLogRecordFactory(make_redacted_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
