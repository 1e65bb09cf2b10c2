"""The child process of `symbolic.py`: it compares expressions with math-verify, one JSON line for each request."""

import functools
import json
import logging
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy2 as latex
from math_verify import verify

_DIGITS = 400
"""math-verify takes a difference below 10 ** -digits for zero. Its default would make all tiny values equal."""
_NORMALIZATION = latex.NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
)
_CONVERSION = latex.ConversionConfig(lowercase_symbols=False)
_TO_LATEX = (
    (r"\*\*", "^"),
    (r"\^(-?\d+)", r"^{\1}"),
    (r"(?<![\\A-Za-z])(pi|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp)(?![a-z])", r"\\\1 "),
    (r"\\?sqrt ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (r"(?<=\d)e([-+]?\d+)", r" \\cdot 10^{\1}"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"°", ""),
)


def equal(given: str, expected: str) -> bool:
    """Whether two expressions, equations or sets are mathematically equal."""
    answer = _with_exact_decimals(_parse(given))
    reference = _with_exact_decimals(_parse(expected))
    # math-verify would take `x + y = 3` for 3, and ignores the case of a lone symbol.
    if isinstance(answer, sympy.Eq) != isinstance(reference, sympy.Eq):
        return False
    if isinstance(answer, sympy.Symbol) and isinstance(reference, sympy.Symbol):
        return answer == reference
    return verify(reference, answer, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None)


def is_unsimplified(given: str, expected: str, form: str, *question_expressions: str) -> bool:
    """Whether a right value copies the question, leaves arithmetic undone, or is not in the `form` asked for."""
    answer = _parse(given)
    reference = _parse(expected)
    if _structure(answer) == _structure(reference):
        return False
    if _structure(answer) in map(_structure_of_text, question_expressions):
        return True
    if _has_arithmetic(answer) and not _has_arithmetic(reference):
        return True
    if form == "factored":
        return _count_factors(answer) < _count_factors(reference)
    if form == "expanded":
        return _has_brackets(answer) and not _has_brackets(reference)
    return form == "simplified" and _count_leaves(answer) > _count_leaves(reference) + 1


def evaluate(text: str) -> float | None:
    """Return the value of a real constant, or None if it is not finite."""
    value = float(_parse(text).doit().evalf())
    return value if math.isfinite(value) else None


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    """Parse as math-verify does, but keep the case of variables and take no trailing letter for a unit."""
    for pattern, replacement in _TO_LATEX:
        text = re.sub(pattern, replacement, text)
    return latex.latex2sympy(text, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION)


def _with_exact_decimals(expression: Any) -> Any:
    """Turn decimals into fractions, since math-verify rounds a decimal to six places."""
    decimals = expression.atoms(sympy.Float)
    return expression.xreplace({decimal: sympy.Rational(str(decimal)) for decimal in decimals})


def _operands(node: Any) -> list[Any]:
    """Return the terms of a sum or the factors of a product, however they are nested."""
    operands = []
    for argument in node.args:
        is_nested = type(argument) is type(node) and isinstance(node, sympy.Add | sympy.Mul)
        operands += _operands(argument) if is_nested else [argument]
    return operands


def _structure(node: Any) -> str:
    """Describe an expression as it is written, but for the order of its terms and factors."""
    if not isinstance(node, sympy.Basic) or not node.args:
        return str(node)
    operands = [_structure(operand) for operand in _operands(node)]
    if isinstance(node, sympy.Add | sympy.Mul | sympy.Eq):
        operands.sort()
    return f"{type(node).__name__}({', '.join(operands)})"


def _structure_of_text(text: str) -> str | None:
    return _try(lambda: _structure(_parse(text)))


def _nodes(expression: Any) -> list[Any]:
    if isinstance(expression, sympy.MatrixBase):
        return [node for entry in expression for node in _nodes(entry)]
    return list(sympy.preorder_traversal(expression))


def _has_arithmetic(expression: Any) -> bool:
    """Whether an operation is left to do, such as `2 + 3`, `5^2`, `4!` or an integral."""
    for node in _nodes(expression):
        if isinstance(node, sympy.Integral | sympy.Derivative | sympy.Limit | sympy.Sum | sympy.Product):
            return True
        if isinstance(node, sympy.Add | sympy.Mul):
            numbers = [operand for operand in _operands(node) if operand.is_Integer]
            if not node.is_Add:
                # A factor of 1 or -1 is how sympy divides and subtracts.
                numbers = [number for number in numbers if abs(number) != 1]
            if len(numbers) > 1 or _has_like_terms(node):
                return True
        elif isinstance(node, sympy.Pow | sympy.binomial | sympy.factorial) and _is_small_integer(node):
            return True
    return False


def _has_like_terms(node: Any) -> bool:
    """Whether a sum has terms that differ only by a coefficient, as `2y + 4y` has."""
    if not node.is_Add:
        return False
    terms = [term.doit().as_coeff_Mul()[1] for term in _operands(node)]
    return len(set(terms)) < len(terms)


def _is_small_integer(node: Any) -> bool:
    """Whether an operation on whole numbers has a result that one would write out, as `2^{70}` has not."""
    return all(operand.is_Integer and 0 < operand < 1000 for operand in node.args) and bool(node.doit() < 10**6)


def _count_factors(node: Any) -> int:
    if isinstance(node, sympy.Mul):
        return sum(map(_count_factors, node.args))
    if isinstance(node, sympy.Pow) and node.exp.is_Integer:
        return abs(int(node.exp)) * _count_factors(node.base)
    return 0 if node in (1, -1) else 1


def _has_brackets(expression: Any) -> bool:
    """Whether a sum is multiplied or raised to a power."""
    products = [node for node in _nodes(expression) if isinstance(node, sympy.Mul | sympy.Pow)]
    return any(operand.is_Add for product in products for operand in product.args)


def _count_leaves(expression: Any) -> int:
    """Count the numbers and variables, leaving out the -1 by which sympy subtracts and divides."""
    return sum(not node.args and node != -1 for node in _nodes(expression))


def _try(function: Callable[..., Any], *arguments: str) -> Any:
    """Return None for text that is not maths. The parser and sympy raise errors of every type on it."""
    try:
        return function(*arguments)
    except Exception:
        return None


def _serve() -> None:
    functions: dict[str, Callable[..., Any]] = {
        "equal": equal,
        "is_unsimplified": is_unsimplified,
        "evaluate": evaluate,
    }
    logging.disable(logging.WARNING)
    equal("\\frac{x}{2} + \\sqrt{2}", "0.5x")  # The slow first call must not count against an answer.
    print("ready", flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(_try(functions[name], *arguments)), flush=True)


if __name__ == "__main__":
    _serve()
