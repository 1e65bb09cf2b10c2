"""Small operations on a list of integers, with their usual mistakes. Generated coding tasks are built from them."""

import random
from dataclasses import dataclass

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
NAMES = tuple(
    "adjust balance collect digest filter_out gather level merge prepare refine select shape tidy trim".split()
)


@dataclass(frozen=True)
class ListOperation:
    description: str
    code: str
    mistakes: tuple[str, ...]


STEPS = [
    ListOperation(
        text.replace("K", str(k)), code.replace("K", str(k)), tuple(each.replace("K", str(k)) for each in mistakes)
    )
    for text, (code, *mistakes) in _TEMPLATES.items()
    for k in range(2, 8)
]


def apply(codes: list[str], values: list[int]) -> list[int]:
    for code in codes:
        values = eval(code, {"xs": values})  # Only ever the templates above.
    return values


def inputs(rng: random.Random, count: int) -> list[list[int]]:
    return [[rng.randint(-9, 15) for _ in range(rng.randint(8, 12))] for _ in range(count)]
