"""The host's main loop: it loads the environment, and plays many episodes at once in one event loop.

Its settings are a line of JSON on standard input, and it exits when that closes. Each connection to its socket brings
one request, and gets one line of JSON back. Hanging up cancels the request. Until the answer come lines that say
that the host is alive: TICK while its event loop runs, and BLOCKED in reply to POKE while something blocks it.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from types import FrameType
from typing import Any

from . import network
from .errors import Reported, describe, is_outage, refusals
from .loading import Adapter, load

TICK = b"tick\n"
BLOCKED = b"blocked\n"
TICK_SECONDS = 0.2
POKE = signal.SIGUSR2
EXIT_SECONDS = 10.0
_MAX_REQUEST_BYTES = 1 << 30


class _Host:
    """Answers the requests about one environment."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._seconds = settings["seconds"]
        self._writers: set[asyncio.StreamWriter] = set()
        self._blocker: asyncio.Task[Any] | None = None
        self._blocked_since = 0.0
        self._is_answering_poke = False
        self._adapter: Adapter | None = None
        self._loaded: dict[str, Any]
        refusals.set([])
        # Outside the event loop, since an environment may run one of its own to load.
        try:
            self._adapter, fingerprint = load(settings)
            self._loaded = {"result": fingerprint}
        except BaseException as error:
            self._loaded = _failure(error, refusals.get())

    async def serve(self, listener: socket.socket, closed: threading.Event) -> None:
        signal.signal(POKE, self._interrupt_if_stuck)
        try:
            if self._adapter:
                await self._adapter.start()
        except Exception as error:
            self._loaded = _failure(error, refusals.get())
        await asyncio.start_unix_server(self._answer, sock=listener, limit=_MAX_REQUEST_BYTES, backlog=socket.SOMAXCONN)
        while not closed.is_set():
            self._blocker = None
            self._tell_all(TICK)
            await asyncio.sleep(TICK_SECONDS)
        if self._adapter:
            await self._adapter.stop()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            self._writers.add(writer)
            try:
                work = asyncio.create_task(self._outcome(await reader.readline()))
                hung_up = asyncio.create_task(_hang_up(reader))
                hung_up.add_done_callback(lambda _: work.cancel())
                outcome = await work
            finally:
                self._writers.remove(writer)
            # A data set's dates and the like become text, as in the library's own environment server.
            writer.write(json.dumps(outcome, default=_plain).encode() + b"\n")
            await writer.drain()

    async def _outcome(self, line: bytes) -> dict[str, Any]:
        # Each request is a task with its own context, so one episode's refusal excuses no other.
        refused: list[str] = []
        refusals.set(refused)
        try:
            request = json.loads(line)
            command = request.pop("command")
            if command == "load" or self._adapter is None:
                return self._loaded
            if command == "tasks":
                # In a thread, since it may take as long as loading does.
                return {"result": await asyncio.to_thread(self._adapter.tasks)}
            result = await self._adapter.play(**request)
            if result["error"] and refused:
                raise Reported(result["error"])
            return {"result": result}
        except BaseException as error:
            return _failure(error, refused)

    def _interrupt_if_stuck(self, number: int, frame: FrameType | None) -> None:
        """Fail the one episode that has blocked the event loop for too long, so that the others go on."""
        # Each waiting episode pokes. An error raised inside a write would close that episode's connection instead.
        if self._is_answering_poke:
            return
        self._is_answering_poke = True
        try:
            self._tell_all(BLOCKED)
        finally:
            self._is_answering_poke = False
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        if task is not self._blocker:
            self._blocker = task
            self._blocked_since = time.monotonic()
        elif task and time.monotonic() - self._blocked_since > self._seconds:
            self._blocker = None
            raise Reported(f"it took more than rollout.call_timeout={self._seconds:g} seconds")

    def _tell_all(self, line: bytes) -> None:
        for writer in list(self._writers):
            if not writer.is_closing():
                writer.write(line)


async def _hang_up(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(ConnectionError):
        await reader.read()


def _failure(error: BaseException, refused: list[str]) -> dict[str, Any]:
    """An error that follows a refusal is taken to come of it. That is the config's fault, and not the policy's."""
    return {"error": refused[-1] if refused else describe(error), "outage": bool(refused) or is_outage(error)}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _exit_with_parent(pipe: int, address: str, closed: threading.Event) -> None:
    os.read(pipe, 1)
    # An actor is killed, and cannot remove these itself.
    with contextlib.suppress(OSError):
        os.remove(address)
        os.rmdir(os.path.dirname(address))
    closed.set()
    time.sleep(EXIT_SECONDS)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Run the host."""
    settings = json.loads(sys.stdin.readline())
    listener = socket.socket(fileno=settings["listener"])
    listener.set_inheritable(False)
    closed = threading.Event()
    threading.Thread(target=_exit_with_parent, args=(os.dup(0), listener.getsockname(), closed), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path += settings["folders"]
    # A taskset's tools are programs, which import it again.
    os.environ["PYTHONPATH"] = os.pathsep.join(settings["folders"])
    if not settings["network"]:
        network.confine(settings["key"])

    host = _Host(settings)
    loop = asyncio.new_event_loop()
    serving = loop.create_task(host.serve(listener, closed))
    while not serving.done():
        # An episode's `sys.exit` leaves the event loop, and must end only that episode.
        with contextlib.suppress(SystemExit):
            loop.run_until_complete(serving)
