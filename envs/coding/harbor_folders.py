"""Reading Harbor task folders. There is no Docker here, so whatever needs an image to be built is refused."""

import os
import posixpath
import re
import shlex
import tomllib
from pathlib import Path
from typing import Any

from ninefold.envs.coding.harbor import Harbor
from ninefold.envs.files import MAX_FILE_CHARACTERS
from ninefold.envs.reading.text import read_text
from ninefold.envs.types import Task

MAX_BYTES = 8 << 20
_PLAIN_IMAGE = re.compile(r"(python|debian|ubuntu)(:\S+)?")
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
    if sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) > MAX_BYTES:
        raise ValueError(f"a task's files are limited to {MAX_BYTES >> 20} MB")
    for name in ("instruction.md", "tests/test.sh", "solution/solve.sh"):
        if not (folder / name).is_file() and not (folder / "steps").is_dir():
            raise ValueError(f"{name} is missing")
    environment, verifier = _settings(folder)
    placed = _build(folder / "environment")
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
    prompt = read_text(folder / "instruction.md").strip()
    return Task(Harbor.name, " ".join(prompt.split()), prompt, data)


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


def _build(context: Path) -> dict[str, Path]:
    """The files that the Dockerfile puts in /app."""
    if any(context.glob("*compose.y*ml")):
        raise ValueError("Docker Compose is not supported")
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
                placed |= _copied(context, source, posixpath.join(workdir, words[-1]))
        elif instruction not in ("", "CMD", "LABEL"):
            raise ValueError(f"the Dockerfile's `{line.strip()[:60]}` needs Docker; FROM, WORKDIR /app and COPY do not")
    return placed


def _copied(context: Path, source: str, target: str) -> dict[str, Path]:
    if not (path := context / source).exists() or not path.resolve().is_relative_to(context.resolve()):
        raise ValueError(f"the Dockerfile copies {source}, which is not in environment/")
    if path.is_dir():
        targets = {f"{target}/{each.relative_to(path)}": each for each in _files(path)}
    else:
        into_folder = target.endswith(("/", "/.")) or posixpath.normpath(target) == "/app"
        targets = {f"{target}/{path.name}" if into_folder else target: path}
    if not all(posixpath.normpath(name).startswith("/app/") for name in targets):
        raise ValueError(f"the Dockerfile copies to {target}, and only /app is kept")
    return {posixpath.normpath(name).removeprefix("/app/"): each for name, each in targets.items()}


def _check_image(name: str) -> None:
    if not _PLAIN_IMAGE.fullmatch(name):
        raise ValueError(f"the image {name} needs Docker; the sandbox stands in only for python, debian and ubuntu")


def _number(table: dict[str, Any], key: str, default: float) -> float:
    if type(value := table.get(key, default)) not in (int, float) or not 0 < value < 1e6:
        raise ValueError(f"task.toml: {key} must be a number above 0 and below a million")
    return float(value)


def _files(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if "__pycache__" not in path.parts)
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
