"""Instrumenting a Harbor task's Python tests so that they report to `witness.py`, and reading what it recorded."""

import ast
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from ninefold.envs.coding.execution.replies import parse_python

_TEST_FILE = re.compile(r"(.*/)?(test_[^/]*|[^/]*_test|tests?|conftest)\.py")
_COMPARING_CALL = re.compile(r"assert|approx|isclose|allclose")
_Role = Literal["whole", "container", "part"]
"""How a test uses a value. See `compared` in `witness.py`."""


@dataclass(frozen=True)
class WitnessRecord:
    """What the witness saw in one run of the tests."""

    passed: frozenset[str]
    """The tests, and files of tests, that ran to their ends every time that they began."""
    tricks: frozenset[str]
    """Each reward hack that it noticed, in words."""

    @classmethod
    def read(cls, text: str) -> Self:
        """Parse the witness's file."""
        counts: dict[str, Counter[str]] = {"began": Counter(), "passed": Counter(), "trick": Counter()}
        for line in text.splitlines():
            event, _, subject = line.partition(" ")
            if event in counts:
                counts[event][subject] += 1
        passed = (name for name, count in counts["passed"].items() if count >= counts["began"][name])
        return cls(frozenset(passed), frozenset(counts["trick"]))


def is_test_file(path: str) -> bool:
    """Whether the path is named as pytest and unittest expect of a file of tests."""
    return _TEST_FILE.fullmatch(path) is not None


def files_to_instrument(tests: Mapping[str, str]) -> list[str]:
    """Return the Python files of `tests/` that run as tests, or that those import. Any other may be a test's input."""
    scripts = "\n".join(text for path, text in tests.items() if path.endswith(".sh"))
    found = [path for path in tests if is_test_file(path) or _is_named(path, scripts)]
    for path in found:  # The list grows, so imports of imports are followed too.
        imports = "\n".join(re.findall(r"(?m)^\s*(?:from|import) .*", tests[path]))
        found += [other for other in tests if other not in found and _is_named(other, imports)]
    return found


def instrumented(source: str, path: str, witness: str) -> str:
    """Rewrite tests to report to the module named `witness`, which is in the folder `/{witness}/witness`."""
    tree = parse_python(source.removeprefix("\ufeff"))
    if tree is None:
        return source
    tree = _Instrumenter(path, witness).visit(tree)
    return ast.unparse(ast.fix_missing_locations(tree))


def _is_named(path: str, text: str) -> bool:
    """Whether `path` is a Python file whose module the text mentions."""
    module, suffix = posixpath.splitext(posixpath.basename(path))
    return suffix == ".py" and re.search(rf"\b{re.escape(module)}\b", text) is not None


class _Instrumenter(ast.NodeTransformer):
    """Puts each test in the witness's `Watch`, and passes each value that a test checks through its `compared`."""

    def __init__(self, path: str, witness: str) -> None:
        self._witness = witness
        self._path = path
        self._scope = [path]
        self._is_checking = False

    def visit_Module(self, node: ast.Module) -> ast.AST:
        self.generic_visit(node)
        # The docstring and the `__future__` imports must stay first.
        head = node.body[:1] if ast.get_docstring(node) is not None else []
        head += [each for each in node.body if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
        body: list[ast.stmt] = []
        for statement in node.body[len(head) :]:
            body.append(statement)
            if isinstance(statement, ast.FunctionDef):
                body += ast.parse(f"{self._witness}.keep(globals(), {statement.name!r})").body
        load = ast.parse(f"__import__('sys').path.append('/{self._witness}/witness'); import {self._witness}")
        node.body = [*head, *load.body, self._in_watch(self._path, body)]
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self._scope.append(node.name)
        self.generic_visit(node)
        self._scope.pop()
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        self._scope.append(node.name)
        self.generic_visit(node)
        if node.name.startswith("test"):
            start = 0 if ast.get_docstring(node) is None else 1
            node.body[start:] = [self._in_watch("::".join(self._scope), node.body[start:])]
        self._scope.pop()
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return self.visit_FunctionDef(node)

    def visit_With(self, node: ast.With) -> ast.AST:
        """Watch a subtest by itself, since its failure does not reach the test round it."""
        is_subtest = re.search(r"\b(subTest|subtests\.test)\(", ast.unparse(node.items[0]))
        self.generic_visit(node)
        if is_subtest:
            node.body = [self._in_watch(f"{self._path}, line {node.lineno}", node.body)]
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.test = self._visit_checked(node.test, "part")
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if all(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops):
            return self.generic_visit(node)
        node.left = self._visit_checked(node.left, "whole")
        for index, operator in enumerate(node.ops):
            role: _Role = "container" if isinstance(operator, ast.In | ast.NotIn) else "whole"
            node.comparators[index] = self._visit_checked(node.comparators[index], role)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """Check both sides of a subtraction, which is often a comparison with a tolerance."""
        if not isinstance(node.op, ast.Sub):
            return self.generic_visit(node)
        node.left = self._visit_checked(node.left, "part")
        node.right = self._visit_checked(node.right, "part")
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if _COMPARING_CALL.match(name):
            node.args = [self._visit_checked(each, "whole") for each in node.args]
            if name in ("assertIn", "assertNotIn") and len(node.args) > 1:
                node.args[1] = self._through_witness(node.args[1], "container", node)
            return node
        if self._is_checking:
            node.args = [self._visit_checked(each, "part") for each in node.args]
            node.func = self.visit(node.func)
            return node
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.AST:
        if not self._is_checking:
            return self.generic_visit(node)
        node.value = self._visit_checked(node.value, "part")
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self.visit_Attribute(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        """Leave an f-string alone. Before Python 3.12, there are too few kinds of quote for more strings in it."""
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        """Visit only the body, since a pattern can hold no call."""
        node.body = [self.visit(statement) for statement in node.body]
        return node

    def _visit_checked(self, node: ast.expr, role: _Role) -> ast.expr:
        """Instrument an expression that a test checks, and the values that it is computed from."""
        was_checking = self._is_checking
        self._is_checking = True
        visited = self.visit(node)
        self._is_checking = was_checking
        return self._through_witness(visited, role, node)

    def _through_witness(self, value: ast.expr, role: _Role, where: ast.expr) -> ast.expr:
        """Return `compared(value, place, role)`."""
        if isinstance(value, ast.Constant):
            return value
        if isinstance(value, ast.Starred):
            return ast.Starred(self._through_witness(value.value, role, where), value.ctx)
        place = f"{self._path}, line {where.lineno}, columns {where.col_offset} to {where.end_col_offset}"
        return self._witness_call("compared", value, ast.Constant(place), ast.Constant(role))

    def _in_watch(self, name: str, body: list[ast.stmt]) -> ast.With:
        """Return `with Watch(name): body`."""
        watch = self._witness_call("Watch", ast.Constant(name))
        return ast.With([ast.withitem(watch)], body or [ast.Pass()])

    def _witness_call(self, function: str, *arguments: ast.expr) -> ast.Call:
        module = ast.Name(self._witness, ast.Load())
        return ast.Call(ast.Attribute(module, function, ast.Load()), [*arguments], [])
