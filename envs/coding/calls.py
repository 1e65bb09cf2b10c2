"""Calling model-written functions. Only arguments go into their sandbox, and only plain data comes out."""

import ast
import builtins
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ninefold.envs.coding.packing import PACKING
from ninefold.envs.sandboxes.base import ExecResult, SandboxLimits
from ninefold.envs.sandboxes.embedded import Embedded
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Unjudgeable

LIMITS = SandboxLimits(seconds=10.0, output_bytes=1 << 20)
_EMBEDDED_LIMITS = replace(LIMITS, seconds=3.0, memory_bytes=256 << 20)
MAX_SOURCE_CHARACTERS = 100_000
Arguments = tuple[Sequence[Any], Mapping[str, Any]]

PRELUDE = """
inf, nan = float("inf"), float("nan")

def _plain(value):
    if value is None:
        return None
    for kind in (bool, int, float, str, bytes):
        if isinstance(value, kind):
            return kind(value)
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind([_plain(item) for item in value])
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    raise TypeError("a result is not plain data")

def _report(value):
    print("\\n" + repr(_plain(value)))
"""
"""What a driver may use. It ends by calling `_report`."""


class Failed(Exception):
    """The code gave no result. The message says why."""


def call(shells: Shells, source: str, name: str, calls: Sequence[Arguments], *, packed: bool = False) -> list[Any]:
    """The function's result for each call. With `packed`, arguments and results are in the form of `PACKING`."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise Failed(f"it is over {MAX_SOURCE_CHARACTERS} characters")
    if packed:
        results = f"[_pack({name}(*_args, **_keywords)) for _args, _keywords in _unpack({list(calls)!r})]"
    else:
        results = f"[_plain({name}(*_args, **_keywords)) for _args, _keywords in {list(calls)!r}]"
    driver = f"{PRELUDE}{PACKING if packed else ''}\n_report({results})\n"
    files = {"solution.py": source, "main.py": f"from solution import {name}\n{driver}"}
    return one_each(run(shells, f"{source}\n{driver}", builds_sets(source), files), len(calls))


def run(shells: Shells, program: str, prefer_cpython: bool, files: Mapping[str, str] | None = None) -> Any:
    """What the program reports. `files` is the same program as modules, for CPython, which has the last word."""
    missing = shells.missing() if prefer_cpython else None
    if missing or not prefer_cpython:
        embedded = Embedded(_EMBEDDED_LIMITS)
        embedded.write({"main.py": program})
        try:
            return reported(embedded.exec("python main.py"))
        except Failed as failure:
            if (missing := shells.missing()) and _beyond_embedded(str(failure), program):
                raise Unjudgeable(f"the embedded interpreter cannot run this ({failure}), and {missing}") from None
            if missing:
                raise Failed(f"{failure} (in the embedded interpreter, as there is no shell)") from None
    return reported(shells.run("python main.py", LIMITS, files or {"main.py": program})[0])


def builds_sets(source: str) -> bool:
    """The embedded interpreter's sets keep their items in another order than CPython's, and code does depend on it."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(n, ast.Set | ast.SetComp) or getattr(n, "id", "") in ("set", "frozenset") for n in nodes)


def reported(result: ExecResult) -> Any:
    last = result.output.rstrip("\n").rpartition("\n")[2]
    if result.limit or result.status:
        raise Failed(f"it broke the {result.limit} limit" if result.limit else last[:200] or "it exited early")
    try:
        value = ast.literal_eval(_Floats().visit(ast.parse(last, mode="eval")))
        repr(value)  # An integer can be too long to print.
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Failed("it exited early") from None
    return value


def one_each(results: Any, count: int) -> list[Any]:
    if not isinstance(results, list) or len(results) != count:
        raise Failed("it did not give one result for each call")
    return results


class _Floats(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def _beyond_embedded(error: str, program: str) -> bool:
    """Whether the error is for want of a feature that CPython has, and not an ordinary slip."""
    kind, _, message = error.partition(": ")
    quoted = (re.findall(r"'([\w.]+)'", message) or [""])[0]
    if kind == "SyntaxError":
        try:
            return bool(ast.parse(program))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
    if f"raise {kind}" in program and kind != "TypeError":
        return False
    if kind == "NameError":
        return hasattr(builtins, quoted)
    if kind == "ModuleNotFoundError":
        return quoted.partition(".")[0] in sys.stdlib_module_names
    if kind == "AttributeError" and (lacking := re.match(r"'(\w+)' object has no attribute '(\w+)'", message)):
        # A module's attributes cannot be looked up without importing it.
        return lacking[1] == "module" or hasattr(getattr(builtins, lacking[1], None), lacking[2])
    unimplemented = re.search("not (yet )?(supported|implemented)(?! between)|keyword", message)
    return kind in ("NotImplementedError", "ImportError", "AttributeError") or bool(unimplemented)
