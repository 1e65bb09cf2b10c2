"""Scripted agents and engines, and rollouts that no model sampled."""

import itertools
from collections import deque

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call, Task, Verdict
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.demonstrations import Demonstrator
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tokens.segments import Segment, TokenKind
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.rl.inference.engine import Completion
from ninefold.rl.rollout.types import Rollout, Stop, TokenLimits
from support.runs import renderer
from support.tasks import make_task

HERMES = Harness("plain", "You get tasks done.")


def after_steps(count):
    """Return a condition that pauses `run_episodes` after this many engine steps."""
    steps = itertools.count()
    return lambda: next(steps) == count


def make_rollout(task=None, harness=HERMES, group=0, seed=0, temperature=1.0, **limits):
    """Return a rollout that has not started."""
    limits = TokenLimits(**{"max_tokens": 500, "max_context": 2000} | limits)
    return Rollout(task or make_task(), harness, "general", "max", "Go.", limits, group, seed, temperature)


def demonstration(task, harness=HERMES, extra_tools=(), window=2000):
    """Return the segments of the solver's episode."""
    return Demonstrator(renderer(), window).demonstrate(FAMILIES[task.env], task, harness, "Go.", 1.0, extra_tools)


def solution(task):
    """Return the tokens that a policy would sample to pass the task."""
    (segment,) = demonstration(task)
    return [segment.tokens[position] for position in segment.sampled]


class ScriptedAgent:
    """Lets a test write an agent's turns under a harness, with a token for each byte."""

    def __init__(self, harness=HERMES, env="repair", window=100_000, files=None):
        self.env = FAMILIES[env].open(make_task(env))
        self.state = HarnessState()
        if files is not None:
            self.env.files.texts = dict(files)
        self.agent_loop = AgentLoop(ToolContext(harness, self.env, self.state, window), byte_renderer(), "Go.", [])
        self.agent_loop.begin("The task.")

    def say(self, *pieces):
        """Take a turn, and return the text of each result."""
        self.agent_loop.segment.add(byte_renderer().turn(pieces), TokenKind.ANSWER)
        return [result.text for result in self.agent_loop.advance()]

    def calls(self, *calls):
        """Take a turn that makes these calls."""
        return self.say(*FORMATS[self.agent_loop.tool_context.harness.format].render(calls))

    def call(self, name, /, **arguments):
        return "".join(self.calls(Call(name, arguments)))

    @property
    def context(self):
        """The agent's whole context, as text."""
        return byte_renderer().text(self.agent_loop.segment.tokens)


def finished_rollout(score=1.0, length=3, key="task", level=1, harness=HERMES, group=0, stop=Stop.FINISHED, **limits):
    """Return a rollout that is over, with `length` sampled tokens. A score of None means that it is lost."""
    rollout = make_rollout(Task("reasoning", key, key, {}, level), harness, group, **limits)
    rollout.segments = [Segment([1] + [2] * length, [0] + [TokenKind.ANSWER] * length, [-1.0] * length, [1] * length)]
    if score is None:
        rollout.stop = Stop.LOST
    else:
        rollout.stop = stop
        rollout.verdict = Verdict(score, "given")
    return rollout


class ScriptedEngine:
    """An engine that answers request N with the tokens of script N, one a step."""

    def __init__(self, *scripts, stop_ids=None):
        self._scripts = [deque(script) for script in scripts]
        self._running = []
        self._stop_ids = stop_ids or renderer().stop_ids

    def submit(self, request):
        self._running.append((request, Completion(request.id)))

    def step(self):
        finished = []
        for request, completion in list(self._running):
            completion.tokens.append(self._scripts[request.id].popleft())
            completion.logprobs.append(-0.5)
            completion.versions.append(1)
            if completion.tokens[-1] in self._stop_ids or len(completion.tokens) >= request.max_tokens:
                self._running.remove((request, completion))
                finished.append(completion)
        return finished

    def abort(self):
        unfinished = [completion for _, completion in self._running]
        self._running = []
        return unfinished
