"""Running a user's coroutines. They all share one event loop, so a client that one opens serves the next."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable
from concurrent import futures
from typing import Any

_POLL_SECONDS = 0.1
_STARTING = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def awaited(result: Any) -> Any:
    """Return a call's result, after waiting for it if it is awaitable. A time limit cancels it."""
    if not inspect.isawaitable(result):
        return result
    future = asyncio.run_coroutine_threadsafe(_outcome(result), _loop())
    try:
        # A thread takes the time limit's exception only between waits.
        while not future.done():
            futures.wait([future], _POLL_SECONDS)
    finally:
        future.cancel()
    value, error = future.result()
    if error:
        raise error
    return value


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Return the value or the error. A SystemExit would otherwise end the loop, for every later call too."""
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


def _loop() -> asyncio.AbstractEventLoop:
    with _STARTING:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="user-coroutines", daemon=True).start()
    return _loops[0]
