"""Finding a program on this machine, with the least of its installation that a jail must see to run it."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

_MOST_LINKS = 40


class Installation(NamedTuple):
    """How to start a program in a jail."""

    argv: list[str]
    mounts: list[str]


def find_installation(name: str) -> Installation | None:
    """Find a program by its name or its path, or return None. `python` is the jail's own.

    It knows a Python environment's scripts (venv, pipx, uv, conda), npm's packages, and single executables.
    """
    if name in ("python", "python3"):
        return Installation([name], [])
    # Ninefold's own environment need not be activated.
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        return None
    if Path(found).name.startswith("python") and not _interpreter_line(Path(found)):
        return _python(Path(found).absolute())

    program = Path(found).resolve()
    packages = [folder for folder in program.parents if folder.name == "node_modules"]
    own = [str(packages[-1])] if packages else _executable(program)
    interpreter = _interpreter(program)
    return Installation([*interpreter.argv, str(program)], [*interpreter.mounts, *own])


def _interpreter(script: Path) -> Installation:
    """Return what must run a script. It is empty for an executable, and for a script that the jail can start itself."""
    words = _interpreter_line(script)
    if words and Path(words[0]).name.startswith("python"):
        return _python(Path(words[0]))
    if words and (script.parent.parent / "pyvenv.cfg").is_file() and words[0] == "/bin/sh":
        # pip and uv write this where the path of the environment is too long for the first line, or has a space.
        return _python(script.parent / "python")
    if len(words) == 2 and Path(words[0]).name == "env" and not words[1].startswith("python"):
        found = shutil.which(words[1])
        if found:
            return Installation([os.path.realpath(found)], _executable(Path(found).resolve()))
    return Installation([], [])


def _executable(path: Path) -> list[str]:
    """Return the mounts for one file. In a conda environment, it needs that environment's libraries."""
    prefix = path.parent.parent
    return [str(path), str(prefix / "lib")] if (prefix / "conda-meta").is_dir() else [str(path)]


def _interpreter_line(script: Path) -> list[str]:
    with script.open("rb") as file:
        line = file.readline(4096)
    return os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []


def _python(interpreter: Path) -> Installation:
    """An environment's interpreter is a chain of links, each of which may be in another installation."""
    mounts = []
    link = interpreter
    for _ in range(_MOST_LINKS):
        prefix = link.parent.parent
        if (prefix / "pyvenv.cfg").is_file() or any(prefix.glob("lib*/python3*/os.py")):
            # Not the whole folder, which may be a project's, or hold a package manager's credentials.
            mounts += [str(prefix / part) for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
        else:
            mounts.append(str(link))
        if not link.is_symlink():
            break
        link = Path(os.path.normpath(link.parent / link.readlink()))
    # The jail's PYTHONPATH has Ninefold's packages, for the task's commands. They must not shadow the agent's own.
    return Installation([str(interpreter), "-E"], mounts)
