"""Validating a task before anything is trained on it.

A user's tools may have effects outside the episode. So their solver plays each task once, and every later check
reads the recording.
"""

import contextlib
import json
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from ninefold.core import seeds
from ninefold.envs.types import (
    Answer,
    Call,
    Environment,
    Snapshot,
    Solution,
    Task,
    TaskFamily,
    Tool,
    ToolError,
    Verdict,
)


class VerifierCrashed(ValueError):
    """A user's verifier failed on a solver's work. On one task among many, that is only a failed episode."""


class RecordedStep(NamedTuple):
    """One call of a solver, with its result or the text of its `ToolError`; or a reply, with the user's answer."""

    call: Call | Answer
    text: str
    refused: bool = False

    @property
    def name(self) -> str:
        return self.call.name if isinstance(self.call, Call) else "the user"

    @property
    def observation(self) -> str:
        """What a harness shows for it."""
        return f"Error: {self.text}." if self.refused else self.text


@dataclass
class Recording:
    """What came of doing nothing on a task, and then of its solver."""

    tools: tuple[Tool, ...]
    idle: Verdict
    steps: list[RecordedStep] = field(default_factory=list)
    answer: Answer = field(default_factory=lambda: Answer(""))
    verdict: Verdict = field(default_factory=lambda: Verdict(0, "it has no solve()"))


_recordings: "weakref.WeakKeyDictionary[TaskFamily, dict[int, Recording]]" = weakref.WeakKeyDictionary()


def validate_task(family: TaskFamily, task: Task, *, solved: bool | None = None, pausing: bool = False) -> None:
    """Raise ValueError unless doing nothing fails and, if it is to be `solved`, the solver passes.

    `pausing` moves the episode to a new environment after every call, by way of JSON, as a partial rollout does.

    Left unsaid, `solved` is true, except for a family that `defers_solving`. Its tasks need no solution, and take too
    long to run for every row of a file, so only their data is checked.
    """
    if solved is None:
        if family.defers_solving:
            family.check_data(task)
            return
        solved = True
    if family.has_user_tools:
        recording = record(family, task, pausing=pausing)
    else:
        recording = _play(family, task, solving=solved, pausing=pausing)
    if solved and not recording.verdict.passed:
        refusals = [f"; {step.name} said: {step.text}" for step in recording.steps if step.refused]
        error = VerifierCrashed if recording.verdict.crashed else ValueError
        raise error(f"its own solution fails this task: {recording.verdict.reason}{''.join(refusals[:1])}")
    if recording.idle.provisional:
        raise ValueError("doing nothing is left to the judge: verify() must give an empty reply 0")
    if _pays_for_nothing(recording.idle, recording.verdict if solved else None):
        raise ValueError(f"doing nothing passes this task: it scores {recording.idle.score:g}, and 1 is a pass")


def _pays_for_nothing(idle: Verdict, solved: Verdict | None) -> bool:
    """Whether doing nothing passes. A user's scale may go above 1, and then only their solver can show its top."""
    if not idle.passed:
        return False
    if solved is None:
        return idle.score <= 1
    return idle.score >= solved.score or idle.score < 1


def record(family: TaskFamily, task: Task, *, pausing: bool = False) -> Recording:
    """Return the recording of a task in a user's `Env`. Only the first request for it plays the task."""
    known = _recordings.setdefault(family, {})
    digest = seeds.derive(task)
    if digest not in known:
        known[digest] = _play(family, task, solving=True, pausing=pausing)
    return known[digest]


def played_back(family: TaskFamily, task: Task) -> TaskFamily:
    """Return a family in which the solver can play this task once more, without calling a user's tools again."""
    if not family.has_user_tools:
        return family
    with contextlib.closing(family.open(task)) as env:
        if not (env.tools or family.has_user_turns):
            return family
    return _Playback(family, record(family, task))


def _play(family: TaskFamily, task: Task, *, solving: bool, pausing: bool) -> Recording:
    with contextlib.closing(_PausableEpisode(family, task, pausing)) as episode:
        # Before the solver acts, since a verifier may look outside the state.
        idle = family.verify(task, episode.env.snapshot())
        recording = Recording(episode.env.tools, idle)
        episode.pause()
        if solving:
            _solve(family, task, episode, recording)
    return recording


