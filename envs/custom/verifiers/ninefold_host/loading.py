"""Importing an environment, and telling which of the library's two APIs it is written for."""

import ast
import hashlib
import importlib
import importlib.util
import random
import re
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from .errors import Reported, describe

_OLDEST = (0, 1, 10)
_FIRST_WITHOUT_CLASSIC = (0, 4, 0)


class Adapter(Protocol):
    """A loaded environment."""

    async def start(self) -> None:
        """Start what its episodes share."""

    async def stop(self) -> None:
        """End what `start` started."""

    def tasks(self) -> dict[str, Any]:
        """Return its `train` and `held_out` tasks, each as its `messages`, its `answer`, and the `row` to play."""

    async def play(self, row: dict[str, Any], url: str, key: str) -> dict[str, Any]:
        """Play a task with the model at `url`. Return the `reward`, its `parts`, and any `error` in scoring."""


def load(settings: dict[str, Any]) -> tuple[Adapter, dict[str, str]]:
    """Load the environment. Return it, with the library's version and digests of the environment's code."""
    if not importlib.util.find_spec("verifiers"):
        raise Reported(f"{sys.executable} has no verifiers; set {settings['key']}.python to an interpreter that has")
    version = importlib.import_module("verifiers").__version__
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if release < _OLDEST:
        raise Reported(f"needs verifiers 0.1.10 or later, and {sys.executable} has {version}")
    has_classic = release < _FIRST_WITHOUT_CLASSIC
    needs_classic = Reported(
        f"it is written for `load_environment`, which verifiers {version} lacks; use verifiers<0.4"
    )

    # Every process must make the same tasks, even of an environment that shuffles them with no seed.
    random.seed(0)
    try:
        module = _import(settings["name"])
    except (ImportError, AttributeError) as error:
        if not has_classic and re.search(r"module (named )?'verifiers(?!\.v1)[.']|from 'verifiers' ", str(error)):
            raise needs_classic from error
        if not has_classic and error.name == "datasets":
            raise Reported(f"{describe(error)}. Install it; or, for a `load_environment`, use verifiers<0.4") from error
        raise
    adapter: Adapter
    if has_classic and hasattr(module, "load_environment"):
        from .classic import ClassicAdapter

        adapter = ClassicAdapter(module, settings)
    elif has_classic:
        raise Reported(f"{module.__name__} has no `load_environment`. A Taskset needs verifiers 0.4, not {version}")
    elif hasattr(module, "load_environment") and not _exports_taskset(module):
        raise needs_classic
    else:
        from .tasksets import TasksetAdapter

        adapter = TasksetAdapter(module, settings)
    random.seed()
    return adapter, {"the version of verifiers": version} | _code_digests(module)


def _import(name: str) -> ModuleType:
    """Import a module, a taskset that comes with the library, or what a hub's `owner/name@version` installs."""
    module = name.rpartition("/")[2].partition("@")[0].replace("-", "_")
    for candidate in (module, f"verifiers.v1.tasksets.{module}"):
        try:
            return importlib.import_module(candidate)
        except ModuleNotFoundError as error:
            if not f"{candidate}.".startswith(f"{error.name}."):
                raise
    raise Reported(f"there is no module {module} in this folder, in --config-dir or installed for {sys.executable}")


def _exports_taskset(module: ModuleType) -> bool:
    taskset = importlib.import_module("verifiers.v1").Taskset
    exported = [getattr(module, name, None) for name in getattr(module, "__all__", ())]
    return any(isinstance(each, type) and issubclass(each, taskset) for each in exported)


def _code_digests(module: ModuleType) -> dict[str, str]:
    """Digest every file of the environment's package, and each loaded module that is no installed library's."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    top = sys.modules[module.__name__.partition(".")[0]]
    files = {}
    for name, loaded in list(sys.modules.items()):
        file = str(getattr(loaded, "__dict__", {}).get("__file__"))
        is_ours = name.startswith(("ninefold_", "verifiers."))
        if file.endswith(".py") and (loaded is top or not (is_ours or file.startswith(libraries))):
            files[Path(file)] = name
    for folder in map(Path, getattr(top, "__path__", ()) if top.__name__ != "verifiers" else ()):
        for path in folder.rglob("*.py"):
            files[path] = path.relative_to(folder.parent).as_posix()
    return {f"the module {label}": _digest(path) for path, label in files.items() if path.is_file()}


def _digest(path: Path) -> str:
    """Comments and layout decide nothing, so they do not count."""
    source = path.read_bytes()
    try:
        source = ast.unparse(ast.parse(source)).encode()
    except (SyntaxError, ValueError):
        source = source.strip()
    return hashlib.sha256(source).hexdigest()[:16]
