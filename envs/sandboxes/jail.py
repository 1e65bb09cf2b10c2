"""Starting one process tree under bubblewrap, and making sure that it is gone afterwards."""

import contextlib
import functools
import os
import re
import shutil
import signal
import site
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ninefold.envs.sandboxes.base import SandboxError, SandboxLimits

PATH = "/opt/bin:/usr/local/bin:/usr/bin:/bin"
_NOBODY = 65534
_SYSTEM = "/usr /bin /sbin /lib /lib64 /etc/alternatives /etc/ld.so.cache /etc/fonts /etc/chromium.d".split()


@dataclass(frozen=True)
class Jailed:
    pipes: subprocess.Popen[bytes]
    pid: int
    """The jail's first process. When it ends, the kernel ends all the others."""
    _handle: int

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._handle, number)


@contextlib.contextmanager
def jailed(
    words: Sequence[str],
    limits: SandboxLimits,
    stdin: int = subprocess.PIPE,
    keep: Sequence[int] = (),
    gpu: bool = False,
) -> Iterator[Jailed]:
    """`keep` lists open files that the process inherits."""
    with contextlib.ExitStack() as stack:
        hear, tell = os.pipe()
        stack.callback(os.close, hear)
        try:
            pipes = subprocess.Popen(
                [*_bubblewrap(limits, tell, gpu), *_prlimit(limits), *words],
                bufsize=0,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[tell, *keep],
                env=_environment(),
                cwd="/",
            )
        except OSError as error:
            raise SandboxError(f"bwrap: {error.strerror}") from error
        finally:
            os.close(tell)
        stack.enter_context(pipes)
        assert pipes.stderr
        if os.geteuid() == 0:
            # Or nobody could open /dev/stderr.
            os.fchown(pipes.stderr.fileno(), _NOBODY, _NOBODY)
        if not (told := re.search(rb'"child-pid": (\d+)', os.read(hear, 4096))):
            raise SandboxError(pipes.stderr.read().decode(errors="replace"))
        try:
            handle = os.pidfd_open(int(told[1]))
        except ProcessLookupError:
            # It is over already. Signals then go to its parent, which has only to exit.
            handle = os.pidfd_open(pipes.pid)
        stack.callback(os.close, handle)
        jail = Jailed(pipes, int(told[1]), handle)
        stack.callback(jail.signal, signal.SIGKILL)
        yield jail


def has_program(name: str) -> bool:
    return shutil.which(name, path=PATH) is not None


def _bubblewrap(limits: SandboxLimits, info: int, gpu: bool) -> list[str]:
    program, size = shutil.which("bwrap") or "bwrap", ["--size", str(limits.disk_bytes)]
    words = [program, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--new-session"]
    words += ["--as-pid-1", "--hostname", "sandbox", "--info-fd", str(info), *size, "--tmpfs", "/", *_mounts()]
    for folder in _packages():
        # Our own source holds the solvers.
        words += ["--tmpfs", str(own), "--remount-ro", str(own)] if (own := Path(folder, "ninefold")).is_dir() else []
    words += ["--proc", "/proc", "--dev", "/dev", *size, "--tmpfs", "/dev/shm"]
    for device in Path("/dev").glob("nvidia*") if gpu else ():
        words += ["--dev-bind", str(device), str(device)]
    words += ["--remount-ro", "/dev", "--dir", "/tmp", "--dir", "/app", "--chdir", "/app"]
    words += ["--tmpfs", "/opt/bin"]
    for name in ("python", "python3"):
        words += ["--symlink", os.path.realpath(sys.executable), f"/opt/bin/{name}"]
    # It is first on the path, so code under test could otherwise replace the programs that test it.
    words += ["--remount-ro", "/opt/bin"]
    if os.geteuid() != 0:
        return words
    # No process limit binds root. So an outer jail shows the same folders, even those under /root, to nobody.
    outer = [program, "--die-with-parent", *_mounts(), "--bind", "/proc", "/proc", "--dev-bind", "/dev", "/dev"]
    outer += ["--dir", "/tmp", "--ro-bind", program, "/bwrap"]
    return [*outer, "setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", "/bwrap", *words[1:]]


def _prlimit(limits: SandboxLimits) -> list[str]:
    sizes = {"nproc": limits.processes, "data": limits.memory_bytes, "fsize": limits.disk_bytes, "core": 0}
    return ["prlimit", *(f"--{name}={value}" for name, value in sizes.items())]


@functools.cache
def _mounts() -> list[str]:
    words: list[str] = []
    own = [folder for folder in (os.path.realpath(sys.base_prefix), *_packages()) if not folder.startswith("/usr")]
    for path in map(Path, [*_SYSTEM, *own]):
        if path.exists():
            words += [word for parent in reversed(path.parents[:-1]) for word in ("--dir", str(parent))]
            words += ["--ro-bind", str(path), str(path)]
    return words


def _packages() -> list[str]:
    return [os.path.realpath(folder) for folder in site.getsitepackages() if os.path.isdir(folder)]


def _environment() -> dict[str, str]:
    python = {"PYTHONPATH": ":".join(_packages()), "PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0"}
    return {"PATH": PATH, "HOME": "/tmp", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", **python}
