"""Puzzles from reasoning-gym, an optional package. An answer is right or wrong: there is no partial credit."""

import importlib.util
import json
import random
import re
from dataclasses import dataclass, field
from typing import Any

from ninefold.envs.general.answer_format import final_reply
from ninefold.envs.general.answers import SEVERAL_ANSWERS, extract_verbatim, grade, grade_verbatim
from ninefold.envs.general.reasoning import AnswerSheet
from ninefold.envs.sandboxes.base import Limits
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, Snapshot, Solution, Task, Unjudgeable, Verdict
from ninefold.errors import InputError

_MAX_ANSWER_CHARACTERS = 10_000
_PLAIN_VALUE = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d{1,6})?|Yes|No|True|False")
"""Answers that may be written in any way. In all others, order, case or the exact digits are the puzzle."""
_DIGIT_STRINGS = ("base_conversion", "spell_backward")
"""Datasets whose answers can look like numbers, and are not."""
_FORGERY = re.compile(r"__|\b(?:open|exec|eval|compile|getattr|globals|locals|vars|entry|self|chr|lambda)\b")
"""An evaluated answer shares the scorer's process. This keeps out the plain ways to reach the verdict from there."""
_LIMITS = Limits(seconds=60, memory_bytes=2 << 30)
_SCORER = """import json, reasoning_gym
name, seed, answer = json.load(open("given.json"))
dataset = reasoning_gym.create_dataset(name, size=1, seed=seed)
entry = dataset[0]
def accepts(text):
    try:
        return dataset.score_answer(text, entry) >= 1
    except Exception:
        return False
# A scorer that takes nonsense or a hedge cannot vouch for anything.
sound = not any(map(accepts, ["zzz", "nan", "0", entry["answer"] + " or 7"]))
open("began", "w").close()
json.dump(bool(sound and accepts(answer)), open("right.json", "w"))
"""


@dataclass
class GymConfig:
    datasets: list[str] = field(default_factory=lambda: ["aiw", "basic_arithmetic", "leg_counting"])


class Gym:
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

    def generate(self, rng: random.Random, level: int) -> Task:
        name, seed = rng.choice(self.config.datasets), rng.getrandbits(31)
        entry = (dataset := _dataset(name, seed))[0]
        data = {"dataset": name, "seed": seed, "answer": entry["answer"], "own_scorer": _has_own_scorer(dataset)}
        return Task(self.name, entry["question"], entry["question"].strip(), data)

    def open(self, task: Task) -> AnswerSheet:
        return AnswerSheet()

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        reply = snapshot["reply"]
        answer = task.data["answer"]
        if task.data["dataset"] not in _DIGIT_STRINGS and _PLAIN_VALUE.fullmatch(answer):
            verdict = grade(reply, answer, task.prompt)
        else:
            verdict = grade_verbatim(reply, answer)
        if verdict.passed or verdict == SEVERAL_ANSWERS or not task.data["own_scorer"]:
            return verdict
        given = extract_verbatim(reply)
        if not given or len(given) > _MAX_ANSWER_CHARACTERS or _FORGERY.search(given):
            return verdict
        return Verdict(1.0, "correct") if self._accepted(task, given) else verdict

    def solve(self, task: Task, care: float) -> Solution:
        yield Answer(final_reply(task, task.data["answer"]))

    def _accepted(self, task: Task, given: str) -> bool:
        """Some of the library's scorers pass the answer to `eval`, so none runs outside a sandbox."""
        files = {"score.py": _SCORER, "given.json": json.dumps([task.data["dataset"], task.data["seed"], given])}
        if missing := self._shells.missing():
            raise Unjudgeable(missing)
        result, left = self._shells.run("python score.py", _LIMITS, files)
        if not result.limit and "began" not in left:
            raise Unjudgeable(f"reasoning-gym does not start in the sandbox: {result.output[-200:]}")
        return left.get("right.json") == b"true"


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
