"""The errors that a user is meant to see."""


class InputError(Exception):
    """Bad configuration or data. The message names the key, or the file and row."""


class RunError(Exception):
    """The run cannot go on for now. What it has saved is intact."""


class ServiceLost(Exception):
    """A service that an episode needs is down, through no fault of the policy's.

    The call is tried again. If the service stays down, the episode is left out rather than scored.
    """


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in a one-line message."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