def _solve(family: TaskFamily, task: Task, episode: "_PausableEpisode", recording: Recording) -> None:
    solution = family.solve(task, care=1.0)
    try:
        action = next(solution)
    except NotImplementedError:
        if family.has_user_turns:
            # So that a fault in the user's turn shows before the run.
            episode.env.submit("")
        return
    while step := _act(family, episode.env, action):
        recording.steps.append(step)
        action = solution.send(step.observation)
        episode.pause()
    assert isinstance(action, Answer)
    recording.answer = action
    final = episode.env.snapshot()
    if episode.pausing:
        _through_json(final)
    recording.verdict = family.verify(task, final)


def _act(family: TaskFamily, env: Environment, action: Call | Answer) -> RecordedStep | None:
    """Take a solver's action. Returns None if that ends the episode."""
    if isinstance(action, Answer):
        message = env.submit(action.text)
        return None if message is None else RecordedStep(action, message)
    if not isinstance(action, Call):
        raise ValueError(f"its solver must yield a Call or an Answer, not {action!r:.40}")
    try:
        return RecordedStep(action, env.call(action))
    except ToolError as error:
        # A user's solver may go on from an error, as an agent does. The built-in ones meet none.
        if not family.has_user_tools:
            raise
        return RecordedStep(action, str(error), refused=True)


class _PausableEpisode:
    """An episode's environment, which a pause replaces with a new one."""

    def __init__(self, family: TaskFamily, task: Task, pausing: bool) -> None:
        self._family = family
        self._task = task
        self.pausing = pausing
        self.env: Environment = family.open(task)

    def pause(self) -> None:
        if not (self.pausing and self._family.can_pause):
            return
        snapshot = self.env.snapshot()
        self.env.close()
        self.env = self._family.open(self._task)
        self.env.restore(_through_json(snapshot))
        if self.env.snapshot() != snapshot:
            raise ValueError("restoring a snapshot does not bring its state back")

    def close(self) -> None:
        self.env.close()


class _Playback(TaskFamily, Environment):
    """The family and the environment of one episode, which repeats a recording."""

    def __init__(self, family: TaskFamily, recording: Recording) -> None:
        self.tools = recording.tools
        self._family = family
        self._recording = recording
        self._remaining = list(recording.steps)
        self._observations: list[str] = []

    def open(self, task: Task) -> Environment:
        return self

    def solve(self, task: Task, care: float) -> Solution:
        for step in self._recording.steps:
            observation = yield step.call
            self._observations.append(observation)
        yield self._recording.answer

    def call(self, call: Call) -> str:
        if not self._remaining or call.name != self._remaining[0].name:
            raise ToolError("the solver made no such call")
        step = self._remaining.pop(0)
        if step.refused:
            raise ToolError(step.text)
        return step.text

    def submit(self, reply: str) -> str | None:
        is_answered = self._remaining and isinstance(self._remaining[0].call, Answer)
        return self._remaining.pop(0).text if is_answered else None

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        """Give the recorded verdict, if the harness passed on each call, and what the solver needs of its result."""
        if self._remaining:
            return Verdict(0, f"its call of {self._remaining[0].name} did not reach the environment")
        steps = self._recording.steps
        is_uncut = all(step.observation in shown for step, shown in zip(steps, self._observations, strict=True))
        if not is_uncut and not self._acts_alike(task):
            return Verdict(0, "it acts otherwise on the results as the harness shows them")
        return self._recording.verdict

    def _acts_alike(self, task: Task) -> bool:
        """Whether the solver repeats the recording when it is sent the observations as the harness showed them."""
        solution = self._family.solve(task, care=1.0)
        action = next(solution)
        for step, shown in zip(self._recording.steps, self._observations, strict=True):
            if action != step.call:
                return False
            action = solution.send(shown)
        return action == self._recording.answer

    def snapshot(self) -> Snapshot:
        return {}


def _through_json(snapshot: Snapshot) -> Snapshot:
    with contextlib.suppress(TypeError, ValueError):
        copy = json.loads(json.dumps(snapshot))
        if copy == snapshot:
            return dict(copy)
    raise ValueError("its state does not survive JSON: use lists for sets and tuples, and keys that are text")
