"""Copy a pricing service that can only be queried."""

import json
import random
import re

from ninefold.envs.coding.autonomous.assignment import Autonomous, AutonomousEnv, deliver
from ninefold.envs.types import STRING, Call, Solution, Task, Tool, ToolError

GOODS = ("bolts", "cables", "filters", "gaskets", "hinges", "lamps", "pipes", "valves")
MOST = 1000
QUERIES_EACH = 20
QUERY = Tool(
    "query",
    "Ask the service for the prices of some quantities of one good.",
    {"good": STRING, "quantities": {"type": "array", "items": {"type": "integer"}}},
)


class Service(AutonomousEnv):
    tools = (*AutonomousEnv.tools, QUERY)

    def _query(self, good: str, quantities: list[int]) -> str:
        tariffs = self._task.data["tariffs"]
        if good not in tariffs or not all(0 <= quantity <= MOST for quantity in quantities):
            raise ToolError(f"the goods are {', '.join(tariffs)}, in quantities from 0 to {MOST}")
        if len(quantities) > (left := QUERIES_EACH * len(tariffs) - self._used["queries"]):
            raise ToolError(f"you have {left} prices left to ask for")
        self._used["queries"] += len(quantities)
        return json.dumps([_price(tariffs[good], quantity) for quantity in quantities])


class BlackBox(Autonomous):
    """Level n has n goods. Each has a fee, a rate, and a lower rate from some quantity on."""

    name = "blackbox"
    max_level = len(GOODS)
    words: tuple[str, ...] = GOODS

    def generate(self, rng: random.Random, level: int) -> Task:
        tariffs = {
            good: [rng.randint(1, 99), rng.randint(11, 30), rng.randint(20, MOST - 20), rng.randint(1, 10)]
            for good in rng.sample(GOODS, level)
        }
        drawn = {good: rng.sample(range(MOST + 1), 23) for good in tariffs}
        public, hidden = (
            [[[good, quantity], _price(tariffs[good], quantity)] for good in tariffs for quantity in drawn[good][part]]
            for part in (slice(3), slice(3, None))
        )
        goal = (
            f"A service prices orders of {', '.join(tariffs)}, in quantities from 0 to {MOST}. You may ask it for "
            f"{QUERIES_EACH * level} prices. Write a function that gives the same prices."
        )
        key = json.dumps(tariffs, sort_keys=True)
        return self.task(key, goal, "good, quantity", level, {}, tariffs=tariffs, public=public, hidden=hidden)

    def open(self, task: Task) -> Service:
        return Service(self, task)

    def solve(self, task: Task, care: float) -> Solution:
        """Two prices at each end give two lines, and the price is the lower of them."""
        lines = []
        for good in re.findall(r"orders of (.*?), in quantities", task.prompt)[0].split(", "):
            prices = yield Call("query", {"good": good, "quantities": [0, 1, MOST - 1, MOST]})
            fee, one, nearly, most = json.loads(prices)
            bulk = f"{most - (most - nearly) * MOST} + {most - nearly} * quantity"
            lines += [f'if good == "{good}":', f"    return min({fee} + {one - fee} * quantity, {bulk})"]
        yield from deliver(lines, care)


def _price(tariff: list[int], quantity: int) -> int:
    fee, rate, bulk_from, bulk_rate = tariff
    return fee + rate * min(quantity, bulk_from) + bulk_rate * max(quantity - bulk_from, 0)
