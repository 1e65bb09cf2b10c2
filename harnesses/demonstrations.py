"""Cold-start data: scripted solvers acting through a real harness, kept when the real verifier passes them."""

import contextlib
import random
from collections.abc import Iterator, Sequence

from ninefold.envs.sources import Source
from ninefold.envs.types import Family, Task
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.messages import Pieces, Transcript
from ninefold.harnesses.rotation import Rotation

_FAILURES_BEFORE_GIVING_UP = 1000


def demonstrate(family: Family, task: Task, harness: Harness, effort: str, care: float) -> Transcript | None:
    with contextlib.closing(family.open(task)) as env:
        state, opening = harness.start(task.prompt, env.tools, effort)
        solution = family.solve(task, care)
        action = next(solution)
        turns: list[Pieces] = []
        while True:
            turns.append(harness.render(action, env.tools))
            state, observation = harness.advance(state, turns[-1], env)
            if observation is None:
                passed = family.verify(task, env.snapshot()).score >= 1
                return Transcript(opening, tuple(turns)) if passed else None
            turns.append(observation)
            action = solution.send("".join(piece for piece in observation if isinstance(piece, str)))


def demonstrations(
    source: Source, rotation: Rotation, efforts: Sequence[str], rng: random.Random
) -> Iterator[Transcript]:
    """Care is drawn apart from the effort message: what the message means is for RL to teach."""
    failures = 0
    for task in source.draw(rng, "train"):
        transcript = demonstrate(source.family, task, rotation.draw(rng), rng.choice(efforts), rng.random())
        failures = 0 if transcript else failures + 1
        if transcript:
            yield transcript
        elif failures == _FAILURES_BEFORE_GIVING_UP:
            raise RuntimeError(f"the {source.family.name} solver failed {failures} tasks in a row")
