"""Digests of a user's own code, so that an edit redoes the stages that ran it. Nothing is imported or run for them."""

import argparse
import ast
import contextlib
import datetime
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import itertools
import numbers
import operator
import os
import pkgutil
import re
import string
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from ninefold.core.errors import InputError
from ninefold.core.redaction import redacted

_SCRIPT = "__main__"
_OPTIONS = (argparse.Namespace, types.SimpleNamespace)
_PROGRAMS = (".py", ".js", ".mjs", ".ts", ".sh")
_as_imported: dict[Path, tuple[object, str]] = {}
"""For each loaded module's file: the import that loaded it, and the file's digest when that was first seen."""
_first_seen_empty: dict[int, object] = {}
"""A script's lists and dicts that began empty. They are logs and caches, which calls fill, and are not settings."""


def identify(key: str, spec: dict[str, Any]) -> dict[str, Any]:
    """A target's arguments by their config keys, and a digest for each file or global of the user's that it uses."""
    code = _Code()
    arguments = dict(code.arguments(key, spec))
    return {**redacted(arguments), **{f"{label} (in {key})": digest for label, digest in sorted(code.digests.items())}}


def identify_command(key: str, command: Sequence[str]) -> dict[str, Any]:
    """A digest for each file of the user's that a server's command runs."""
    code = _Code()
    for before, word in itertools.pairwise(["", *command]):
        if before == "-m":
            code.module(f"{word}.__main__")
        elif _is_program(word):
            code.program(word)
    return {f"{label} (in {key})": digest for label, digest in sorted(code.digests.items())}


class _Code:
    """Follows a target to everything of the user's that it uses.

    A module counts whole, with the modules that it imports. A script or a notebook holds settings too, so of that
    only the functions, classes and globals that the target refers to count.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._visited: set[int] = set()

    def arguments(self, key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict) and value:
            for name, part in value.items():
                yield from self.arguments(f"{key}.{name}", part)
        elif isinstance(value, list):
            yield key, [dict(self.arguments(key, item)) for item in value] if _has_more(value) else value
        elif _is_program(value):
            self.program(value)
            yield key, Path(value).resolve().name
        else:
            if key.endswith("._target_"):
                self._target(value)
            yield key, value

    def program(self, file: str) -> None:
        """A file that is run, such as an MCP server. Its code counts and its place does not."""
        path = Path(file).resolve()
        self._file(path, path.stem, path.parent)

    def _target(self, name: str) -> None:
        target = pkgutil.resolve_name(name)
        module, _, attribute = name.rpartition(".")
        if module == _SCRIPT:
            self._global(attribute, target)
            return
        self._describe(target)
        for own in (module, getattr(target, "__module__", None) or module):
            self.module(own)
            # An installed package may hold the user's environment. Its file counts, but not what that imports.
            file = getattr(sys.modules.get(own), "__file__", None)
            if file and own.partition(".")[0] not in ("ninefold", _SCRIPT) and _is_library(Path(file)):
                self.digests[f"the module {own}"] = _digest(Path(file).read_bytes())

    def module(self, name: str, beside: Path | None = None) -> None:
        """A module and the packages above it, if they are the user's. `beside` is searched first."""
        parts = name.split(".")
        for root in _roots(parts[0], beside):
            for depth in range(1, len(parts) + 1):
                stem = root.joinpath(*parts[:depth])
                for path in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"):
                    if path.is_file():
                        self._file(path, ".".join(parts[:depth]), root)

    def _file(self, path: Path, module: str, root: Path) -> None:
        label = path.relative_to(root).as_posix()
        if label in self.digests:
            return
        try:
            tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError):
            self.digests[label] = _digest(path.read_bytes())
            return
        # Comments and layout decide nothing. Docstrings do, since they describe tools.
        self.digests[label] = _digest(ast.unparse(tree).encode())
        _check_current(path, module, self.digests[label])
        package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
        for name in _imported(tree, package):
            self.module(name, root)

    def _global(self, name: str, value: Any, attributes: Collection[str] = ()) -> None:
        if isinstance(value, _OPTIONS) and vars(value).keys() & attributes:
            # A script's options hold its paths and other settings too.
            for attribute in vars(value).keys() & attributes:
                self._global(f"{name}.{attribute}", getattr(value, attribute))
            return
        if inspect.ismodule(value):
            for attribute in attributes:
                self.module(f"{value.__name__}.{attribute}")
        label = f"the script's {name}"
        if label not in self.digests:
            self.digests[label] = ""
            # Under a user's key, text is taken for a secret by its name too. Code never is.
            described = redacted({f"envs.{name}": value} if isinstance(value, str) else self._describe(value))
            self.digests[label] = _digest(repr(described).encode())

    def _describe(self, value: Any) -> Any:
        """A value as plain data that is the same in every process. Of a library's object there is only the type."""
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes | numbers.Number | range | datetime.date | datetime.timedelta | enum.Enum):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, PurePath):
            return value.name
        if id(value) in self._visited:
            return "itself"
        self._visited.add(id(value))
        described = self._describe_parts(value)
        self._visited.remove(id(value))
        return described

    def _describe_parts(self, value: Any) -> Any:
        if isinstance(value, list | set | dict | deque) and _began_empty(value):
            return []
        if isinstance(value, Mapping) and value is not os.environ:
            return [[self._describe(key), self._describe(part)] for key, part in value.items()]
        if isinstance(value, Sequence):
            return list(map(self._describe, value))
        if isinstance(value, set | frozenset):
            return sorted(repr(self._describe(item)) for item in value)
        if isinstance(value, types.CodeType):
            return [value.co_code.hex(), value.co_names, value.co_varnames, self._describe(value.co_consts)]
        if inspect.ismodule(value):
            self.module(value.__name__)
            return value.__name__
        if inspect.isclass(value):
            return self._class(value)
        if inspect.isfunction(value):
            return self._function(value)
        return self._object(value)

    def _class(self, kind: type) -> Any:
        bases = self._describe(kind.__bases__)
        if kind.__module__ != _SCRIPT:
            self.module(kind.__module__)
            return kind.__qualname__
        members = {name: part for name, part in vars(kind).items() if not name.startswith("__") or callable(part)}
        # A pydantic model takes its fields' defaults out of the class.
        members |= {name: field.default for name, field in vars(kind).get("__pydantic_fields__", {}).items()}
        return [bases, [{name: self._describe(part)} for name, part in members.items()]]

    def _function(self, function: types.FunctionType) -> Any:
        wrapped = self._describe(getattr(function, "__wrapped__", None))
        home = function.__globals__.get("__name__", "")
        if home != _SCRIPT:
            self.module(home)
            if not _roots(home.partition(".")[0], None):
                return [function.__qualname__, wrapped]
        cells = _closure(function)
        closure = [{name: self._describe(part)} for name, part in sorted(cells.items()) if name != "__class__"]
        if home != _SCRIPT:
            return [function.__qualname__, closure]
        self._follow_names(function)
        signature = [function.__defaults__, function.__kwdefaults__, repr(function.__annotations__), function.__doc__]
        return [self._describe(function.__code__), self._describe(signature), closure]

    def _follow_names(self, function: types.FunctionType) -> None:
        steps = list(_instructions(function.__code__))
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")}
        # A global that the function sets is its own count or cache.
        assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        for step in steps:
            if step.opname == "IMPORT_NAME":
                for name in (step.argval, *(f"{step.argval}.{attribute}" for attribute in attributes)):
                    self.module(name)
            elif step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__.keys() - assigned:
                self._global(step.argval, function.__globals__[step.argval], attributes)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, functools.partial):
            return self._describe([value.func, value.args, value.keywords])
        for name in ("__wrapped__", "__func__", "fget"):
            if inspect.getattr_static(value, name, None) is not None:
                return self._describe([getattr(value, name), getattr(value, "__self__", None)])
        if isinstance(value, functools.cached_property):
            return self._describe(value.func)
        if inspect.isbuiltin(value):
            return [value.__qualname__, self._describe(value.__self__)]
        if isinstance(value, operator.itemgetter | operator.attrgetter | operator.methodcaller):
            return repr(value)
        if hasattr(kind, "tolist"):
            return self._describe(value.tolist())
        if hasattr(kind, "to_csv"):
            return value.to_csv()
        is_users = kind.__module__ == _SCRIPT or _roots(kind.__module__.partition(".")[0], None)
        fields = {}
        if is_users or isinstance(value, (*_OPTIONS, string.Template)):
            slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
            fields = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        return [self._describe(kind), [{name: self._describe(part)} for name, part in fields.items()]]


