"""How the host describes what went wrong."""

import os
import socket
import sysconfig
import traceback
from contextvars import ContextVar
from pathlib import Path

_NOT_THE_USERS = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
_SOCKET_ERRORS = (ConnectionRefusedError, ConnectionResetError, ConnectionAbortedError, socket.gaierror)
_MAX_CHARACTERS = 300

refusals: ContextVar[list[str]] = ContextVar("refusals")
"""What the running request has been kept from doing, each with the setting that would allow it."""


class Reported(BaseException):
    """A failure whose message is complete. It is no Exception, so that a tool or a rubric does not swallow it."""


class Outage(Reported):
    """A service failed, which says nothing about the policy."""


def refuse(advice: str) -> str:
    """Note a refusal against the running request, and return its text."""
    refusals.get([]).append(advice)
    return advice


def describe(error: BaseException) -> str:
    """Describe an error's first cause in one line, with the last line of the user's that it passed through."""
    if isinstance(error, Reported):
        return str(error)
    chain = _chain(error)
    frames = [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)]
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    location = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    cause = next((each for each in reversed(chain) if str(each)), error)
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:_MAX_CHARACTERS]}{location}"


def is_outage(error: BaseException) -> bool:
    """Whether an error comes of a failed connection, or of a status that says a server will not serve."""
    for each in _chain(error):
        status = getattr(getattr(each, "response", None), "status_code", None) or getattr(each, "status_code", None)
        if isinstance(each, (Outage, *_SOCKET_ERRORS)) or is_outage_status(status):
            return True
    return False


def is_outage_status(status: object) -> bool:
    """Whether an HTTP status says that a server is overloaded or broken, or refuses the key."""
    return isinstance(status, int) and (status in (401, 429) or status >= 500)


def _chain(error: BaseException) -> list[BaseException]:
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return chain
