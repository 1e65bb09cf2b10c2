"""The adapter for built-in environments that are written on the public `Env`."""

import json
import random
from typing import Any

from ninefold.data.pictures.rows import with_pictures
from ninefold.envs.env import Env, Session
from ninefold.envs.types import Snapshot, Solution, Task, TaskFamily, Verdict


class EnvFamily(TaskFamily):
    """The family of one of Ninefold's own `Env` classes. A subclass gives its `name` and `domain`.

    A user's goes through `custom.family.UserFamily`, which copies, checks and times every call. This one calls
    directly, since `tiny` plays these tasks by the thousand.
    """

    stores_reply = True
    """Whether the final reply is added to the state, as it is for a user's `Env`."""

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
        if "images" in data:
            data, _pictures = with_pictures(data, None, key="prompt")
        key = data.pop("task_key") if "task_key" in data else json.dumps(data, sort_keys=True)
        prompt = data.pop("prompt")
        return Task(self.name, key, prompt, data, level)

    def open(self, task: Task) -> Session:
        state = self._env.start(_fields(task))
        return Session(self._env, {"reply": ""} | state if self.stores_reply else state)

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        score = self._env.verify(_fields(task), snapshot)
        assert not isinstance(score, dict)
        return score if isinstance(score, Verdict) else Verdict(float(score))

    def can_solve(self, task: Task | None = None) -> bool:
        return type(self._env).solve is not Env.solve

    def solve(self, task: Task, care: float) -> Solution:
        return self._env.solve(_fields(task), care)


def _fields(task: Task) -> dict[str, Any]:
    return {**task.data, "prompt": task.prompt}
