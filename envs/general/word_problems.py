"""Short stories about a count that goes up and down. A small pretrained model can do each step, but not all at once."""

import random
from typing import Any

from ninefold.envs.env_family import EnvFamily
from ninefold.envs.general.reasoning import ReasoningEnv, chain_task

_COUNTS = range(1, 10)
_PEOPLE = tuple("Ada Ben Cleo Dev Eli Fay Gus Hana Ivo Kai Lena Milo Nia Omar".split())
_THINGS = tuple("apples books cards coins eggs marbles pencils shells stamps tickets".split())
_CHANGES = {
    "+": ("buys {} more", "finds {} more", "is given {} more", "wins {} more"),
    "-": ("gives {} away", "loses {}", "sells {}", "throws {} away"),
}


class WordProblemEnv(ReasoningEnv):
    """A story that ends in a question. Level n has n changes to the count."""

    words = _PEOPLE + _THINGS

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        person = rng.choice(_PEOPLE)
        things = rng.choice(_THINGS)
        start = rng.choice(_COUNTS[1:])
        count = start
        changes = []
        steps = []
        for _ in range(level):
            after = rng.choice([other for other in _COUNTS if other != count])
            symbol = "+" if after > count else "-"
            amount = abs(after - count)
            changes.append(rng.choice(_CHANGES[symbol]).format(amount))
            steps.append(f"{count} {symbol} {amount} = {after}")
            count = after
        prompt = f"{person} has {start} {things}. {person} {', then '.join(changes)}. How many does {person} have now?"
        # The key leaves the wording out, so that a held-out problem is never a training problem retold.
        return chain_task("; ".join(steps), prompt, count, steps)


class WordProblems(EnvFamily):
    """The `word_problem` environment."""

    name = "word_problem"
    domain = "general"

    def __init__(self) -> None:
        super().__init__(WordProblemEnv())
