"""The adapter for built-in environments that are written on the public `Env`."""

import random
from typing import Any

from ninefold.envs.env import Env, Session
from ninefold.envs.types import Snapshot, Solution, Task, TaskFamily, Verdict


class EnvFamily(TaskFamily):
    """The family of one of Ninefold's own `Env` classes, whose tasks each have a `task_key`.

    A user's goes through `custom.family.UserFamily`, which copies, checks and times every call. This one calls
    directly, since `tiny` plays these tasks by the thousand.
    """

    def __init__(self, env: Env) -> None:
        self._env = env
        self.max_level = env.max_level
        self.words = env.words
        self.slow = env.slow
        self.most_open = env.most_open
        self.can_pause = env.can_pause
        self.uses_judge = env.uses_judge

    def generate(self, rng: random.Random, level: int) -> Task:
        data = self._env.generate(rng, level)
        key = data.pop("task_key")
        prompt = data.pop("prompt")
        return Task(self.name, key, prompt, data, level)

    def open(self, task: Task) -> Session:
        return Session(self._env, self._env.start(_fields(task)))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        score = self._env.verify(_fields(task), snapshot)
        return score if isinstance(score, Verdict) else Verdict(float(score))

    def solve(self, task: Task, care: float) -> Solution:
        return self._env.solve(_fields(task), care)


def _fields(task: Task) -> dict[str, Any]:
    return {**task.data, "prompt": task.prompt}
