"""Puzzles from reasoning-gym, an optional package. An answer is right or wrong: there is no partial credit."""

import importlib.util
import json
import random
import re
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from ninefold.core.errors import InputError
from ninefold.envs.general.answer_format import final_reply
from ninefold.envs.general.answers import SEVERAL_ANSWERS, extract_verbatim, grade, grade_verbatim
from ninefold.envs.general.reasoning import SingleTurnEnv
from ninefold.envs.sandboxes.base import SandboxLimits, SandboxMissing
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, Snapshot, Solution, Task, TaskFamily, Verdict

_MAX_ANSWER_CHARACTERS = 10_000
_PLAIN_VALUE = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d{1,6})?|Yes|No|True|False")
"""Answers that may be written in any way. In all others, order, case or the exact digits are the puzzle."""
_DIGIT_STRINGS = ("base_conversion", "spell_backward")
"""Datasets whose answers can look like numbers, and are not."""
_ROUNDED = ("power_function",)
"""Datasets that ask for fewer digits than their answers have."""
_LIMITS = SandboxLimits(seconds=60, memory_bytes=2 << 30)


@dataclass
class GymConfig:
    datasets: list[str] = field(default_factory=lambda: ["aiw", "basic_arithmetic", "leg_counting"])


class Gym(TaskFamily):
    name, domain, slow = "gym", "general", False
    max_level = 1
    words: tuple[str, ...] = ()

    def __init__(self, config: GymConfig, shells: Shells) -> None:
        self.config, self._shells = config, shells

    def check(self) -> None:
        """Raises InputError unless every dataset can be set and judged."""
        if not self.config.datasets:
            raise InputError("gym.datasets: needs at least one entry")
        for name in self.config.datasets:
            if _has_own_scorer(dataset := _dataset(name, 0)) and (missing := self._shells.missing()):
                raise InputError(f"gym.datasets: {name} has a scorer of its own, which runs in a shell. {missing}")
            if not isinstance(dataset[0]["answer"], str):
                raise InputError(f"gym.datasets: {name} gives no answer for the cold start to learn from")
        if scored := [name for name in self.config.datasets if _has_own_scorer(_dataset(name, 0))]:
            # The sandbox may have another Python than this one.
            self._accepted(scored[0], 0, "")

    def has_bare_answer(self, task: Task | None = None) -> bool:
        return True

    def generate(self, rng: random.Random, level: int) -> Task:
        name, seed = rng.choice(self.config.datasets), rng.getrandbits(31)
        entry = (dataset := _dataset(name, seed))[0]
        data = {"dataset": name, "seed": seed, "answer": entry["answer"], "own_scorer": _has_own_scorer(dataset)}
        return Task(self.name, entry["question"], entry["question"].strip(), data)

    def open(self, task: Task) -> SingleTurnEnv:
        if task.data["own_scorer"]:
            self._shells.require()
        return SingleTurnEnv()

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        reply = snapshot["reply"]
        answer = task.data["answer"]
        if task.data["dataset"] not in _DIGIT_STRINGS and _PLAIN_VALUE.fullmatch(answer):
            verdict = grade(reply, answer, task.prompt)
            # There is one right value, and the library's scorers also pay for one that is merely near it.
            if task.data["dataset"] not in _ROUNDED:
                return verdict
        else:
            verdict = grade_verbatim(reply, answer)
        if verdict.passed or verdict == SEVERAL_ANSWERS or not task.data["own_scorer"]:
            return verdict
        given = extract_verbatim(reply)
        if not given or len(given) > _MAX_ANSWER_CHARACTERS:
            return verdict
        return Verdict(1.0, "correct") if self._accepted(task.data["dataset"], task.data["seed"], given) else verdict

    def solve(self, task: Task, care: float) -> Solution:
        yield Answer(final_reply(task, task.data["answer"]))

    def _accepted(self, name: str, seed: int, given: str) -> bool:
        """Some of the library's scorers pass the answer to `eval`, so none runs outside a sandbox."""
        script = resources.files(__package__).joinpath("gym_scorer.py").read_text()
        files = {"score.py": script, "given.json": json.dumps([name, seed, given])}
        result, left = self._shells.run("python score.py", _LIMITS, files)
        if not result.limit and "began" not in left:
            last_line = result.output.strip().rpartition("\n")[2]
            raise SandboxMissing(f"gym.datasets: the scorer of {name} does not start in the sandbox ({last_line:.200})")
        return "right" in left


def _dataset(name: str, seed: int) -> Any:
    if not importlib.util.find_spec("reasoning_gym"):
        raise InputError("gym: this environment needs reasoning-gym; install it with `pip install '.[gym]'`")
    import reasoning_gym

    try:
        return reasoning_gym.create_dataset(name, size=1, seed=seed)
    except (ValueError, AssertionError) as error:
        raise InputError(f"gym.datasets: cannot use {name!r}: {error}") from error


def _has_own_scorer(dataset: Any) -> bool:
    from reasoning_gym.dataset import ProceduralDataset

    return type(dataset).score_answer is not ProceduralDataset.score_answer
