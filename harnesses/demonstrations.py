"""SFT data for the cold start: scripted solvers act through a real harness, and the real verifier filters them."""

import contextlib
import logging
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ninefold.core.errors import InputError, ServiceLost
from ninefold.core.user_code.calls import describe_error
from ninefold.data.pictures.text import holding, without_pictures
from ninefold.envs.files import READ
from ninefold.envs.sources import Source
from ninefold.envs.types import Answer, Call, Environment, Solution, Task, TaskFamily
from ninefold.envs.validate import played_back
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.harness import Harness, character_limit
from ninefold.harnesses.messages import Message
from ninefold.harnesses.rotation import Rotation
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment, TokenKind
from ninefold.harnesses.tools.files import restyle_call
from ninefold.harnesses.tools.tool_context import ToolContext

EXTRA_TOOLS = ("todo", "skill", "memory", "delegate")
"""The built-in tools that a demonstration may use besides the solver's calls. A solver knows nothing of them."""
_EXTRA_TOOL_CHANCE = 0.15
_SUMMARY_SHARE = 0.04
"""The share of the window that a scripted summary may fill."""
_SUMMARY_CALLS = 20
_MAX_FAILURES_IN_A_ROW = 1000
_log = logging.getLogger(__name__)


class SolverFailed(Exception):
    """The solver could not pass the task under this harness."""


class TooLong(SolverFailed):
    """The episode does not fit in the context."""


class SolverCrashed(SolverFailed):
    """A user's code raised, exited or ran out of time during the solver's episode."""


class DemonstrationSpec(NamedTuple):
    """All the random choices behind one demonstration."""

    task: Task
    harness: Harness
    effort: str
    """The effort message."""
    care: float
    """From 0 to 1, how much optional work the solver does."""
    extra_tools: Sequence[str]
    """The built-in tools to use, where the harness has them."""


Outcome = list[Segment] | SolverFailed
"""A demonstration's tokens, or why it has none."""


@dataclass
class Draft:
    """A demonstration that has been drawn. It has an outcome once it has been written."""

    spec: DemonstrationSpec
    outcome: Outcome | None = None


def draw_demonstration_specs(
    source: Source, rotation: Rotation, efforts: Sequence[str], rng: random.Random
) -> Iterator[DemonstrationSpec]:
    """Draw a spec for each of a source's training tasks.

    Care and extra tools are independent of the effort message: what the message means is for RL to teach.
    """
    for task in source.draw(rng, "train"):
        harness = rotation.draw(rng)
        effort = rng.choice(efforts)
        care = rng.random()
        extra_tools = [name for name in EXTRA_TOOLS if rng.random() < _EXTRA_TOOL_CHANCE]
        yield DemonstrationSpec(task, harness, effort, care, extra_tools)


@dataclass(frozen=True)
class Demonstrator:
    """Turns a scripted solver's episode into token sequences to train on."""

    renderer: Renderer
    window: int
    """The context length in tokens."""
    recorded: bool = False
    """For the checks before a run. A user's tools are called once for a task, at full care, and then replayed."""

    def demonstrate(
        self,
        family: TaskFamily,
        task: Task,
        harness: Harness,
        effort: str,
        care: float,
        extra_tools: Sequence[str] = (),
    ) -> list[Segment]:
        """Run the solver under a harness and return its segments. Raises SolverFailed unless it passes and fits."""
        if self.recorded:
            family = played_back(family, task)
        with contextlib.closing(family.open(task)) as env:
            agent_loop = self._begin(env, task, harness, effort)
            state = agent_loop.tool_context.state
            try:
                policy = _ScriptedPolicy(agent_loop, extra_tools)
                policy.run(without_pictures(task.prompt, ""), family.solve(task, care))
                verdict = family.verify(task, env.snapshot())
                # Before a run the episode is only measured, and validation has judged how often the verifier crashes.
                passed = verdict.passed or (self.recorded and verdict.crashed)
            except (LookupError, ValueError):
                # A solver parses its observations, so one that was truncated can make it raise.
                if not state.cut_results:
                    raise
                passed = False
        if not passed:
            if state.cut_results:
                raise TooLong("a result that the solver needs is cut, so raise max_context")
            raise SolverFailed("the verifier does not accept its own answer")
        length = max(len(segment.tokens) for segment in agent_loop.segments)
        if length > self.window:
            raise TooLong(f"needs {length} tokens with its solution, and max_context is {self.window}")
        return agent_loop.segments

    def opening(self, family: TaskFamily, task: Task, harness: Harness, effort: str) -> list[Segment]:
        """Return the episode before its first turn. For a task with no solver, that is all that can be measured."""
        with contextlib.closing(family.open(task)) as env:
            agent_loop = self._begin(env, task, harness, effort)
        length = len(agent_loop.segment.tokens)
        if length >= self.window:
            raise TooLong(f"needs {length} tokens for its prompt, and max_context is {self.window}")
        return agent_loop.segments

    def stream(self, source: Source, drafts: Iterator[Draft]) -> Iterator[list[Segment]]:
        """Yield the demonstrations that pass, and skip the rest. A long run of failures raises InputError."""
        failures = 0
        warned = False
        for draft in drafts:
            task = draft.spec.task
            draft.outcome = draft.outcome or self.outcome(source.families[task.env], draft.spec)
            outcome = draft.outcome
            if not isinstance(outcome, SolverFailed):
                failures = 0
                yield outcome
                continue
            if isinstance(outcome, SolverCrashed) and not warned:
                _log.warning("The solver crashed on the task %.80r: %s", task.prompt, outcome)
                warned = True
            failures += 1
            if failures == _MAX_FAILURES_IN_A_ROW:
                raise InputError(f"{failures} {task.env} demonstrations in a row failed: {outcome}")

    def outcome(self, family: TaskFamily, spec: DemonstrationSpec) -> Outcome:
        """Like `attempt`, but a failure is returned."""
        try:
            return self.attempt(family, spec)
        except SolverFailed as failure:
            return failure

    def attempt(self, family: TaskFamily, spec: DemonstrationSpec) -> list[Segment]:
        """Like `demonstrate`, but a crash in a user's code raises SolverCrashed, so that a run loses only this one."""
        try:
            return self.demonstrate(family, *spec)
        except Exception as error:
            if not family.is_user_code or isinstance(error, SolverFailed | InputError | ServiceLost):
                raise
            raise SolverCrashed(describe_error(error)) from error

    def _begin(self, env: Environment, task: Task, harness: Harness, effort: str) -> AgentLoop:
        tool_context = ToolContext(harness, env, HarnessState(), self.window, task.system, task.earlier)
        agent_loop = AgentLoop(tool_context, self.renderer, effort, [])
        agent_loop.begin(task.prompt)
        return agent_loop


