"""A question over tables, answered by running Python and writing a file."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ninefold.core import seeds
from ninefold.envs.agents.relay import PEOPLE, ROOMS
from ninefold.envs.files import FileEnvironment, Files
from ninefold.envs.sandboxes.embedded import QUICK_LIMITS, EmbeddedSandbox
from ninefold.envs.tools import tool
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

DELIVERABLE = "result.json"
_PROGRAM = ".main.py"
_REGIONS = ("north", "south", "east", "west")
# The level from which each complication is there.
_FILTER = 2
_JOIN = 3
_REPEATS = 4
_PRICES = 5


class AnalysisEnv(FileEnvironment):
    """Virtual files, and Python in the embedded sandbox to work on them."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = Files(files)

    @tool
    def python(self, code: str) -> str:
        """Run Python beside the files. It has json, re and math, but no csv."""
        sandbox = EmbeddedSandbox(QUICK_LIMITS)
        try:
            sandbox.write(self.files.texts | {_PROGRAM: code})
        except ValueError as error:
            return f"The files cannot be laid out: {error}."
        result = sandbox.exec(f"python {_PROGRAM}")
        left = {path: content.decode(errors="replace") for path, content in sandbox.files().items() if path != _PROGRAM}
        # A file that is gone gets None, which deletes it.
        self.files.change({path: left.get(path) for path in self.files.texts | left})
        if result.limit:
            return f"{result.output}Stopped at the limit on {result.limit}."
        return result.output or "No output."

    def snapshot(self) -> Snapshot:
        return {"files": dict(self.files.texts)}

    def restore(self, snapshot: Snapshot) -> None:
        self.files = Files(snapshot["files"])


class Analysis(TaskFamily):
    """Totals by group. Each level after the first adds one of a filter, a join, repeated rows and a table of prices."""

    name = "analysis"
    domain = "general"
    max_level = _PRICES
    words = PEOPLE + ROOMS

    def generate(self, rng: random.Random, level: int) -> Task:
        regions = {name: rng.choice(_REGIONS) for name in rng.sample(PEOPLE, 2 + level)}
        prices = {name: rng.randint(2, 30) for name in rng.sample(ROOMS, 4)}
        orders = [
            (id, rng.choice(list(regions)), rng.choice(list(prices)), rng.randint(1, 20), rng.randint(1, 12))
            for id in range(1, 8 * level + 1)
        ]
        first_month = rng.choice(orders)[-1] if level >= _FILTER else 1
        totals: Counter[str] = Counter()
        for _, customer, product, units, month in orders:
            if month >= first_month:
                group = regions[customer] if level >= _JOIN else customer
                totals[group] += units * (prices[product] if level >= _PRICES else 1)
        if level >= _REPEATS:
            orders += rng.sample(orders, 2 * level)
        files = {"orders.csv": _csv("id,customer,product,units,month", rng.sample(orders, len(orders)))}
        if level >= _JOIN:
            files["customers.csv"] = _csv("customer,region", regions.items())
        if level >= _PRICES:
            files["prices.csv"] = _csv("product,price", prices.items())
        prompt = _prompt(files, level, first_month)
        data = {"files": files, "totals": dict(totals), "deliverable": DELIVERABLE}
        return Task(self.name, f"{self.name} {seeds.derive(files):x}", prompt, data, level)

    def open(self, task: Task) -> AnalysisEnv:
        return AnalysisEnv(task.data["files"])

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        try:
            totals = json.loads(snapshot["files"][DELIVERABLE])
        except (KeyError, ValueError, RecursionError):
            return Verdict(0.0, f"{DELIVERABLE} is missing, or is not JSON")
        # True equals 1.
        if totals != task.data["totals"] or bool in map(type, totals.values()):
            return Verdict(0.0, "the totals are wrong")
        if any(snapshot["files"].get(path) != text for path, text in task.data["files"].items()):
            return Verdict(0.0, "collateral change: a table was altered")
        return Verdict(1.0, "correct")

    def solve(self, task: Task, care: float) -> Solution:
        if care > 0.5:
            yield Call("python", {"code": "print(open('orders.csv').read()[:80])"})
        yield Call("python", {"code": _program_for(task.prompt)})
        yield Answer(f"The totals are in {DELIVERABLE}.")


def _prompt(paths: Iterable[str], level: int, first_month: int) -> str:
    measure = "revenue" if level >= _PRICES else "units"
    group = "region" if level >= _JOIN else "customer"
    since = f" in month {first_month} or later" if first_month > 1 else ""
    warning = "Some orders were entered twice. " if level >= _REPEATS else ""
    return (
        f"From {', '.join(paths)}, find the total {measure} for each {group} that has orders{since}. "
        f"{warning}Write them to {DELIVERABLE} as one JSON object."
    )


def _program_for(prompt: str) -> str:
    """Write the solver's program, from the prompt alone."""
    orders = "{r[0]: r for r in rows('orders.csv')}.values()" if "twice" in prompt else "rows('orders.csv')"
    group = "dict(rows('customers.csv'))[customer]" if "region" in prompt else "customer"
    value = "int(units) * int(dict(rows('prices.csv'))[product])" if "revenue" in prompt else "int(units)"
    filters = [f"    if int(month) < {month}: continue" for month in re.findall(r"month (\d+)", prompt)]
    lines = [
        "def rows(name):",
        "    return [line.split(',') for line in open(name).read().split()[1:]]",
        "totals = {}",
        f"for id, customer, product, units, month in {orders}:",
        *filters,
        f"    key = {group}",
        f"    totals[key] = totals.get(key, 0) + {value}",
        "import json",
        f"open('{DELIVERABLE}', 'w').write(json.dumps(totals))",
    ]
    return "\n".join(lines)


def _csv(header: str, rows: Iterable[Sequence[object]]) -> str:
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    return "\n".join(lines) + "\n"
