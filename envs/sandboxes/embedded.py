"""pydantic-monty: a subset of Python with no shell, which pip installs. It has no way to reach the host."""

import atexit
import contextlib
import functools
import io
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic_monty import (
    AbstractFile,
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

QUICK = SandboxLimits(seconds=1.0, memory_bytes=64 << 20)
_WATCHDOG_SECONDS = 30.0
_LIMITS_BY_ERROR: dict[str, Limit] = {"TimeoutError": "time", "MemoryError": "memory"}


class Embedded(Sandbox):
    """Its one command is `python FILE`. The last line of a failed program's output is `ErrorName: message`."""

    def _run(self, command: str, seconds: float) -> tuple[ExecResult, bytes]:
        files, words, limits = self.files(), shlex.split(command), self.limits
        if len(words) != 2 or words[0] != "python" or words[1] not in files:
            return ExecResult("the only command is `python FILE`\n", 127), self._archive
        given = [MemoryFile(path, content) for path, content in files.items()]
        disk = OSAccess(given, root_dir="/app", max_sleep=0, max_total_file_bytes=limits.disk_bytes)
        printed, failure, limit = io.StringIO(), "", None

        def collect(stream: str, text: str) -> None:
            printed.write(text[: limits.output_bytes + 1 - printed.tell()])

        try:
            with _session(limits, seconds) as session:
                session.feed_run(files[words[1]].decode(errors="replace"), print_callback=collect, os=disk, cwd="/app")
        except MontyError as error:
            failure = f"{_name(error)}: {first_line(error).removeprefix(f'{_name(error)}: ')}\n"
            limit = _LIMITS_BY_ERROR.get(_name(error))
        # A program cannot be stopped from the callback, so a flood is dropped until the program ends or times out.
        limit = "output" if printed.tell() > limits.output_bytes else limit
        left = {str(file.path.relative_to("/app")): file.read_content() for file in disk.files if _kept(file)}
        after = {path: text.encode() if isinstance(text, str) else text for path, text in left.items()}
        changes = {path: after.get(path) for path in files | after if after.get(path) != files.get(path)}
        try:
            workspace = archive.changed(self._archive, changes) if changes else self._archive
        except ValueError:
            workspace, limit = self._archive, "disk"
        return ExecResult(printed.getvalue() + failure, int(bool(failure)), limit), workspace

    def _probe(self) -> None:
        _probe()


@dataclass(frozen=True)
class Outcome:
    values: tuple[int | None, ...] = ()
    """One for each input. Anything but an exact int is None, so an object cannot claim to equal the answer."""
    error: str | None = None


@functools.lru_cache(maxsize=1 << 15)
def apply(source: str, function: str, inputs: tuple[int, ...]) -> Outcome:
    """Call `function` from `source` on each input. Expected values never enter the sandbox."""
    printed = CollectString(QUICK.output_bytes)
    calls = ", ".join(f"{function}({value})" for value in inputs)
    try:
        with _session(QUICK, QUICK.seconds) as session:
            session.feed_run(source, print_callback=printed)
            results = session.feed_run(f"[{calls}]", print_callback=printed)
    except MontyError as error:
        return Outcome(error=_name(error))
    return Outcome(tuple(value if type(value) is int and value.bit_length() < 1024 else None for value in results))


@contextlib.contextmanager
def _session(limits: SandboxLimits, seconds: float) -> Iterator[MontySession]:
    """An interpreter. Its crash counts as the code's own MontyError only if harmless code still runs."""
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


def _kept(file: AbstractFile) -> bool:
    return not file.deleted and file.path.is_relative_to("/app")


def _name(error: MontyError) -> str:
    if isinstance(error, MontyCrashedError):
        return "TimeoutError" if error.timed_out else "the interpreter crashed"
    return type(error.exception()).__name__


@functools.cache
def _pool() -> Monty:
    pool = Monty(max_processes=1, request_timeout=_WATCHDOG_SECONDS).__enter__()
    atexit.register(pool.__exit__, None, None, None)
    return pool
