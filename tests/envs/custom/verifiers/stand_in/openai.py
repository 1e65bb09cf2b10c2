"""The real one takes a second to import in each host."""

import contextlib
import types


class APIError(Exception):
    pass


def AsyncOpenAI(**options):
    return contextlib.nullcontext(types.SimpleNamespace(**options))
