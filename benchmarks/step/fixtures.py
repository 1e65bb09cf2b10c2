"""A task, a harness and an engine wrapper that make any model's episodes exactly as long as a workload says."""

import random
import time
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.step import workloads
from benchmarks.step.workloads import Workload
from ninefold.core import seeds
from ninefold.envs.types import Call, SingleTurnEnv, Snapshot, Task, TaskFamily, Tool, Verdict
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.messages import ToolResult, Turn
from ninefold.rl.inference.engine import Completion, Engine, GenerationRequest
from ninefold.rl.models.policy import Policy
from ninefold.rl.rollout.worker import RolloutWorker

OBSERVATION = "The search found three files, and none of them has changed since the last time that you looked."
_ORDINARY_TOKEN = 1000


class SlowTool(SingleTurnEnv):
    """An environment whose one tool takes a fixed time."""

    tools = (Tool("search", "Search."),)

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds

    def call(self, call: Call) -> str:
        time.sleep(self._seconds)
        return OBSERVATION


class Chatter(TaskFamily):
    """Tasks whose reward is a hash of the reply."""

    name = "chatter"
    domain = "any"

    def open(self, task: Task) -> SlowTool:
        return SlowTool(task.data["tool_seconds"])

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        return Verdict(workloads.reward(snapshot["reply"]), "arbitrary")


@dataclass(frozen=True)
class FixedTurns(Harness):
    """A harness that says how many turns its episode takes."""

    turns: int = 1


class FixedAgentLoop(AgentLoop):
    """Treats every turn but the last as a tool call."""

    def system_prompt(self) -> str:
        return workloads.SYSTEM

    def read_turn(self) -> Turn:
        harness = self.tool_context.harness
        assert isinstance(harness, FixedTurns)
        calls = (Call("search"),) if self.tool_context.state.turns < harness.turns else ()
        return Turn(str(self.segment.tokens[self.agent.turn_start :]), calls)


class FixedLengths:
    """Ends a turn when it has its length, by writing the end of turn over its last token."""

    def __init__(self, engine: Engine, workload: Workload, end_of_turn: int, observation_tokens: int) -> None:
        self._engine = engine
        self._workload = workload
        self._end_of_turn = end_of_turn
        self._period = workload.turn_tokens + observation_tokens

    def submit(self, request: GenerationRequest) -> None:
        so_far = (len(request.context) - self._workload.prompt_tokens) % self._period
        self._engine.submit(replace(request, max_tokens=self._workload.turn_tokens - so_far))

    def step(self) -> list[Completion]:
        completions = self._engine.step()
        for completion in completions:
            completion.tokens[-1] = self._end_of_turn
        return completions

    def abort(self) -> list[Completion]:
        completions = self._engine.abort()
        for completion in completions:
            # A pause just after a sampled stop token would end the turn early.
            completion.tokens[-1:] = [_ORDINARY_TOKEN for _ in completion.tokens[-1:]]
        return completions

    def release(self) -> None:
        self._engine.release()


def worker_for(workload: Workload) -> type[RolloutWorker]:
    """Return a rollout actor whose turns have the workload's length."""

    class FixedWorker(RolloutWorker):
        agent_loop = FixedAgentLoop

        def engine(self, policy: Policy, stop_ids: Any) -> Engine:
            observation = self._renderer.observation(FORMATS["hermes"].results([ToolResult("search", OBSERVATION)]))
            return FixedLengths(super().engine(policy, ()), workload, self._renderer.end_of_turn, len(observation))

    return FixedWorker


def turns_of(workload: Workload, seed: int) -> int:
    """Return how many turns the episode with this seed takes."""
    chance = 1 - random.Random(seeds.derive("turns", seed)).random()
    return min(workload.turns, int(1 / chance)) if workload.long_tail else workload.turns
