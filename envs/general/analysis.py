"""A question over tables, answered by running Python and writing a file."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ninefold.core import seeds
from ninefold.envs.agents.relay import PEOPLE, ROOMS
from ninefold.envs.coding.project import Project
from ninefold.envs.files import EDIT, READ
from ninefold.envs.sandboxes.embedded import QUICK, Embedded
from ninefold.envs.types import STRING, Answer, Call, Snapshot, Solution, Task, TaskFamily, Tool, Verdict

DELIVERABLE = "result.json"
_PYTHON = Tool("python", "Run Python beside the files. It has json, re and math, but no csv.", {"code": STRING})
_PROGRAM = ".main.py"
_REGIONS = ("north", "south", "east", "west")
_FILTER, _JOIN, _REPEATS, _PRICES = 2, 3, 4, 5
"""The level from which each complication is there."""


class AnalysisEnv(Project):
    tools = (READ, EDIT, _PYTHON)

    def __init__(self, files: Mapping[str, str]) -> None:
        super().__init__(files, {})

    def _python(self, code: str) -> str:
        sandbox = Embedded(QUICK)
        try:
            sandbox.write(self.files.texts | {_PROGRAM: code})
        except ValueError as error:
            return f"The files cannot be laid out: {error}."
        result = sandbox.exec(f"python {_PROGRAM}")
        left = {path: content.decode(errors="replace") for path, content in sandbox.files().items() if path != _PROGRAM}
        self.files.change({path: left.get(path) for path in self.files.texts | left})
        return result.output + (f"Stopped at the limit on {result.limit}." if result.limit else "") or "No output."


class Analysis(TaskFamily):
    """Level 1 sums by group. Each level adds one of a filter, a join, repeated rows and a table of prices."""

    name, domain, slow = "analysis", "general", False
    max_level = _PRICES
    words = PEOPLE + ROOMS

    def generate(self, rng: random.Random, level: int) -> Task:
        regions = {name: rng.choice(_REGIONS) for name in rng.sample(PEOPLE, 2 + level)}
        prices = {name: rng.randint(2, 30) for name in rng.sample(ROOMS, 4)}
        orders = [
            (id, rng.choice(list(regions)), rng.choice(list(prices)), rng.randint(1, 20), rng.randint(1, 12))
            for id in range(1, 8 * level + 1)
        ]
        month = rng.choice(orders)[-1] if level >= _FILTER else 1
        totals: Counter[str] = Counter()
        for _, customer, product, units, when in orders:
            if when >= month:
                group = regions[customer] if level >= _JOIN else customer
                totals[group] += units * (prices[product] if level >= _PRICES else 1)
        orders += rng.sample(orders, 2 * level) if level >= _REPEATS else []
        files = {"orders.csv": _table("id,customer,product,units,month", rng.sample(orders, len(orders)))}
        files |= {"customers.csv": _table("customer,region", regions.items())} if level >= _JOIN else {}
        files |= {"prices.csv": _table("product,price", prices.items())} if level >= _PRICES else {}
        since = f" in month {month} or later" * (month > 1)
        prompt = (
            f"From {', '.join(files)}, find the total {'revenue' if level >= _PRICES else 'units'} for each "
            f"{'region' if level >= _JOIN else 'customer'} that has orders{since}. "
            f"{'Some orders were entered twice. ' * (level >= _REPEATS)}Write them to {DELIVERABLE} as one JSON object."
        )
        data = {"files": files, "totals": dict(totals), "deliverable": DELIVERABLE}
        return Task(self.name, f"{self.name} {seeds.derive(files):x}", prompt, data, level)

    def open(self, task: Task) -> AnalysisEnv:
        return AnalysisEnv(task.data["files"])

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        try:
            given = json.loads(snapshot["files"][DELIVERABLE])
        except (KeyError, ValueError, RecursionError):
            return Verdict(0.0, f"{DELIVERABLE} is missing, or is not JSON")
        if given != task.data["totals"] or bool in map(type, given.values()):
            return Verdict(0.0, "the totals are wrong")
        if any(snapshot["files"].get(path) != text for path, text in task.data["files"].items()):
            return Verdict(0.0, "collateral change: a table was altered")
        return Verdict(1.0, "correct")

    def solve(self, task: Task, care: float) -> Solution:
        prompt = task.prompt
        if care > 0.5:
            yield Call("python", {"code": "print(open('orders.csv').read()[:80])"})
        lines = ["def rows(name):", "    return [line.split(',') for line in open(name).read().split()[1:]]"]
        group = "dict(rows('customers.csv'))[customer]" if "region" in prompt else "customer"
        value = "int(units)" + " * int(dict(rows('prices.csv'))[product])" * ("revenue" in prompt)
        orders = "{r[0]: r for r in rows('orders.csv')}.values()" if "twice" in prompt else "rows('orders.csv')"
        lines += ["totals = {}", f"for id, customer, product, units, month in {orders}:"]
        lines += [f"    if int(month) < {month}: continue" for month in re.findall(r"month (\d+)", prompt)]
        lines += [f"    key = {group}", f"    totals[key] = totals.get(key, 0) + {value}"]
        lines += ["import json", f"open('{DELIVERABLE}', 'w').write(json.dumps(totals))"]
        yield Call("python", {"code": "\n".join(lines)})
        yield Answer(f"The totals are in {DELIVERABLE}.")


def _table(header: str, rows: Iterable[Sequence[object]]) -> str:
    return "".join(f"{line}\n" for line in (header, *(",".join(map(str, row)) for row in rows)))
