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
_UNSUPPORTED = {
    "": ("steps", "artifacts"),
    "environment": ("gpus", "memory", "mcp_servers", "skills_dir", "env"),
    "verifier": ("environment", "collect"),
}


def task_folders(path: Path) -> list[Path]:
    """The folder itself, or those directly in it."""
    return [path] if (path / "task.toml").is_file() else sorted(each.parent for each in path.glob("*/task.toml"))


def read_folder(folder: Path) -> Task:
    """Raises ValueError for a task that cannot run here."""
    for name in ("instruction.md", "tests/test.sh", "solution/solve.sh"):
        if not (folder / name).is_file() and not (folder / "steps").is_dir():
            raise ValueError(f"{name} is missing")
    environment, verifier = _settings(folder)
    placed = _build(folder / "environment", has_image="docker_image" in environment)
    used = [folder / "instruction.md", *placed.values(), *_files(folder / "tests"), *_files(folder / "solution")]
    if sum(path.stat().st_size for path in used) > MAX_BYTES:
        raise ValueError(f"a task's files are limited to {MAX_BYTES >> 20} MB")
    solution = _texts(folder / "solution")
    if list(solution) != ["solve.sh"] or len(solution["solve.sh"]) > MAX_FILE_CHARACTERS:
        raise ValueError(f"solution/ must be solve.sh alone, of at most {MAX_FILE_CHARACTERS} characters")
    data = {
        "files": {name: _text(path) for name, path in placed.items()},
        "executable": [name for name, path in placed.items() if os.access(path, os.X_OK)],
        "tests": _texts(folder / "tests"),
        "solution": solution["solve.sh"],
        "seconds": _number(verifier, "timeout_sec", 600),
        "megabytes": max(64, int(_number(environment, "memory_mb", 2048))),
        "env": verifier.get("env", {}),
    }
    prompt = _without_canary(read_text(folder / "instruction.md"))
    return Task(Harbor.name, " ".join(prompt.split()), prompt, data)


def _without_canary(instruction: str) -> str:
    """A benchmark marks its files with comments at the top, which Harbor does not show to the agent."""
    lines = instruction.strip().split("\n")
    return "\n".join(itertools.dropwhile(lambda line: _CANARY.fullmatch(line.strip()), lines)).strip()


def _settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        settings = tomllib.loads(read_text(folder / "task.toml"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"task.toml is not TOML ({error})") from None
    for section, keys in _UNSUPPORTED.items():
        if not isinstance(table := settings.get(section, {}) if section else settings, dict):
            raise ValueError(f"task.toml: {section} must be a table")
        if used := [key for key in keys if table.get(key)]:
            raise ValueError(f"task.toml: {section}{'.' * bool(section)}{used[0]} is not supported")
    environment = settings.get("environment", {})
    if environment.get("workdir", "/app") != "/app":
        raise ValueError("task.toml: environment.workdir must be /app")
    if "${" in str(settings.get("verifier", {}).get("env")):
        raise ValueError("task.toml: verifier.env cannot take the host's variables")
    _check_image(str(environment.get("docker_image", "python")))
    return environment, settings.get("verifier", {})


def _build(context: Path, *, has_image: bool) -> dict[str, Path]:
    """The files that the Dockerfile puts in /app. With an image and no Dockerfile, Harbor puts them all there."""
    if any(context.glob("*compose.y*ml")):
        raise ValueError("Docker Compose is not supported")
    if has_image and not (context / "Dockerfile").exists():
        return {str(path.relative_to(context)): path for path in _files(context)}
    is_ignored = _dockerignore(context)
    placed, workdir = dict[str, Path](), "/"
    recipe = read_text(context / "Dockerfile") if (context / "Dockerfile").is_file() else ""
    for line in re.sub(r"(?m)^\s*#.*", "", recipe).replace("\\\n", " ").split("\n"):
        instruction, *rest = line.split(maxsplit=1) or [""]
        instruction = instruction.upper()
        words = shlex.split("".join(rest)) if instruction in ("FROM", "WORKDIR", "COPY") else []
        if instruction == "FROM" and len(words) == 1:
            _check_image(words[0])
        elif instruction == "WORKDIR" and [word.rstrip("/") for word in words] == ["/app"]:
            workdir = "/app"
        elif instruction == "COPY" and len(words) > 1 and not words[0].startswith(("-", "[")):
            for source in words[:-1]:
                placed |= _copied(context, source, posixpath.join(workdir, words[-1]), is_ignored)
        elif instruction not in ("", "CMD", "LABEL"):
            raise ValueError(f"the Dockerfile's `{line.strip()[:60]}` needs Docker; FROM, WORKDIR /app and COPY do not")
    return placed


def _copied(context: Path, source: str, target: str, is_ignored: Callable[[Path], bool]) -> dict[str, Path]:
    if not (path := context / source).exists() or not path.resolve().is_relative_to(context.resolve()):
        raise ValueError(f"the Dockerfile copies {source}, which is not in environment/")
    if path.is_dir():
        targets = {f"{target}/{each.relative_to(path)}": each for each in _files(path, is_ignored)}
    elif is_ignored(path):
        raise ValueError(f"the Dockerfile copies {source}, which .dockerignore leaves out")
    else:
        into_folder = target.endswith(("/", "/.")) or posixpath.normpath(target) == "/app"
        targets = {f"{target}/{path.name}" if into_folder else target: path}
    if not all(posixpath.normpath(name).startswith("/app/") for name in targets):
        raise ValueError(f"the Dockerfile copies to {target}, and only /app is kept")
    return {posixpath.normpath(name).removeprefix("/app/"): each for name, each in targets.items()}


def _dockerignore(context: Path) -> Callable[[Path], bool]:
    """Whether Docker leaves a path out. Unlike git's, its patterns all start at the top. The last that matches wins."""
    found = [path for path in (context / "Dockerfile.dockerignore", context / ".dockerignore") if path.is_file()]
    rules = []
    for line in read_text(found[0]).splitlines() if found else ():
        if line.strip() and not line.startswith("#"):
            pattern = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
            rules.append((pattern.replace("[^", "[!").split("/"), not line.strip().startswith("!")))

    def is_ignored(path: Path) -> bool:
        parts = Path(os.path.relpath(path, context)).parts
        return next((ignores for pattern, ignores in reversed(rules) if _matches(pattern, parts)), False)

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


def _number(table: dict[str, Any], key: str, default: float) -> float:
    if type(value := table.get(key, default)) not in (int, float) or not 0 < value < 1e6:
        raise ValueError(f"task.toml: {key} must be a number above 0 and below a million")
    return float(value)


def _files(folder: Path, is_ignored: Callable[[Path], bool] = lambda path: False) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if "__pycache__" not in path.parts and not is_ignored(path))
    if links := [path for path in (folder, *paths) if path.is_symlink()]:
        raise ValueError(f"{links[0].name} is a link")
    return [path for path in paths if path.is_file()]


def _texts(folder: Path) -> dict[str, str]:
    """Scripts, whose line ends bash is strict about."""
    return {str(path.relative_to(folder)): _text(path, script=path.suffix == ".sh") for path in _files(folder)}


def _text(path: Path, *, script: bool = False) -> str:
    try:
        return read_text(path) if script else path.read_bytes().decode()
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text, and only text files are read") from None