class _ScriptedPolicy:
    """Stands in for the engine: it writes the turns that a policy would sample to take a solver's actions."""

    def __init__(self, agent_loop: AgentLoop, extra_tools: Sequence[str]) -> None:
        self._agent_loop = agent_loop
        self._tool_context = agent_loop.tool_context
        self._histories: list[list[str]] = [[]]
        """A line for each call so far, to write summaries from. A stack, like the agents."""

        toolbox = agent_loop.toolbox
        env_tools = {tool.name for tool in self._tool_context.env.tools}
        self._extra_tools = {name for name in extra_tools if name in toolbox.shown_names and name not in env_tools}
        # Skills that are read as files have no tool of their own.
        if "skill" in extra_tools and toolbox.shown_tools and self._tool_context.harness.skills.library:
            self._extra_tools.add("skill")

    def run(self, task: str, solution: Solution) -> None:
        """Play a whole episode: the solver's calls and answer, with the extra tools' calls around them."""
        uses_todo = "todo" in self._extra_tools
        delegates = "delegate" in self._extra_tools
        # A sub-agent has no `memory` tool.
        note_due = "memory" in self._extra_tools and not delegates
        first_sentence = task.split(". ")[0]
        title = " ".join(first_sentence.split()[:8])

        if "skill" in self._extra_tools:
            self._load_skill(task)
        if uses_todo:
            self._call(Call("todo", {"items": [{"title": title, "stage": "active"}]}))
        if delegates:
            self._call(Call("delegate", {"brief": task}))
            self._histories.append([])

        answer = self._work(solution, next(solution), note_due)
        if delegates:
            self._take_turn(answer)
            self._histories.pop()
            self._histories[-1].append(f"A helper did the task and said: {answer.text}")
        if uses_todo:
            self._call(Call("todo", {"items": [{"title": title, "stage": "done"}]}))
        message = self._take_turn(answer)
        while not self._agent_loop.finished:
            self._histories[-1].append(f"The user said: {message}")
            message = self._take_turn(self._work(solution, solution.send(message)))

    def _work(self, solution: Solution, action: Call | Answer, note_due: bool = False) -> Message:
        """Make the solver's calls, from `action` on, and return the reply that it comes to."""
        while isinstance(action, Call):
            if READ in self._tool_context.env.tools:
                action = restyle_call(action, self._tool_context)
            result = self._call(action)
            if note_due:
                note_due = False
                self._call(Call("memory", {"action": "add", "text": without_pictures(result).split("\n")[0][:60]}))
            action = solution.send(result)
        return Message("assistant", action.text, action.thinking)

    def _load_skill(self, task: str) -> None:
        """Load the skill whose description shares the most words with the task."""
        skills = self._tool_context.harness.skills
        task_words = _words(task)
        skill = max(skills.library, key=lambda skill: len(task_words & _words(skill.description)))
        if skills.access == "file":
            self._call(restyle_call(Call(READ.name, {"path": skill.path}), self._tool_context))
        else:
            self._call(Call("skill", {"title": skill.name}))

    def _call(self, call: Call) -> str:
        """Make a call under the harness's names and format, and return its result."""
        shown = self._agent_loop.toolbox.to_shown(call)
        result = self._take_turn(Message("assistant", calls=(shown,)))
        call_text = " ".join([shown.name, *map(str, shown.arguments.values())])
        self._histories[-1].append(f"{call_text}: {without_pictures(result)}")
        return result

    def _take_turn(self, message: Message) -> str:
        """Write a turn, after a summary if one is due, and return its results."""
        if self._agent_loop.agent.summarizing:
            # The latest calls and their results, as many as there is room for.
            history = "\n".join(self._histories[-1][-_SUMMARY_CALLS:])
            limit = character_limit(_SUMMARY_SHARE, self._tool_context.window)
            self._write_and_advance(Message("assistant", history[-limit:]))
        return self._write_and_advance(message)

    def _write_and_advance(self, message: Message) -> str:
        prefix, tokens = self._agent_loop.format.sft_turn([message])
        self._agent_loop.segment.add(prefix)
        self._agent_loop.segment.add(tokens, TokenKind.ANSWER)
        return holding("".join(result.text for result in self._agent_loop.advance()))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]{3,}", text.lower()))
