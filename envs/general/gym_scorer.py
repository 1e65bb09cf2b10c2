"""A script that runs inside a sandbox: it asks a reasoning-gym dataset's own scorer about one answer.

It writes the file `began` before it looks at the answer, and `right` only if the answer has full marks.
"""

import ast
import json
import re
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

_FUNCTIONS = set(
    "Abs abs acos acosh arccos arcsin arctan asin asinh atan atanh cos cosh cot csc exp ln log pi Rational sec sin "
    "sinh sqrt tan tanh".split()
)
_FORMULA_PART = re.compile(
    r"0[xX][\da-fA-F]+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|([A-Za-z_]\w*)|[-+*/^(),\s]", re.ASCII
)
_PLAIN_TEXT = re.compile(r"[\w .,+-]*")
_NAN = re.compile(r"(?<![a-z])nan[ij]?(?![a-z])", re.IGNORECASE)
_TARGET_NUMBER_PUZZLES = ("countdown", "puzzle24")
"""Their scorers round the result and take any operator. That of puzzle24 takes any four numbers, too."""


class Scorer:
    """A dataset's scorer for one puzzle, which evaluates nothing but formulas and plain data."""

    def __init__(self, name: str, seed: int) -> None:
        import reasoning_gym

        self._name = name
        self._dataset = reasoning_gym.create_dataset(name, size=2, seed=seed)
        self._entry = self._dataset[0]
        self._may_evaluate = True
        # The scorer's first call imports modules, which evaluate code of their own.
        self.accepts(self._entry["answer"])
        sys.addaudithook(self._block_code)

    def accepts(self, answer: str) -> bool:
        """Whether an answer gets full marks."""
        # nan is never further from the right number than a scorer allows.
        if _NAN.search(answer) and not _NAN.search(self._entry["answer"]):
            return False
        self._may_evaluate = _is_formula(answer) or _is_plain_literal(answer)
        try:
            if self._name in _TARGET_NUMBER_PUZZLES:
                return _makes_target(answer, self._entry["metadata"])
            return bool(self._dataset.score_answer(answer, self._entry) >= 1)
        except Exception:
            return False
        finally:
            self._may_evaluate = True

    def is_sound(self) -> bool:
        """Whether the scorer can be trusted: it must reject nonsense, and a wrong answer beside the right one."""
        right = self._entry["answer"]
        other = self._dataset[1]["answer"]
        if other == right:
            other = "7"
        wrong = ("zzz", "0", "1", "[]", f"{right} or {other}", f"{other} or {right}")
        return not any(map(self.accepts, wrong))

    def _block_code(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook that stops an answer from running as code, which could reach the verdict or the reference."""
        if event == "exec" and not self._may_evaluate and not Path(arguments[0].co_filename).is_absolute():
            raise ValueError("the answer is code")


def _is_formula(text: str) -> bool:
    """Whether it has only numbers, arithmetic, one-letter variables and functions of mathematics."""
    names = filter(None, _FORMULA_PART.findall(text))
    return not _FORMULA_PART.sub("", text) and all(len(name) == 1 or name in _FUNCTIONS for name in names)


def _is_plain_literal(text: str) -> bool:
    """Whether it is a literal whose strings, which SymPy would evaluate in their turn, call nothing."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
        ast.literal_eval(tree)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return False
    return all(_PLAIN_TEXT.fullmatch(str(node.value)) for node in ast.walk(tree) if isinstance(node, ast.Constant))


def _makes_target(answer: str, puzzle: dict[str, Any]) -> bool:
    """Whether the four operations on the puzzle's numbers, each used once, give its target exactly."""
    if not re.fullmatch(r"[0-9 ()+*/-]+", answer) or "**" in answer or "//" in answer:
        return False
    if sorted(map(int, re.findall(r"\d+", answer))) != sorted(puzzle["numbers"]):
        return False
    value = eval(re.sub(r"\d+", r"Fraction(\g<0>)", answer), {"Fraction": Fraction})
    return bool(value == puzzle.get("target", 24))


def main() -> None:
    """Score the answer in `given.json`, and leave the verdict as files."""
    name, seed, answer = json.loads(Path("given.json").read_text())
    scorer = Scorer(name, seed)
    is_sound = scorer.is_sound()
    Path("began").touch()
    if is_sound and scorer.accepts(answer):
        Path("right").touch()


if __name__ == "__main__":
    main()
