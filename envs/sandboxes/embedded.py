"""The sandbox back end that needs only pip: pydantic-monty, a subset of Python with no shell or way to the host."""

import atexit
import contextlib
import functools
import io
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic_monty import (
    CollectString,
    MemoryFile,
    Monty,
    MontyCrashedError,
    MontyError,
    MontySession,
    OSAccess,
    ResourceLimits,
)

from ninefold.core.errors import first_line
from ninefold.envs.sandboxes import archive
from ninefold.envs.sandboxes.base import ExecResult, Limit, Sandbox, SandboxError, SandboxLimits

QUICK_LIMITS = SandboxLimits(seconds=1.0, memory_bytes=64 << 20)
"""For a snippet or a small function."""
_WATCHDOG_SECONDS = 30.0
_LIMITS_BY_ERROR: dict[str, Limit] = {"TimeoutError": "time", "MemoryError": "memory"}


class EmbeddedSandbox(Sandbox):
    """Runs one command, `python FILE`. The last line of a failed program's output is `ErrorName: message`."""

    def _run(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        limits = self.limits
        files = self.files()
        argv = shlex.split(command)
        if len(argv) != 2 or argv[0] != "python" or argv[1] not in files:
            return ExecResult("the only command is `python FILE`\n", 127), self._archive
        source = files[argv[1]].decode(errors="replace")
        memory_files = [MemoryFile(path, content) for path, content in files.items()]
        disk = OSAccess(memory_files, root_dir="/app", max_sleep=0, max_total_file_bytes=limits.disk_bytes)
        printed = io.StringIO()

        def collect(stream: str, text: str) -> None:
            # A program cannot be stopped from here, so a flood is dropped until the program ends or times out.
            printed.write(text[: limits.output_bytes + 1 - printed.tell()])

        failure = ""
        limit: Limit | None = None
        try:
            with _session(limits, seconds) as session:
                session.feed_run(source, print_callback=collect, os=disk, cwd="/app")
        except MontyError as error:
            name = _error_name(error)
            message = first_line(error).removeprefix(f"{name}: ")
            failure = f"{name}: {message}\n"
            limit = _LIMITS_BY_ERROR.get(name)
        if printed.tell() > limits.output_bytes:
            limit = "output"

        after = _workspace_files(disk)
        changes = {path: after.get(path) for path in files | after if after.get(path) != files.get(path)}
        try:
            workspace = archive.with_changes(self._archive, changes) if changes else self._archive
        except ValueError:
            workspace = self._archive
            limit = "disk"
        status = 1 if failure else 0
        return ExecResult(printed.getvalue() + failure, status, limit), workspace

    def _probe(self) -> None:
        _probe()


@dataclass(frozen=True)
class IntegerResults:
    """What a function returned for each input, or the name of the error that stopped it."""

    values: tuple[int | None, ...] = ()
    """One for each input. Anything but an exact int is None, so an object cannot claim to equal the answer."""
    error: str | None = None


@functools.lru_cache(maxsize=1 << 15)
def call_on_integers(source: str, function: str, inputs: tuple[int, ...]) -> IntegerResults:
    """Call `function` from `source` on each input. Expected values never enter the sandbox."""
    printed = CollectString(QUICK_LIMITS.output_bytes)
    calls = ", ".join(f"{function}({value})" for value in inputs)
    try:
        with _session(QUICK_LIMITS, QUICK_LIMITS.seconds) as session:
            session.feed_run(source, print_callback=printed)
            results = session.feed_run(f"[{calls}]", print_callback=printed)
    except MontyError as error:
        return IntegerResults(error=_error_name(error))
    return IntegerResults(tuple(map(_exact_int, results)))


def _exact_int(value: object) -> int | None:
    return value if type(value) is int and value.bit_length() < 1024 else None


@contextlib.contextmanager
def _session(limits: SandboxLimits, seconds: float) -> Iterator[MontySession]:
    """Check out an interpreter. Its crash counts as the code's own MontyError only if harmless code still runs."""
    try:
        with _pool().checkout(limits=_resources(limits, seconds), os_policy={"sleep": "zero"}) as session:
            yield session
    except (MontyCrashedError, RuntimeError, OSError):
        _probe()
        raise


def _probe() -> None:
    try:
        with _pool().checkout() as session:
            session.feed_run("1")
    except (MontyError, RuntimeError, OSError) as error:
        raise SandboxError(f"the embedded interpreter does not start: {first_line(error)}") from error


def _resources(limits: SandboxLimits, seconds: float) -> ResourceLimits:
    return {"max_feed_duration_secs": seconds, "max_memory": limits.memory_bytes, "max_recursion_depth": 200}


def _workspace_files(disk: OSAccess) -> dict[str, bytes]:
    files = {}
    for file in disk.files:
        if not file.deleted and file.path.is_relative_to("/app"):
            content = file.read_content()
            files[str(file.path.relative_to("/app"))] = content.encode() if isinstance(content, str) else content
    return files


def _error_name(error: MontyError) -> str:
    if isinstance(error, MontyCrashedError):
        return "TimeoutError" if error.timed_out else "the interpreter crashed"
    return type(error.exception()).__name__


@functools.cache
def _pool() -> Monty:
    pool = Monty(max_processes=1, request_timeout=_WATCHDOG_SECONDS).__enter__()
    atexit.register(pool.__exit__, None, None, None)
    return pool
