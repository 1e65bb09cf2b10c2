"""Cold-start data: scripted solvers acting through a real harness, kept when the real verifier passes them."""

import contextlib
import logging
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ninefold.core.errors import InputError, ServiceLost
from ninefold.core.user_code.calls import explain
from ninefold.envs.custom.family import is_custom
from ninefold.envs.files import READ
from ninefold.envs.sources import Source
from ninefold.envs.types import Call, Environment, Solution, Task, TaskFamily
from ninefold.envs.validate import played_back
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness, characters
from ninefold.harnesses.messages import Pieces, said
from ninefold.harnesses.rotation import Rotation
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Kind, Segment
from ninefold.harnesses.tools.files import restyle
from ninefold.harnesses.tools.tool_context import ToolContext

HABITS = ("todo", "skill", "memory", "delegate")
"""Uses of the harness's own tools, which a solver knows nothing of."""
_HABIT_SHARE = 0.15
_SUMMARY_SHARE = 0.04
_FAILURES_BEFORE_GIVING_UP = 1000
_log = logging.getLogger(__name__)


class SolverFailed(Exception):
    """The solver could not pass the task under this harness."""


class TooLong(SolverFailed):
    """The episode does not fit in the context."""


class SolverCrashed(SolverFailed):
    """A user's code raised, exited or ran out of time during the solver's episode."""


class DemonstrationSpec(NamedTuple):
    task: Task
    harness: Harness
    effort: str
    care: float
    habits: Sequence[str]


def draw_demonstration_specs(
    source: Source, rotation: Rotation, efforts: Sequence[str], rng: random.Random
) -> Iterator[DemonstrationSpec]:
    """Care and habits are drawn apart from the effort message: what the message means is for RL to teach."""
    for task in source.draw(rng, "train"):
        harness, effort, care = rotation.draw(rng), rng.choice(efforts), rng.random()
        yield DemonstrationSpec(task, harness, effort, care, [habit for habit in HABITS if rng.random() < _HABIT_SHARE])


@dataclass(frozen=True)
class Demonstrator:
    renderer: Renderer
    window: int
    recorded: bool = False
    """For start-up: a user's tools are called once for a task, at full care, however often it is demonstrated."""

    def demonstrate(
        self, family: TaskFamily, task: Task, harness: Harness, effort: str, care: float, habits: Sequence[str] = ()
    ) -> list[Segment]:
        if self.recorded:
            family = played_back(family, task)
        with contextlib.closing(family.open(task)) as env:
            agent_loop = self._begin(env, task, harness, effort)
            try:
                _Actor(agent_loop, self.renderer, habits).perform(task.prompt, family.solve(task, care))
                verdict = family.verify(task, env.snapshot())
                # At start-up the episode is only measured, and the trial has judged how often the verifier crashes.
                passed = verdict.passed or (self.recorded and verdict.crashed)
            except (LookupError, ValueError):
                if not agent_loop.tool_context.state.cut_results:
                    raise
                passed = False
        if not passed:
            if agent_loop.tool_context.state.cut_results:
                raise TooLong("a result that the solver needs is cut, so raise max_context")
            raise SolverFailed("the verifier does not accept its own answer")
        if (length := max(len(segment.tokens) for segment in agent_loop.segments)) > self.window:
            raise TooLong(f"needs {length} tokens with its solution, and max_context is {self.window}")
        return agent_loop.segments

    def opening(self, family: TaskFamily, task: Task, harness: Harness, effort: str) -> list[Segment]:
        """The episode before its first turn. For a task with no solver, that is all that can be measured."""
        with contextlib.closing(family.open(task)) as env:
            agent_loop = self._begin(env, task, harness, effort)
        if (length := len(agent_loop.segment.tokens)) >= self.window:
            raise TooLong(f"needs {length} tokens for its prompt, and max_context is {self.window}")
        return agent_loop.segments

    def stream(self, source: Source, briefs: Iterator[DemonstrationSpec]) -> Iterator[list[Segment]]:
        """The demonstrations that pass."""
        failures = 0
        warned = False
        for brief in briefs:
            try:
                segments = self.attempt(source.families[brief.task.env], brief)
            except SolverFailed as error:
                if isinstance(error, SolverCrashed) and not warned:
                    _log.warning("The solver crashed on the task %.80r: %s", brief.task.prompt, error)
                    warned = True
                failures += 1
                if failures == _FAILURES_BEFORE_GIVING_UP:
                    raise InputError(f"{failures} {brief.task.env} demonstrations in a row failed: {error}") from None
            else:
                failures = 0
                yield segments

    def attempt(self, family: TaskFamily, brief: DemonstrationSpec) -> list[Segment]:
        """A demonstration during a run, where a crash in a user's code costs only this one."""
        try:
            return self.demonstrate(family, *brief)
        except Exception as error:
            if not is_custom(family) or isinstance(error, SolverFailed | InputError | ServiceLost):
                raise
            raise SolverCrashed(explain(error)) from error

    def _begin(self, env: Environment, task: Task, harness: Harness, effort: str) -> AgentLoop:
        tool_context = ToolContext(harness, env, HarnessState(), self.window, task.system)
        agent_loop = AgentLoop(tool_context, self.renderer, effort, [])
        agent_loop.begin(task.prompt)
        return agent_loop


