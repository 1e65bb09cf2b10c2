"""Audit a ledger: write the check that finds every entry which breaks the rules."""

import json
import random
import re
from typing import Any

from ninefold.envs.coding.autonomous.assignment import Autonomous, deliver
from ninefold.envs.types import Call, Solution, Task

CLERKS = ("ana", "bo", "cy", "dee")
_RULES = {
    "Tax is N percent of the amount, rounded down.": (range(5, 26), 'row["tax"] != row["amount"] * N // 100'),
    "An amount above N needs an approver.": (range(300, 800), 'row["amount"] > N and not row["approver"]'),
    "The books closed after day N.": (range(15, 29), 'row["day"] > N'),
    "Nobody may approve their own entry of N or more.": (
        range(100, 600),
        'row["amount"] >= N and row["clerk"] == row["approver"]',
    ),
    "An invoice may be entered N times. Any entry of it after that is wrong.": (
        range(1, 3),
        'len([r for r in rows if r["invoice"] == row["invoice"] and r["id"] < row["id"]]) >= N',
    ),
}
"""Each rule, with the values that N may have, and the test for an entry that breaks it."""


class Ledger(Autonomous):
    """A ledger and its rules. Level n has n + 1 of them."""

    name = "ledger"
    max_level = len(_RULES) - 1
    words = CLERKS

    def generate(self, rng: random.Random, level: int) -> Task:
        numbers = {text: rng.choice(values) for text, (values, _) in _RULES.items()}
        chosen = rng.sample(list(_RULES), level + 1)
        rules = [text.replace(" N", f" {numbers[text]}") for text in chosen]
        breaks_a_rule = compile(" or ".join(_tests("\n".join(rules))), "rules", "eval")
        ledgers = [_entries(rng, *numbers.values()) for _ in range(9)]
        cases = []
        for rows in ledgers:
            wrong = [row["id"] for row in rows if eval(breaks_a_rule, {"row": row, "rows": rows})]
            cases.append([[rows], wrong])
        files = {"RULES.md": "".join(f"- {rule}\n" for rule in rules), "ledger.json": _one_row_a_line(ledgers[0])}
        goal = (
            "RULES.md has the rules for a ledger such as ledger.json. Write a function that takes a ledger's rows and "
            "gives the sorted list of the ids that break a rule."
        )
        key = " ".join(sorted(rules))
        return self.make_task(key, goal, "rows", level, files, public=cases[:1], hidden=cases[1:])

    def solve(self, task: Task, care: float) -> Solution:
        rules = yield Call("read", {"path": "RULES.md"})
        lines = ["wrong = set()", "for row in rows:"]
        for test in _tests(rules):
            lines += [f"    if {test}:", '        wrong.add(row["id"])']
        yield from deliver([*lines, "return sorted(wrong)"], care)


def _tests(rules: str) -> list[str]:
    """Return, for each rule in a text, the expression that is true of an entry which breaks it."""
    return [
        test.replace("N", number)
        for text, (_, test) in _RULES.items()
        for number in re.findall(text.replace(" N", r" (\d+)"), rules)
    ]


def _entries(rng: random.Random, rate: int, large: int, last_day: int, own: int, _: int) -> list[dict[str, Any]]:
    """Draw a ledger, given each rule's N. Many entries lie on a rule's edge, to catch a check that is nearly right."""
    rows = []
    for id in range(1, 17):
        amount = rng.choice([rng.randint(20, 900), rng.choice([large, large + 1, own, own - 1])])
        tax = amount * rate // 100 + (rng.random() < 0.1)
        day = rng.choice([rng.randint(1, last_day)] * 4 + [last_day, last_day + 1])
        people = {"clerk": rng.choice(CLERKS), "approver": rng.choice([*CLERKS, ""])}
        rows.append({"id": id, "invoice": rng.randint(100, 124), "day": day, "amount": amount, "tax": tax, **people})
    return rows


def _one_row_a_line(rows: list[dict[str, Any]]) -> str:
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
