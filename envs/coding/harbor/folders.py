"""Reading Harbor task folders. There is no Docker here, so whatever needs an image to be built is refused."""

import fnmatch
import itertools
import os
import posixpath
import re
import shlex
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ninefold.data.reading.text import read_text
from ninefold.envs.coding.harbor.family import Harbor
from ninefold.envs.files import MAX_FILE_CHARACTERS
from ninefold.envs.types import Task

MAX_BYTES = 8 << 20
_PLAIN_IMAGE = re.compile(r"(python|debian|ubuntu)(:\S+)?")
_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)
# By section of task.toml. The empty name is the top level.
_UNSUPPORTED_KEYS = {
    "": ("steps", "artifacts"),
    "environment": ("gpus", "memory", "mcp_servers", "skills_dir", "env"),
    "verifier": ("environment", "collect"),
}


def task_folders(path: Path) -> list[Path]:
    """Return the task folders at `path`: the folder itself, or else those directly in it."""
    if (path / "task.toml").is_file():
        return [path]
    return sorted(settings.parent for settings in path.glob("*/task.toml"))


def read_folder(folder: Path) -> Task:
    """Read one Harbor task, and run nothing. Raises ValueError for a task that cannot run here."""
    for name in ("instruction.md", "tests/test.sh", "solution/solve.sh"):
        if not (folder / name).is_file() and not (folder / "steps").is_dir():
            raise ValueError(f"{name} is missing")
    environment, verifier = _read_settings(folder)
    workspace = _workspace_files(folder / "environment", has_image="docker_image" in environment)
    used = [folder / "instruction.md", *workspace.values()]
    used += _list_files(folder / "tests") + _list_files(folder / "solution")
    if sum(path.stat().st_size for path in used) > MAX_BYTES:
        raise ValueError(f"a task's files are limited to {MAX_BYTES >> 20} MB")
    solution = _read_files(folder / "solution")
    if list(solution) != ["solve.sh"] or len(solution["solve.sh"]) > MAX_FILE_CHARACTERS:
        raise ValueError(f"solution/ must be solve.sh alone, of at most {MAX_FILE_CHARACTERS} characters")
    data = {
        "files": {name: _read_file(path) for name, path in workspace.items()},
        "executable": [name for name, path in workspace.items() if os.access(path, os.X_OK)],
        "tests": _read_files(folder / "tests"),
        "solution": solution["solve.sh"],
        "seconds": _positive_number(verifier, "timeout_sec", 600),
        "megabytes": max(64, int(_positive_number(environment, "memory_mb", 2048))),
        "env": verifier.get("env", {}),
    }
    prompt = _without_canary(read_text(folder / "instruction.md"))
    return Task(Harbor.name, " ".join(prompt.split()), prompt, data)


def _without_canary(instruction: str) -> str:
    """Drop the comments at the top with which a benchmark marks its files. Harbor does not show them to the agent."""
    lines = instruction.strip().split("\n")
    return "\n".join(itertools.dropwhile(lambda line: _CANARY.fullmatch(line.strip()), lines)).strip()