def _check_current(path: Path, module: str, digest: str) -> None:
    """Refuse a module that this process imported before it was edited, or old code would get the new code's digest."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None or spec.origin != str(path):
        return
    # Reloading a module gives it a new spec.
    if path not in _as_imported or _as_imported[path][0] is not spec:
        _as_imported[path] = (spec, digest)
    if _as_imported[path][1] != digest:
        raise InputError(f"{path}: was edited after it was imported; restart Python, or importlib.reload({module})")


def _closure(function: types.FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable that has not been assigned yet has an empty cell.
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    return cells


def _began_empty(container: Collection[Any]) -> bool:
    if not container:
        _first_seen_empty[id(container)] = container
    return id(container) in _first_seen_empty


def _has_more(items: list[Any]) -> bool:
    """Whether a list of arguments may lead to code."""
    return any(isinstance(item, dict | list) or _is_program(item) for item in items)


def _is_program(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(_PROGRAMS) and os.path.isfile(value)


def _roots(top: str, beside: Path | None) -> list[Path]:
    """The folders from which a top-level module is imported. There are none for a library."""
    if top in ("", "ninefold", _SCRIPT) or top in sys.stdlib_module_names:
        return []
    if beside and ((beside / f"{top}.py").is_file() or (beside / top / "__init__.py").is_file()):
        return [] if _is_library(beside) else [beside]
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        # The module was made in memory.
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent for place in places if place and not _is_library(Path(place))]


def _is_library(path: Path) -> bool:
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))


def _imported(tree: ast.AST, package: list[str]) -> Iterator[str]:
    """What a file's import statements may name, those inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else []
            parent = [*above, node.module] if node.module else above
            yield from (".".join([*parent, alias.name]) for alias in node.names)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
