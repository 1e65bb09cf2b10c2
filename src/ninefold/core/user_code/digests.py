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
_NAMESPACE_TYPES = (argparse.Namespace, types.SimpleNamespace)
_PROGRAM_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")
_digests_at_import: dict[Path, tuple[object, str]] = {}
"""For each loaded module's file: the import that loaded it, and the file's digest when that was first seen."""
_first_seen_empty: dict[int, object] = {}
"""A script's lists and dicts that began empty. They are logs and caches, which calls fill, and are not settings."""


def fingerprint_target(key: str, spec: dict[str, Any]) -> dict[str, Any]:
    """Return a target's arguments by their config keys, and a digest for each user's file or global that it uses."""
    code = _CodeDigests()
    arguments = dict(code.arguments(key, spec))
    return redacted(arguments) | code.labelled(key)


def fingerprint_command(key: str, command: Sequence[str]) -> dict[str, Any]:
    """Return a digest for each file of the user's that a server's command runs."""
    code = _CodeDigests()
    for previous, word in itertools.pairwise(["", *command]):
        if previous == "-m":
            code.add_module(f"{word}.__main__")
        elif _is_program(word):
            code.add_program(word)
    return code.labelled(key)


class _CodeDigests:
    """Collects a digest for everything of the user's that a target uses.

    A module counts whole, with the modules that it imports. A script or a notebook holds settings too, so of that
    only the functions, classes and globals that the target refers to count.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._describing: set[int] = set()
        """The ids of the values that `_describe` is inside, by which it finds a cycle."""

    def labelled(self, key: str) -> dict[str, str]:
        """Return the digests by their names in a fingerprint. `key` is the config key that led to them."""
        return {f"{label} (in {key})": digest for label, digest in sorted(self.digests.items())}

    def arguments(self, key: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Yield a spec's values by their dotted keys, and add the code that any of them names."""
        if isinstance(value, dict) and value:
            for name, part in value.items():
                yield from self.arguments(f"{key}.{name}", part)
        elif isinstance(value, list) and _may_name_code(value):
            yield key, [dict(self.arguments(key, item)) for item in value]
        elif isinstance(value, list):
            yield key, value
        elif _is_program(value):
            self.add_program(value)
            yield key, Path(value).resolve().name
        else:
            if key.endswith("._target_"):
                self._add_target(value)
            yield key, value

    def add_program(self, file: str) -> None:
        """Add a file that is run, such as an MCP server. Its code counts and its folder does not."""
        path = Path(file).resolve()
        self._add_file(path, path.stem, path.parent)

    def _add_target(self, name: str) -> None:
        target = pkgutil.resolve_name(name)
        module, _, attribute = name.rpartition(".")
        if module == _SCRIPT:
            self._add_global(attribute, target)
            return
        self._describe(target)
        for module_name in (module, getattr(target, "__module__", None) or module):
            self.add_module(module_name)
            # An installed package may hold the user's environment. Its file counts, but not what that imports.
            file = getattr(sys.modules.get(module_name), "__file__", None)
            if file and module_name.partition(".")[0] not in ("ninefold", _SCRIPT) and _is_library(Path(file)):
                self.digests[f"the module {module_name}"] = _digest(Path(file).read_bytes())

    def add_module(self, name: str, beside: Path | None = None) -> None:
        """Add a module and the packages above it, if they are the user's. The folder `beside` is searched first."""
        parts = name.split(".")
        for root in _user_import_roots(parts[0], beside):
            for depth in range(1, len(parts) + 1):
                stem = root.joinpath(*parts[:depth])
                for path in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"):
                    if path.is_file():
                        self._add_file(path, ".".join(parts[:depth]), root)

    def _add_file(self, path: Path, module: str, root: Path) -> None:
        """Add a source file, and the user's modules that it imports."""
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
        _check_not_edited_since_import(path, module, self.digests[label])
        package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
        for name in _imported_names(tree, package):
            self.add_module(name, root)

    def _add_global(self, name: str, value: Any, attributes: Collection[str] = ()) -> None:
        """Add a global of the running script. `attributes` are the attribute names that its user reads."""
        if isinstance(value, _NAMESPACE_TYPES) and vars(value).keys() & attributes:
            # A script's options hold its paths and other settings too.
            for attribute in vars(value).keys() & attributes:
                self._add_global(f"{name}.{attribute}", getattr(value, attribute))
            return
        if inspect.ismodule(value):
            for attribute in attributes:
                self.add_module(f"{value.__name__}.{attribute}")
        label = f"the script's {name}"
        if label not in self.digests:
            # The label is taken first, since a function may refer to itself.
            self.digests[label] = ""
            # Under a user's key, text is taken for a secret by its name too. Code never is.
            described = redacted({f"envs.{name}": value} if isinstance(value, str) else self._describe(value))
            self.digests[label] = _digest(repr(described).encode())

    def _describe(self, value: Any) -> Any:
        """Return a value as plain data that is the same in every process. A library's object gives only its type."""
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes | numbers.Number | range | datetime.date | datetime.timedelta | enum.Enum):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, PurePath):
            return value.name
        if id(value) in self._describing:
            return "itself"
        self._describing.add(id(value))
        described = self._describe_parts(value)
        self._describing.remove(id(value))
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
            self.add_module(value.__name__)
            return value.__name__
        if inspect.isclass(value):
            return self._describe_class(value)
        if inspect.isfunction(value):
            return self._describe_function(value)
        return self._describe_object(value)

    def _describe_class(self, cls: type) -> Any:
        bases = self._describe(cls.__bases__)
        if cls.__module__ != _SCRIPT:
            self.add_module(cls.__module__)
            return cls.__qualname__
        members = {name: part for name, part in vars(cls).items() if not name.startswith("__") or callable(part)}
        # A pydantic model takes its fields' defaults out of the class.
        members |= {name: field.default for name, field in vars(cls).get("__pydantic_fields__", {}).items()}
        return [bases, [{name: self._describe(part)} for name, part in members.items()]]

    def _describe_function(self, function: types.FunctionType) -> Any:
        wrapped = self._describe(getattr(function, "__wrapped__", None))
        module_name = function.__globals__.get("__name__", "")
        if module_name != _SCRIPT:
            self.add_module(module_name)
            if not _user_import_roots(module_name.partition(".")[0], None):
                return [function.__qualname__, wrapped]
        cells = _closure(function)
        closure = [{name: self._describe(part)} for name, part in sorted(cells.items()) if name != "__class__"]
        if module_name != _SCRIPT:
            return [function.__qualname__, closure]
        self._add_referenced_names(function)
        signature = [function.__defaults__, function.__kwdefaults__, repr(function.__annotations__), function.__doc__]
        # A decorator may have left a name here, as `@tool(name=...)` does.
        signature += [value for value in vars(function).values() if isinstance(value, str) and value]
        return [self._describe(function.__code__), self._describe(signature), closure]

    def _add_referenced_names(self, function: types.FunctionType) -> None:
        """Add the globals that a script's function reads, and the modules that it imports."""
        instructions = list(_instructions(function.__code__))
        attributes = {
            instruction.argval
            for instruction in instructions
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
        }
        # A global that the function sets is its own count or cache.
        assigned = {instruction.argval for instruction in instructions if instruction.opname == "STORE_GLOBAL"}
        for instruction in instructions:
            if instruction.opname == "IMPORT_NAME":
                for name in (instruction.argval, *(f"{instruction.argval}.{attribute}" for attribute in attributes)):
                    self.add_module(name)
            elif instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__.keys() - assigned:
                self._add_global(instruction.argval, function.__globals__[instruction.argval], attributes)

    def _describe_object(self, value: Any) -> Any:
        cls = type(value)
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
        if hasattr(cls, "tolist"):
            return self._describe(value.tolist())
        if hasattr(cls, "to_csv"):
            return value.to_csv()
        is_users = cls.__module__ == _SCRIPT or _user_import_roots(cls.__module__.partition(".")[0], None)
        fields = {}
        if is_users or isinstance(value, (*_NAMESPACE_TYPES, string.Template)):
            slots = [name for base in cls.__mro__ for name in vars(base).get("__slots__", ())]
            fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
            fields |= getattr(value, "__dict__", {})
        return [self._describe(cls), [{name: self._describe(part)} for name, part in fields.items()]]


