"""Keeping secrets out of what a command logs or raises."""

import contextlib
import logging
import logging.handlers
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ninefold.core.errors import InputError, RunError, ServiceLost
from ninefold.core.redaction import redacted

_LOG_FILE_BYTES = 10 * 2**20


class RedactedLogFiles:
    """A folder of logs with no secrets. One that grows large moves to `NAME.1`, in place of its older part."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._files: dict[str, logging.Handler] = {}

    def write(self, name: str, text: str) -> None:
        """Append to a log. No file is made until then, and a full disk loses only the text."""
        with contextlib.suppress(OSError):
            if name not in self._files:
                self._folder.mkdir(exist_ok=True)
                self._files[name] = _QuietFile(self._folder / name, "a", _LOG_FILE_BYTES, 1, "utf-8")
            self._files[name].handle(logging.makeLogRecord({"msg": redacted(text)}))

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                self._files.popitem()[1].close()


class _QuietFile(logging.handlers.RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The default would print a traceback for every line that cannot be written."""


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
