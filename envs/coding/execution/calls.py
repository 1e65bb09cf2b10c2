"""Calling model-written functions. Only arguments go into their sandbox, and only plain data comes out."""

import ast
import builtins
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ninefold.envs.coding.execution.packing import PACKING
from ninefold.envs.sandboxes.base import ExecResult, SandboxLimits
from ninefold.envs.sandboxes.embedded import EmbeddedSandbox
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Unjudgeable

LIMITS = SandboxLimits(seconds=10.0, output_bytes=1 << 20)
_EMBEDDED_LIMITS = replace(LIMITS, seconds=3.0, memory_bytes=256 << 20)
MAX_SOURCE_CHARACTERS = 100_000
Arguments = tuple[Sequence[Any], Mapping[str, Any]]
"""One call's positional and keyword arguments."""
_UNIMPLEMENTED = re.compile("not (yet )?(supported|implemented)(?! between)|keyword")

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
"""Helpers for a program in the sandbox. The program ends by calling `_report`, which prints its result as a literal."""


class CodeFailed(Exception):
    """The code gave no result. The message says why."""


def call_function(
    shells: Shells, source: str, name: str, calls: Sequence[Arguments], *, packed: bool = False
) -> list[Any]:
    """Call the function `name` of `source` in a sandbox, and return its result for each call. Raises CodeFailed.

    With `packed`, arguments and results are in the form of `PACKING`.
    """
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise CodeFailed(f"it is over {MAX_SOURCE_CHARACTERS} characters")
    if packed:
        helpers = PRELUDE + PACKING
        results = f"[_pack({name}(*_args, **_keywords)) for _args, _keywords in _unpack({list(calls)!r})]"
    else:
        helpers = PRELUDE
        results = f"[_plain({name}(*_args, **_keywords)) for _args, _keywords in {list(calls)!r}]"
    main = f"{helpers}\n_report({results})\n"
    files = {"solution.py": source, "main.py": f"from solution import {name}\n{main}"}
    report = run_program(shells, f"{source}\n{main}", builds_sets(source), files)
    return check_result_count(report, len(calls))


def run_program(shells: Shells, program: str, prefer_cpython: bool, files: Mapping[str, str] | None = None) -> Any:
    """Run a program in a sandbox, and return what it passes to `_report`. Raises CodeFailed.

    The embedded interpreter is faster, so it goes first. CPython has the last word on a failure, if there is a shell.
    `files` is the same program as modules, for CPython.
    """
    if not prefer_cpython or shells.missing():
        sandbox = EmbeddedSandbox(_EMBEDDED_LIMITS)
        sandbox.write({"main.py": program})
        try:
            return parse_report(sandbox.exec("python main.py"))
        except CodeFailed as failure:
            why_no_shell = shells.missing()
            if why_no_shell and _needs_cpython(str(failure), program):
                raise Unjudgeable(f"the embedded interpreter cannot run this ({failure}), and {why_no_shell}") from None
            if why_no_shell:
                raise CodeFailed(f"{failure} (in the embedded interpreter, as there is no shell)") from None
    result, _ = shells.run("python main.py", LIMITS, files or {"main.py": program})
    return parse_report(result)


def builds_sets(source: str) -> bool:
    """Whether the code makes a set. The embedded interpreter orders sets unlike CPython, and code depends on that."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Set | ast.SetComp):
            return True
        if isinstance(node, ast.Name) and node.id in ("set", "frozenset"):
            return True
    return False


def parse_report(result: ExecResult) -> Any:
    """Return the literal that `_report` printed on the last line of the output. Raises CodeFailed."""
    if result.limit:
        raise CodeFailed(f"it broke the {result.limit} limit")
    last_line = result.output.rstrip("\n").rpartition("\n")[2]
    if result.status:
        raise CodeFailed(last_line[:200] or "it exited early")
    try:
        expression = _InfAndNan().visit(ast.parse(last_line, mode="eval"))
        value = ast.literal_eval(expression)
        repr(value)  # An integer can be too long to print.
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise CodeFailed("it exited early") from None
    return value


def check_result_count(results: Any, count: int) -> list[Any]:
    """Return the results. Raises CodeFailed unless they are a list of `count`."""
    if not isinstance(results, list) or len(results) != count:
        raise CodeFailed("it did not give one result for each call")
    return results


class _InfAndNan(ast.NodeTransformer):
    """Turns the names `inf` and `nan` into constants, since `repr` writes them and `literal_eval` refuses them."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def _needs_cpython(error: str, program: str) -> bool:
    """Whether the embedded interpreter's error comes from a feature that it lacks, and not from an ordinary bug."""
    kind, _, message = error.partition(": ")
    quoted = re.search(r"'([\w.]+)'", message)
    name = quoted[1] if quoted else ""
    if kind == "SyntaxError":
        try:
            ast.parse(program)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
        return True
    if f"raise {kind}" in program and kind != "TypeError":
        return False
    if kind == "NameError":
        return hasattr(builtins, name)
    if kind == "ModuleNotFoundError":
        return name.partition(".")[0] in sys.stdlib_module_names
    no_attribute = re.match(r"'(\w+)' object has no attribute '(\w+)'", message)
    if kind == "AttributeError" and no_attribute:
        type_name, attribute = no_attribute.groups()
        # A module's attributes cannot be looked up without importing it.
        return type_name == "module" or hasattr(getattr(builtins, type_name, None), attribute)
    return kind in ("NotImplementedError", "ImportError", "AttributeError") or bool(_UNIMPLEMENTED.search(message))