def _check_not_edited_since_import(path: Path, module: str, digest: str) -> None:
    """Refuse a module that this process imported before it was edited, or old code would get the new code's digest."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None or spec.origin != str(path):
        return
    # Reloading a module gives it a new spec.
    if path not in _digests_at_import or _digests_at_import[path][0] is not spec:
        _digests_at_import[path] = (spec, digest)
    if _digests_at_import[path][1] != digest:
        raise InputError(f"{path}: was edited after it was imported; restart Python, or importlib.reload({module})")


def _closure(function: types.FunctionType) -> dict[str, Any]:
    """Return the values that a function closes over, by name."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable that has not been assigned yet has an empty cell.
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    return cells


def _began_empty(container: Collection[Any]) -> bool:
    """Whether a container was empty when it was first seen."""
    if not container:
        _first_seen_empty[id(container)] = container
    return id(container) in _first_seen_empty


def _may_name_code(items: list[Any]) -> bool:
    """Whether a list of arguments may lead to code."""
    return any(isinstance(item, dict | list) or _is_program(item) for item in items)


def _is_program(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(_PROGRAM_SUFFIXES) and os.path.isfile(value)


def _user_import_roots(top: str, beside: Path | None) -> list[Path]:
    """Return the folders from which a user's top-level module is imported. Ninefold and libraries have none."""
    if top in ("", "ninefold", _SCRIPT) or top in sys.stdlib_module_names:
        return []
    if beside and ((beside / f"{top}.py").is_file() or (beside / top / "__init__.py").is_file()):
        return [] if _is_library(beside) else [beside]
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        # The module was made in memory.
        return []
    if spec is None:
        return []
    locations = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(location).parent for location in locations if location and not _is_library(Path(location))]


def _is_library(path: Path) -> bool:
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))


def _imported_names(tree: ast.AST, package: list[str]) -> Iterator[str]:
    """Yield the dotted names that a file's import statements mention, those inside functions too."""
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
