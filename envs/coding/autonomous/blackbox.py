"""Copy a pricing service that can only be queried."""

import json
import random
import re
from typing import Annotated

from ninefold.envs.coding.autonomous.assignment import Autonomous, AutonomousEnv, deliver
from ninefold.envs.tools import Schema, tool
from ninefold.envs.types import Call, Solution, Task, ToolError

GOODS = ("bolts", "cables", "filters", "gaskets", "hinges", "lamps", "pipes", "valves")
MAX_QUANTITY = 1000
QUERIES_PER_GOOD = 20
Integers = Annotated[list[int], Schema(type="array", items={"type": "integer"})]


class PricingEnv(AutonomousEnv):
    """A terminal with a pricing service, which answers a limited number of queries."""

    @tool
    def query(self, good: str, quantities: Integers) -> str:
        """Ask the service for the prices of some quantities of one good."""
        tariffs = self._task.data["tariffs"]
        if good not in tariffs or not all(0 <= quantity <= MAX_QUANTITY for quantity in quantities):
            raise ToolError(f"the goods are {', '.join(tariffs)}, in quantities from 0 to {MAX_QUANTITY}")
        left = QUERIES_PER_GOOD * len(tariffs) - self._used["queries"]
        if len(quantities) > left:
            raise ToolError(f"you have {left} prices left to ask for")
        self._used["queries"] += len(quantities)
        return json.dumps([_price(tariffs[good], quantity) for quantity in quantities])


class BlackBox(Autonomous):
    """A service's prices. Level n has n goods, each with a fee, a rate, and a lower rate from some quantity on."""

    name = "blackbox"
    max_level = len(GOODS)
    words = GOODS

    def generate(self, rng: random.Random, level: int) -> Task:
        tariffs = {
            good: [rng.randint(1, 99), rng.randint(11, 30), rng.randint(20, MAX_QUANTITY - 20), rng.randint(1, 10)]
            for good in rng.sample(GOODS, level)
        }
        public = []
        hidden = []
        for good, tariff in tariffs.items():
            quantities = rng.sample(range(MAX_QUANTITY + 1), 23)
            cases = [[[good, quantity], _price(tariff, quantity)] for quantity in quantities]
            public += cases[:3]
            hidden += cases[3:]
        goal = (
            f"A service prices orders of {', '.join(tariffs)}, in quantities from 0 to {MAX_QUANTITY}. "
            f"You may ask it for {QUERIES_PER_GOOD * level} prices. Write a function that gives the same prices."
        )
        key = json.dumps(tariffs, sort_keys=True)
        return self.make_task(key, goal, "good, quantity", level, {}, tariffs=tariffs, public=public, hidden=hidden)

    def open(self, task: Task) -> PricingEnv:
        return PricingEnv(self, task)

    def solve(self, task: Task, care: float) -> Solution:
        """Ask for two prices at each end of the range. They give two lines, and the price is the lower of them."""
        lines = []
        for good in re.findall(r"orders of (.*?), in quantities", task.prompt)[0].split(", "):
            prices = yield Call("query", {"good": good, "quantities": [0, 1, MAX_QUANTITY - 1, MAX_QUANTITY]})
            fee, for_one, for_all_but_one, for_all = json.loads(prices)
            rate = for_one - fee
            bulk_rate = for_all - for_all_but_one
            bulk = f"{for_all - bulk_rate * MAX_QUANTITY} + {bulk_rate} * quantity"
            lines += [f'if good == "{good}":', f"    return min({fee} + {rate} * quantity, {bulk})"]
        yield from deliver(lines, care)


def _price(tariff: list[int], quantity: int) -> int:
    fee, rate, bulk_from, bulk_rate = tariff
    return fee + rate * min(quantity, bulk_from) + bulk_rate * max(quantity - bulk_from, 0)
