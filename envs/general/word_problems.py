"""Short stories about a count that goes up and down. A small pretrained model can do each step, but not all at once."""

import random

from ninefold.envs.general.reasoning import Reasoning, chain_data
from ninefold.envs.types import Task

_COUNTS = range(1, 10)
_PEOPLE = tuple("Ada Ben Cleo Dev Eli Fay Gus Hana Ivo Kai Lena Milo Nia Omar".split())
_THINGS = tuple("apples books cards coins eggs marbles pencils shells stamps tickets".split())
_CHANGES = {
    "+": ("buys {} more", "finds {} more", "is given {} more", "wins {} more"),
    "-": ("gives {} away", "loses {}", "sells {}", "throws {} away"),
}


class WordProblems(Reasoning):
    """Level n has n changes."""

    name = "word_problem"
    words = _PEOPLE + _THINGS

    def has_bare_answer(self, task: Task | None = None) -> bool:
        return False

    def generate(self, rng: random.Random, level: int) -> Task:
        person, things = rng.choice(_PEOPLE), rng.choice(_THINGS)
        count = start = rng.choice(_COUNTS[1:])
        changes, steps = [], []
        for _ in range(level):
            after = rng.choice([n for n in _COUNTS if n != count])
            symbol, amount = "+" if after > count else "-", abs(after - count)
            changes.append(rng.choice(_CHANGES[symbol]).format(amount))
            steps.append(f"{count} {symbol} {amount} = {after}")
            count = after
        prompt = f"{person} has {start} {things}. {person} {', then '.join(changes)}. How many does {person} have now?"
        # The key leaves the wording out, so that a held-out problem is no training one retold.
        return Task(self.name, "; ".join(steps), prompt, chain_data(count, steps), level)
