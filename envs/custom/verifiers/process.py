"""The process that hosts a `verifiers` environment, from outside. `ninefold_host/serving.py` is its other end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from ninefold.core.errors import ServiceLost
from ninefold.core.user_code.calls import CALL_LIMITS, CallFailed
from ninefold.envs.custom.verifiers.ninefold_host.serving import BLOCKED, EXIT_SECONDS, POKE, TICK, TICK_SECONDS

LOAD_SECONDS = 1800.0
"""The time limit on loading, which may download a data set."""
GRACE_SECONDS = 10.0
"""How long after the time limit a host that ignores interruption is killed."""
_START = "import sys; sys.path[0] = sys.argv[1]; from ninefold_host.serving import main; del sys.path[0]; main()"
_QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


class HostProcess:
    """One running host. Any number of threads may make requests at once.

    A request that fails raises CallFailed, or ServiceLost where the policy is not known to be at fault.
    """

    def __init__(self, python: str, settings: dict[str, Any]) -> None:
        """Start the host, and wait until it has loaded the environment."""
        self._seconds = CALL_LIMITS.seconds
        self._last_line: deque[str] = deque(maxlen=1)
        self._lock = threading.Lock()
        self._running = 0
        self._running_at_death = 0
        folder = tempfile.TemporaryDirectory(prefix="ninefold-")
        self._address = os.path.join(folder.name, "host")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen(socket.SOMAXCONN)
            self._process = subprocess.Popen(
                [python, "-c", _START, str(Path(__file__).parent)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=_variables(network=settings["network"]),
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            settings = settings | {"listener": listener.fileno(), "seconds": self._seconds}
        self.close = weakref.finalize(self, _stop, self._process, folder)
        self._reader = threading.Thread(target=_keep_lines, args=(self._process.stdout, self._last_line), daemon=True)
        self._reader.start()
        try:
            assert self._process.stdin
            # Not on the command line, where others could read a key among the arguments.
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(settings).encode() + b"\n")
                self._process.stdin.flush()
            self.fingerprint: dict[str, str] = self._request({"command": "load"})
        except BaseException:
            self.close()
            raise

    @property
    def is_alive(self) -> bool:
        return not self._running_at_death and self._process.poll() is None

    def tasks(self) -> dict[str, list[dict[str, Any]]]:
        """Return the environment's `train` and `held_out` tasks."""
        return dict(self._request({"command": "tasks"}))

    def play(self, row: dict[str, Any], url: str, key: str, on_tick: Callable[[], None]) -> dict[str, Any]:
        """Play one episode. `on_tick` is called after each TICK_SECONDS that the host runs, and may raise to end it."""
        return dict(self._request({"command": "play", "row": row, "url": url, "key": key}, on_tick))

    def _request(self, request: dict[str, Any], on_tick: Callable[[], None] | None = None) -> Any:
        with self._lock:
            self._running += 1
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                outcome = self._exchange(connection, request, on_tick)
            if outcome is None:
                raise self._death()
        finally:
            with self._lock:
                self._running -= 1
        if "error" in outcome:
            raise (ServiceLost if outcome["outage"] else CallFailed)(outcome["error"])
        return outcome["result"]

    def _exchange(self, connection: socket.socket, request: dict[str, Any], on_tick: Callable[[], None] | None) -> Any:
        """Return the host's answer, or None if it has died or is past all help."""
        limit = self._seconds + GRACE_SECONDS if on_tick else LOAD_SECONDS
        deadline = time.monotonic() + limit
        with contextlib.suppress(ConnectionError, FileNotFoundError, TimeoutError):
            connection.connect(self._address)
            connection.settimeout(limit)
            connection.sendall(json.dumps(request).encode() + b"\n")
            for line in _lines_or_silence(connection):
                if line not in (None, TICK, BLOCKED):
                    return json.loads(line or b"")
                if self._process.poll() is not None or time.monotonic() > deadline:
                    break
                if on_tick and line is None:
                    self._process.send_signal(POKE)
                elif on_tick:
                    deadline = time.monotonic() + limit
                    if line == TICK:
                        on_tick()
        return None

    def _death(self) -> Exception:
        """End the host, and return the error for a request that it took with it."""
        with self._lock:
            self._running_at_death = self._running_at_death or self._running
        try:
            what = f"exited with status {self._process.wait(timeout=1)}"
        except subprocess.TimeoutExpired:
            what = "hung"
        _kill(self._process)
        self._reader.join(timeout=1)
        last_words = "".join(f": {line.strip()}" for line in list(self._last_line))
        # Of several episodes, there is no telling which one did it.
        return (CallFailed if self._running_at_death == 1 else ServiceLost)(f"its process {what}{last_words}")


def _lines_or_silence(connection: socket.socket) -> Iterator[bytes | None]:
    """Yield each line until the connection closes, and None whenever several ticks are overdue."""
    connection.settimeout(3 * TICK_SECONDS)
    pending = bytearray()
    while True:
        try:
            chunk = connection.recv(1 << 20)
        except TimeoutError:
            yield None
            continue
        if not chunk:
            return
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(pending) + end + b"\n"
            pending.clear()
        pending += rest


def _variables(*, network: bool) -> dict[str, str]:
    """Return the host's environment variables: ours, less what belongs to this interpreter."""
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    if not network:
        # A proxy would hide where a connection goes.
        variables = {name: value for name, value in variables.items() if not name.lower().endswith("_proxy")}
    direct = ",".join(filter(None, ["127.0.0.1", variables.get("no_proxy") or variables.get("NO_PROXY")]))
    return variables | _QUIET | {"no_proxy": direct, "NO_PROXY": direct, "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}


def _keep_lines(pipe: IO[bytes], lines: deque[str]) -> None:
    with pipe:
        for line in iter(lambda: pipe.readline(1000), b""):
            lines.append(line.decode(errors="replace"))


def _stop(process: "subprocess.Popen[bytes]", folder: "tempfile.TemporaryDirectory[str]") -> None:
    """Let the environment tear itself down, and then end whatever is left of it."""
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)
    _kill(process)
    folder.cleanup()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """End the host, and the programs that it started, which may outlive it."""
    # Once the host has been reaped, another process could have its number.
    if process.returncode is None or not psutil.pid_exists(process.pid):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
