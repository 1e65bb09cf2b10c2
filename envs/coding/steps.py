"""Small operations on a list of integers, with their usual mistakes. Generated coding tasks are built from them."""

import random
from dataclasses import dataclass

# Each description has its right expression, then two wrong ones. K stands for a small integer.
_TEMPLATES = {
    "keep the values above K": ("[x for x in xs if x > K]", "[x for x in xs if x >= K]", "[x for x in xs if x < K]"),
    "add K to each value": ("[x + K for x in xs]", "[x - K for x in xs]", "[x + K for x in xs[1:]]"),
    "multiply each value by K": ("[x * K for x in xs]", "[x + K for x in xs]", "[abs(x) * K for x in xs]"),
    "drop the first K values": ("xs[K:]", "xs[K + 1 :]", "xs[:K]"),
    "keep the last K values": ("xs[-K:]", "xs[:-K]", "xs[-K - 1 :]"),
    "cap each value at K": ("[min(x, K) for x in xs]", "[max(x, K) for x in xs]", "[x for x in xs if x <= K]"),
    "drop the multiples of K": (
        "[x for x in xs if x % K]",
        "[x for x in xs if not x % K]",
        "[x for x in xs if x != K]",
    ),
    "divide each value by K, rounding down": (
        "[x // K for x in xs]",
        "[int(x / K) for x in xs]",
        "[x % K for x in xs]",
    ),
    "keep the K largest values, largest first": ("sorted(xs)[::-1][:K]", "sorted(xs)[:K]", "sorted(xs)[-K:]"),
    "move the first K values to the end": ("xs[K:] + xs[:K]", "xs[-K:] + xs[:-K]", "xs[K:] + xs[: K - 1]"),
}
FUNCTION_NAMES = tuple(
    "adjust balance collect digest filter_out gather level merge prepare refine select shape tidy trim".split()
)


@dataclass(frozen=True)
class ListOperation:
    """One operation on the list `xs`: in words, as an expression, and as expressions that get it wrong."""

    description: str
    code: str
    mistakes: tuple[str, ...]


def _from_template(description: str, k: int) -> ListOperation:
    code, *mistakes = (expression.replace("K", str(k)) for expression in _TEMPLATES[description])
    return ListOperation(description.replace("K", str(k)), code, tuple(mistakes))


OPERATIONS = [_from_template(description, k) for description in _TEMPLATES for k in range(2, 8)]


def apply(codes: list[str], values: list[int]) -> list[int]:
    """Apply the operations' expressions to a list, in turn. They run unsandboxed, so never pass a model's code."""
    for code in codes:
        values = eval(code, {"xs": values})
    return values


def random_inputs(rng: random.Random, count: int) -> list[list[int]]:
    """Draw `count` lists of small integers, to test operations on."""
    lists = []
    for _ in range(count):
        length = rng.randint(8, 12)
        lists.append([rng.randint(-9, 15) for _ in range(length)])
    return lists
