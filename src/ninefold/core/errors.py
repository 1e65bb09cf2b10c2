"""The errors that a user is meant to see."""


class InputError(Exception):
    """Bad configuration or data. The message names the key, or the file and row."""


class RunError(Exception):
    """The run cannot continue until something outside it is fixed. What it has saved is intact."""


class ServiceLost(Exception):
    """A service that an episode needs is down, through no fault of the policy's.

    The call is tried again. If the service stays down, the episode is left out rather than scored.
    """


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if it has none."""
    for line in str(error).splitlines():
        if line.strip():
            return line.strip()
    return type(error).__name__
