"""A department's scenarios as a family of tasks."""

import itertools
import random
from types import ModuleType
from typing import NamedTuple

from ninefold.core import seeds
from ninefold.envs.agents.apps.world import World
from ninefold.envs.agents.relay import PEOPLE
from ninefold.envs.agents.scenarios import checks, finance, hr, legal, solver, training
from ninefold.envs.agents.scenarios.script import ScenarioBuilder
from ninefold.envs.agents.scenarios.workspace import WorkspaceEnv
from ninefold.envs.types import Snapshot, Solution, Task, TaskFamily, Verdict


class _Size(NamedTuple):
    """How much work a level has."""

    days: int
    stories: int
    batch: int


DEPARTMENTS: dict[str, ModuleType] = {"hr": hr, "legal": legal, "finance": finance}
_SIZES = [_Size(1, 0, 0), _Size(1, 1, 2), _Size(3, 1, 2), _Size(3, 4, 4), _Size(5, 8, 12), _Size(5, 28, 40)]
_BRIEF = (
    "You assist the {name} department. Wait for requests, which come by mail and chat, until nothing new arrives. "
    "Each is due on the day that it comes, and waiting can end the day. Change nothing else. "
    "Give numbers in digits, and only those asked for."
)


class Scenarios(TaskFamily):
    """One department's requests, in a workspace of four apps.

    Level 1 is one call, 2 one request, and 3 one story over three days. Level 6 is five days and 1,000 calls.
    """

    domain = "agents"
    max_level = len(_SIZES)
    words = PEOPLE

    def __init__(self, name: str) -> None:
        self.name = name

    def generate(self, rng: random.Random, level: int) -> Task:
        size = _SIZES[level - 1]
        department = DEPARTMENTS[self.name]
        script = ScenarioBuilder(rng, f"#{self.name}", size.days, size.batch)
        stories = [*department.STORIES, training.quiz]
        department.set_up(script)
        rng.shuffle(stories)
        for story in itertools.islice(itertools.cycle(stories), size.stories):
            story(script)
        prompt = _BRIEF.format(name=self.name) if size.stories else f"{department.errand(script)} Change nothing else."
        data = {"world": script.world.snapshot(), "events": script.events()}
        key = f"{self.name} {seeds.derive(data):x}" if size.stories else prompt
        return Task(self.name, key, prompt, data, level)

    def open(self, task: Task) -> WorkspaceEnv:
        return WorkspaceEnv(task.data["world"], task.data["events"])

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        return checks.score_events(task.data["events"], snapshot["happened"], World(snapshot["world"]))

    def solve(self, task: Task, care: float) -> Solution:
        return solver.solve_scenario(task.prompt, care)