class _Actor:
    """Writes the turns that a policy would write to take a solver's actions."""

    def __init__(self, agent_loop: AgentLoop, renderer: Renderer, habits: Sequence[str]) -> None:
        self._agent_loop, self._tool_context, self._renderer = agent_loop, agent_loop.tool_context, renderer
        self._habits = (agent_loop.toolbox.spelt.keys() - {tool.name for tool in self._tool_context.env.tools}) & set(
            habits
        )
        # Skills that are read as files have no tool of their own.
        if "skill" in habits and agent_loop.toolbox.shown and self._tool_context.harness.skills.library:
            self._habits.add("skill")
        self._log: list[list[str]] = [[]]
        """For each agent at work, what it has done."""

    def perform(self, task: str, solution: Solution) -> None:
        title = " ".join(task.split(". ")[0].split()[:8])
        if "skill" in self._habits:
            self._load_skill(task)
        if "todo" in self._habits:
            self._call(Call("todo", {"items": [{"title": title, "stage": "active"}]}))
        if "delegate" in self._habits:
            self._call(Call("delegate", {"brief": task}))
            self._log.append([])
        action = next(solution)
        while isinstance(action, Call):
            result = self._call(restyle(action, self._tool_context) if READ in self._tool_context.env.tools else action)
            if "memory" in self._habits and "delegate" not in self._habits:
                self._habits.remove("memory")
                self._call(Call("memory", {"action": "add", "text": result.split("\n")[0][:60]}))
            action = solution.send(result)
        if "delegate" in self._habits:
            self._write(said(action.text, action.thinking))
            self._log.pop()
            self._log[-1].append(f"A helper did the task and said: {action.text}")
        if "todo" in self._habits:
            self._call(Call("todo", {"items": [{"title": title, "stage": "done"}]}))
        self._write(said(action.text, action.thinking))

    def _load_skill(self, task: str) -> None:
        skills, words = self._tool_context.harness.skills, _words(task)
        skill = max(skills.library, key=lambda skill: len(words & _words(skill.description)))
        by_file = restyle(Call(READ.name, {"path": skill.path}), self._tool_context)
        self._call(by_file if skills.access == "file" else Call("skill", {"title": skill.name}))

    def _call(self, call: Call) -> str:
        shown = self._agent_loop.toolbox.outward(call)
        result = self._write(FORMATS[self._tool_context.harness.format].render([shown]))
        self._log[-1].append(f"{' '.join([shown.name, *map(str, shown.arguments.values())])}: {result}")
        return result

    def _write(self, pieces: Pieces) -> str:
        if self._agent_loop.agent.summarizing:
            # The latest calls and their results, as many as there is room for.
            self._say(("\n".join(self._log[-1][-20:])[-characters(_SUMMARY_SHARE, self._tool_context.window) :],))
        return self._say(pieces)

    def _say(self, pieces: Pieces) -> str:
        given, trained = self._renderer.shown_turn(pieces)
        self._agent_loop.segment.add(given)
        self._agent_loop.segment.add(trained, Kind.ANSWER)
        return "".join(result.text for result in self._agent_loop.advance())


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]{3,}", text.lower()))
