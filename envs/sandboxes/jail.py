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

import psutil

from ninefold.envs.sandboxes.base import SandboxError, SandboxLimits

PATH = "/opt/bin:/usr/local/bin:/usr/bin:/bin"
_NOBODY = 65534
_SYSTEM_PATHS = "/usr /bin /sbin /lib /lib64 /etc/alternatives /etc/ld.so.cache /etc/fonts /etc/chromium.d".split()


@dataclass(frozen=True)
class Jail:
    """A running bubblewrap jail."""

    process: subprocess.Popen[bytes]
    """`bwrap` itself, whose pipes lead to the command."""
    pid: int
    """The jail's first process. When it ends, the kernel ends all the others."""
    _pidfd: int

    def signal(self, number: int) -> None:
        """Send a signal to the jail's first process, unless it has ended."""
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def resident_bytes(self) -> int:
        """Return the memory of all the jail's commands together. The kernel limits only each one alone."""
        total = 0
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += process.memory_info().rss
        return total


@contextlib.contextmanager
def jailed(
    argv: Sequence[str],
    limits: SandboxLimits,
    stdin: int = subprocess.PIPE,
    pass_fds: Sequence[int] = (),
    gpu: bool = False,
    mounts: Sequence[str] = (),
) -> Iterator[Jail]:
    """Start a command in a new jail, which is killed on leaving.

    `pass_fds` lists open files that it inherits, and `mounts` more of this machine's paths that it may read.
    """
    with contextlib.ExitStack() as stack:
        # bwrap reports the pid of the jail's first process on this pipe.
        info_reader, info_writer = os.pipe()
        stack.callback(os.close, info_reader)
        try:
            process = subprocess.Popen(
                [*_bwrap_command(limits, info_writer, gpu, mounts), *_prlimit_command(limits), *argv],
                bufsize=0,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[info_writer, *pass_fds],
                env=_environment(),
                cwd="/",
            )
        except OSError as error:
            raise SandboxError(f"bwrap: {error.strerror}") from error
        finally:
            os.close(info_writer)
        stack.enter_context(process)
        assert process.stderr
        if os.geteuid() == 0:
            # The command runs as the user `nobody`, who could not otherwise open /dev/stderr.
            os.fchown(process.stderr.fileno(), _NOBODY, _NOBODY)

        reported = re.search(rb'"child-pid": (\d+)', os.read(info_reader, 4096))
        if not reported:
            raise SandboxError(process.stderr.read().decode(errors="replace"))
        pid = int(reported[1])
        try:
            pidfd = os.pidfd_open(pid)
        except ProcessLookupError:
            # It is over already. Signals then go to its parent, which has only to exit.
            pidfd = os.pidfd_open(process.pid)
        stack.callback(os.close, pidfd)
        jail = Jail(process, pid, pidfd)
        stack.callback(jail.signal, signal.SIGKILL)
        yield jail


def has_program(name: str) -> bool:
    """Whether a program is installed where a jail would find it."""
    return shutil.which(name, path=PATH) is not None


def _bwrap_command(limits: SandboxLimits, info_fd: int, gpu: bool, mounts: Sequence[str]) -> list[str]:
    bwrap = shutil.which("bwrap") or "bwrap"
    options = _jail_options(limits, info_fd, gpu, mounts)
    if os.geteuid() != 0:
        return [bwrap, *options]
    # No process limit binds root, so the jail runs as the user `nobody`. An outer jail shows that user the same
    # folders, even those under /root.
    outer = [bwrap, "--die-with-parent", *_read_only_mounts(tuple(mounts))]
    outer += ["--bind", "/proc", "/proc", "--dev-bind", "/dev", "/dev", "--dir", "/tmp", "--ro-bind", bwrap, "/bwrap"]
    as_nobody = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
    # A parent's death is signalled with the parent's rights, and bwrap drops root's right to signal another user. So
    # a shell that keeps it stands in between, or the inner jail would outlive a process that is killed.
    between = ["sh", "-c", '"$@"; exit $?', "sh"]
    return [*outer, *between, *as_nobody, "/bwrap", *options]


def _jail_options(limits: SandboxLimits, info_fd: int, gpu: bool, mounts: Sequence[str]) -> list[str]:
    """Return bwrap's options. It mounts in this order, so a later mount covers an earlier one."""
    size = ["--size", str(limits.disk_bytes)]
    options = ["--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--new-session"]
    options += ["--as-pid-1", "--hostname", "sandbox", "--info-fd", str(info_fd)]
    options += [*size, "--tmpfs", "/", *_read_only_mounts(tuple(mounts))]

    # Hide Ninefold's own source, which holds the solvers.
    sources = [Path(folder, "ninefold") for folder in _site_packages()]
    sources += [source for mount in mounts for source in Path(mount).glob("python3*/site-packages/ninefold")]
    for source in dict.fromkeys(sources):
        if source.is_dir():
            options += ["--tmpfs", str(source), "--remount-ro", str(source)]

    options += ["--proc", "/proc", "--dev", "/dev", *size, "--tmpfs", "/dev/shm"]
    if gpu:
        for device in Path("/dev").glob("nvidia*"):
            options += ["--dev-bind", str(device), str(device)]
    options += ["--remount-ro", "/dev", "--dir", "/tmp", "--dir", "/app", "--chdir", "/app"]

    options += ["--tmpfs", "/opt/bin"]
    for name in ("python", "python3"):
        options += ["--symlink", os.path.realpath(sys.executable), f"/opt/bin/{name}"]
    # It is first on the path, so code under test could otherwise replace the programs that test it.
    options += ["--remount-ro", "/opt/bin"]
    return options


def _prlimit_command(limits: SandboxLimits) -> list[str]:
    rlimits = {"nproc": limits.processes, "data": limits.memory_bytes, "fsize": limits.disk_bytes, "core": 0}
    return ["prlimit", *(f"--{name}={value}" for name, value in rlimits.items())]


@functools.cache
def _read_only_mounts(more: tuple[str, ...]) -> list[str]:
    """Return the options that show a jail the system's programs, this Python and its packages, and `more`."""
    python_folders = [os.path.realpath(sys.base_prefix), *_site_packages()]
    outside_usr = [folder for folder in python_folders if not folder.startswith("/usr")]
    options: list[str] = []
    shown: list[Path] = []
    for path in map(Path, [*_SYSTEM_PATHS, *outside_usr, *more]):
        if path.exists() and not any(path.is_relative_to(folder) for folder in shown):
            shown.append(path)
            for parent in reversed(path.parents[:-1]):
                options += ["--dir", str(parent)]
            options += ["--ro-bind", str(path), str(path)]
    return options


def _site_packages() -> list[str]:
    return [os.path.realpath(folder) for folder in site.getsitepackages() if os.path.isdir(folder)]


def _environment() -> dict[str, str]:
    """Return all of a jail's environment variables. It inherits none, since they may hold secrets."""
    return {
        "PATH": PATH,
        "HOME": "/tmp",
        "LANG": "C.UTF-8",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": ":".join(_site_packages()),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",
    }
