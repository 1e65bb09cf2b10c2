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
from ninefold.envs.general.grading.grader import SEVERAL_ANSWERS, extract_verbatim, grade, grade_verbatim
from ninefold.envs.sandboxes.base import SandboxLimits, SandboxMissing
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, SingleTurnEnv, Snapshot, Solution, Task, TaskFamily, Verdict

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
    """Which puzzles the `gym` environment sets."""

    datasets: list[str] = field(default_factory=lambda: ["aiw", "basic_arithmetic", "leg_counting"])
    """The names of the reasoning-gym datasets to draw from, each as often as the others."""


class Gym(TaskFamily):
    """A puzzle from one of the configured datasets, answered in one reply."""

    name = "gym"
    domain = "general"

    def __init__(self, config: GymConfig, shells: Shells) -> None:
        self.config = config
        self._shells = shells

    def check_config(self) -> None:
        if not self.config.datasets:
            raise InputError("gym.datasets: needs at least one entry")
        with_scorers = []
        for name in self.config.datasets:
            dataset = _dataset(name, 0)
            if _has_own_scorer(dataset):
                with_scorers.append(name)
                missing = self._shells.missing()
                if missing:
                    raise InputError(f"gym.datasets: {name} has a scorer of its own, which runs in a shell. {missing}")
            if not isinstance(dataset[0]["answer"], str):
                raise InputError(f"gym.datasets: {name} gives no answer for the cold start to learn from")
        if with_scorers:
            # The sandbox may have another Python than this one.
            self._scorer_accepts(with_scorers[0], 0, "")

    def has_bare_answer(self, task: Task | None = None) -> bool:
        return True

    def generate(self, rng: random.Random, level: int) -> Task:
        name = rng.choice(self.config.datasets)
        seed = rng.getrandbits(31)
        dataset = _dataset(name, seed)
        entry = dataset[0]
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
        if self._scorer_accepts(task.data["dataset"], task.data["seed"], given):
            return Verdict(1.0, "correct")
        return verdict

    def solve(self, task: Task, care: float) -> Solution:
        yield Answer(final_reply(task, task.data["answer"]))

    def _scorer_accepts(self, name: str, seed: int, given: str) -> bool:
        """Ask the dataset's own scorer. Some pass the answer to `eval`, so none runs outside a sandbox."""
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
