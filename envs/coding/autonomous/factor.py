"""Find the combination of columns that predicts a noisy return."""

import random
import shlex
import statistics
from typing import Any

from ninefold.envs.coding.autonomous.assignment import Autonomous, Cases, deliver
from ninefold.envs.types import Call, Solution, Task, Verdict

COLUMNS = tuple(
    "accruals beta carry debt flow growth income liquidity margin momentum payout quality size skew spread "
    "surprise turnover value volume yield".split()
)
_SHARE_NEEDED = 0.9
_SEARCH = """import csv, itertools, statistics
rows = [{k: float(v) for k, v in row.items()} for row in csv.DictReader(open("data.csv"))]
returns = [row.pop("return") for row in rows]
forms = [f'row["{a}"] {op} row["{b}"]' for a, b in itertools.combinations(rows[0], 2) for op in "+-*"]
fits = {form: statistics.correlation(eval(f"[{form} for row in rows]"), returns) for form in forms}
best = max(fits, key=lambda form: abs(fits[form]))
print(best if fits[best] > 0 else f"-({best})")"""


class Factor(Autonomous):
    """A table of noisy returns. Level n has 2n + 2 columns, of which two matter."""

    name = "factor"
    max_level = 6
    words = COLUMNS

    def generate(self, rng: random.Random, level: int) -> Task:
        columns = rng.sample(COLUMNS, 2 * level + 2)
        one, other = sorted(rng.sample(columns, 2))
        symbol = rng.choice("+-*")
        sign = rng.choice([1, -1])
        # Each case is a row, and its noisy return with the signal that is in it.
        cases: list[Any] = []
        for _ in range(550):
            row = {column: round(rng.gauss(0, 1), 2) for column in columns}
            signal = sign * _combine(symbol, row[one], row[other])
            noisy_return = round(signal + rng.gauss(0, 1.2), 2)
            cases.append([[row], [noisy_return, signal]])
        table = [[*columns, "return"]]
        for (row,), (noisy_return, _) in cases[:150]:
            table.append([str(value) for value in (*row.values(), noisy_return)])
        goal = (
            "Something in data.csv predicts its column `return`. Write a function that takes a row, as a dict of the "
            "other columns, and gives a number that correlates with the return nearly as well as any can."
        )
        files = {"data.csv": "".join(",".join(line) + "\n" for line in table)}
        key = f"{sign} {one} {symbol} {other}"
        return self.make_task(key, goal, "row", level, files, public=cases[150:250], hidden=cases[250:])

    def assess(self, task: Task, cases: Cases, results: list[Any]) -> Verdict:
        """Pass results that correlate with the returns nearly as well as the true signal does."""
        returns, signals = zip(*(pair for _, pair in cases), strict=True)
        try:
            fit = statistics.correlation([float(value) for value in results], returns)
        except (TypeError, ValueError, OverflowError):
            return Verdict(0.0, "the answers must be numbers, and not all the same")
        needed = _SHARE_NEEDED * statistics.correlation(signals, returns)
        return Verdict(float(needed <= fit <= 1), f"the correlation is {fit:.2f}, and {needed:.2f} is needed")

    def solve(self, task: Task, care: float) -> Solution:
        found = yield Call("shell", {"command": shlex.join(["python", "-c", _SEARCH])})
        yield from deliver([f"return {found.strip()}"], care)


def _combine(symbol: str, a: float, b: float) -> float:
    """The product is scaled to vary about as much as a sum does."""
    return {"+": a + b, "-": a - b, "*": 1.4 * a * b}[symbol]