def _read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check task.toml, and return its sections `environment` and `verifier`."""
    try:
        settings = tomllib.loads(read_text(folder / "task.toml"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"task.toml is not TOML ({error})") from None
    for section, keys in _UNSUPPORTED_KEYS.items():
        table = settings.get(section, {}) if section else settings
        if not isinstance(table, dict):
            raise ValueError(f"task.toml: {section} must be a table")
        for key in keys:
            if table.get(key):
                full_key = f"{section}.{key}" if section else key
                raise ValueError(f"task.toml: {full_key} is not supported")
    environment = settings.get("environment", {})
    verifier = settings.get("verifier", {})
    if environment.get("workdir", "/app") != "/app":
        raise ValueError("task.toml: environment.workdir must be /app")
    if "${" in str(verifier.get("env")):
        raise ValueError("task.toml: verifier.env cannot take the host's variables")
    _check_image(str(environment.get("docker_image", "python")))
    return environment, verifier


def _workspace_files(context: Path, *, has_image: bool) -> dict[str, Path]:
    """Return the files that the Dockerfile puts in /app, by their paths there.

    `context` is Docker's build context. With an image and no Dockerfile, Harbor puts all of it in /app.
    """
    if any(context.glob("*compose.y*ml")):
        raise ValueError("Docker Compose is not supported")
    dockerfile = context / "Dockerfile"
    if has_image and not dockerfile.exists():
        return {str(path.relative_to(context)): path for path in _list_files(context)}
    is_ignored = _dockerignore(context)
    files: dict[str, Path] = {}
    workdir = "/"
    for line in _dockerfile_lines(dockerfile):
        instruction, *rest = line.split(maxsplit=1) or [""]
        instruction = instruction.upper()
        arguments = shlex.split("".join(rest)) if instruction in ("FROM", "WORKDIR", "COPY") else []
        if instruction == "FROM" and len(arguments) == 1:
            _check_image(arguments[0])
        elif instruction == "WORKDIR" and len(arguments) == 1 and arguments[0].rstrip("/") == "/app":
            workdir = "/app"
        elif instruction == "COPY" and len(arguments) > 1 and not arguments[0].startswith(("-", "[")):
            *sources, target = arguments
            for source in sources:
                files |= _copied_files(context, source, posixpath.join(workdir, target), is_ignored)
        elif instruction not in ("", "CMD", "LABEL"):
            raise ValueError(f"the Dockerfile's `{line.strip()[:60]}` needs Docker; FROM, WORKDIR /app and COPY do not")
    return files


def _dockerfile_lines(dockerfile: Path) -> list[str]:
    """Return one line for each instruction, with comments blanked and continued lines joined."""
    if not dockerfile.is_file():
        return []
    without_comments = re.sub(r"(?m)^\s*#.*", "", read_text(dockerfile))
    return without_comments.replace("\\\n", " ").split("\n")


def _copied_files(context: Path, source: str, target: str, is_ignored: Callable[[Path], bool]) -> dict[str, Path]:
    """Return the files that `COPY source target` puts in /app, by their paths there."""
    path = context / source
    if not path.exists() or not path.resolve().is_relative_to(context.resolve()):
        raise ValueError(f"the Dockerfile copies {source}, which is not in environment/")
    if path.is_dir():
        copies = {f"{target}/{file.relative_to(path)}": file for file in _list_files(path, is_ignored)}
    elif is_ignored(path):
        raise ValueError(f"the Dockerfile copies {source}, which .dockerignore leaves out")
    elif target.endswith(("/", "/.")) or posixpath.normpath(target) == "/app":
        copies = {f"{target}/{path.name}": path}
    else:
        copies = {target: path}
    if not all(posixpath.normpath(name).startswith("/app/") for name in copies):
        raise ValueError(f"the Dockerfile copies to {target}, and only /app is kept")
    return {posixpath.normpath(name).removeprefix("/app/"): file for name, file in copies.items()}


def _dockerignore(context: Path) -> Callable[[Path], bool]:
    """Return a test of whether Docker leaves a path out.

    Unlike git's, Docker's patterns all start at the top. The last that matches wins.
    """
    found = [path for path in (context / "Dockerfile.dockerignore", context / ".dockerignore") if path.is_file()]
    lines = read_text(found[0]).splitlines() if found else []
    rules = []
    for line in lines:
        rule = line.strip()
        if rule and not line.startswith("#"):
            pattern = posixpath.normpath(rule.removeprefix("!").strip()).lstrip("/")
            pattern_parts = pattern.replace("[^", "[!").split("/")
            rules.append((pattern_parts, not rule.startswith("!")))

    def is_ignored(path: Path) -> bool:
        parts = Path(os.path.relpath(path, context)).parts
        for pattern_parts, ignores in reversed(rules):
            if _matches(pattern_parts, parts):
                return ignores
        return False

    return is_ignored


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether the pattern matches the path, or a folder that it is in."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])


def _check_image(name: str) -> None:
    if not _PLAIN_IMAGE.fullmatch(name):
        raise ValueError(f"the image {name} needs Docker; the sandbox stands in only for python, debian and ubuntu")


def _positive_number(table: dict[str, Any], key: str, default: float) -> float:
    value = table.get(key, default)
    if type(value) not in (int, float) or not 0 < value < 1e6:
        raise ValueError(f"task.toml: {key} must be a number above 0 and below a million")
    return float(value)


def _list_files(folder: Path, is_ignored: Callable[[Path], bool] = lambda path: False) -> list[Path]:
    """Return the files under a folder. A link is refused, since it could lead to any file of the host."""
    paths = sorted(path for path in folder.rglob("*") if "__pycache__" not in path.parts and not is_ignored(path))
    for path in (folder, *paths):
        if path.is_symlink():
            raise ValueError(f"{path.name} is a link")
    return [path for path in paths if path.is_file()]


def _read_files(folder: Path) -> dict[str, str]:
    return {
        str(path.relative_to(folder)): _read_file(path, is_script=path.suffix == ".sh") for path in _list_files(folder)
    }


def _read_file(path: Path, *, is_script: bool = False) -> str:
    """Read a file exactly, except that a script's line ends are normalised, since bash is strict about them."""
    try:
        return read_text(path) if is_script else path.read_bytes().decode()
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text, and only text files are read") from None
