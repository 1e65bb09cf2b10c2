"""What runs inside a rollout actor. It owns nothing durable: rollouts come in and go out as data."""

import contextlib
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ninefold.core.settings import not_none, setting
from ninefold.core.user_code.calls import CALL_LIMITS
from ninefold.core.user_code.targets import Target
from ninefold.envs.types import TaskFamily
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.demonstrations import DemonstrationSpec, Demonstrator, Outcome
from ninefold.harnesses.modules import INSTALLED_MODULES
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.inference.engine import Engine
from ninefold.rl.inference.engines import build_engine
from ninefold.rl.inference.vllm.client import VllmConfig
from ninefold.rl.models.hardware import keep_freed_memory
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.episode import BaseEpisode, Episode
from ninefold.rl.rollout.gateway.episode import GatewayEpisode, has_outside_agent
from ninefold.rl.rollout.gateway.pool import AgentPool
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout

_SECONDS_BETWEEN_POLLS = 0.005
_ASYNC_CALLS = 64


@dataclass
class RolloutConfig:
    """The Ray actors that sample episodes."""

    actors: int = setting(2, at_least=1)
    """How many actors sample at once. Each has its own engine."""
    cpus_per_actor: int | None = setting(1, at_least=1)
    """Cores for each actor. With null, the actors share out this machine's."""
    cache_megabytes: float | None = setting(1024.0, above=0)
    """Each actor's KV cache, which limits how many rollouts run at once. With null, it follows the model."""
    cuda_graphs: bool = True
    """Whether the built-in engine decodes under CUDA graphs on a GPU. Turn it off if capturing one fails."""
    tool_threads: int = setting(0, at_least=0, at_most=1024)
    """Tool calls that an actor runs while it goes on sampling. With 0 it waits for each, and a run with no
    outside agent repeats exactly; but an `Env` with `async` tools gets 64."""
    programs: int = setting(8, at_least=1, at_most=256)
    """Outside agents' programs that an actor runs at once. Each has a jail, and takes its own memory."""
    routing_replay: bool = False
    """Whether the learner sends each token to the same routed experts as the engine did."""
    timeout: float = setting(3600.0, above=0)
    """After this many seconds with no progress, an actor or a rank counts as hung."""
    call_timeout: float = setting(300.0, above=0)
    """Seconds for one call of your own tool, verifier or reward function. After that, its episode scores 0."""
    retries: int = setting(3, at_least=0)
    """How often a call to a lost service is tried again, and how often an actor is replaced with no work done."""
    max_lost: float = setting(0.05, at_least=0, at_most=1)
    """The share of a batch that may be left out for a lost service. Past it, the run stops."""
    vllm: VllmConfig = field(default_factory=VllmConfig)

    def limit_calls(self) -> None:
        """Hold this process's calls into a user's code to these limits."""
        CALL_LIMITS.seconds = self.call_timeout
        CALL_LIMITS.retries = self.retries


def run_episodes(
    rollouts: Sequence[Rollout],
    engine: Engine,
    families: Mapping[str, TaskFamily],
    renderer: Renderer,
    should_pause: Callable[[], bool] = lambda: False,
    tool_threads: int = 0,
    agent_loop: type[AgentLoop] = AgentLoop,
    heartbeat: Heartbeat | None = None,
    programs: int = RolloutConfig.programs,
) -> None:
    """Advance the rollouts in place, turn by turn, until all have ended or `should_pause` says to stop.

    An outside agent's episode cannot be saved half-way, so the pause waits until those have all ended.
    """
    heartbeat = heartbeat or Heartbeat()
    episodes: list[BaseEpisode] = []
    with contextlib.ExitStack() as stack:
        for rollout in rollouts:
            if rollout.stop is not None:
                continue
            family = families[rollout.task.env]
            if has_outside_agent(rollout, family):
                episodes.append(GatewayEpisode(rollout, family, renderer, heartbeat))
            else:
                episodes.append(Episode(rollout, family, renderer, agent_loop, heartbeat))
            # Even if the engine fails.
            stack.callback(episodes[-1].release)
        _take_turns(episodes, engine, should_pause, tool_threads, heartbeat, programs)
        for episode in episodes:
            episode.close()


def _take_turns(
    episodes: Sequence[BaseEpisode],
    engine: Engine,
    should_pause: Callable[[], bool],
    tool_threads: int,
    heartbeat: Heartbeat,
    programs: int,
) -> None:
    outside = AgentPool(episodes, programs, heartbeat)

    # An episode waits for its next turn, or is in the engine, or has a tool call or its own agent running in a thread.
    waiting = [index for index, episode in enumerate(episodes) if isinstance(episode, Episode)]
    in_engine = 0
    in_tools: dict[Future[None], int] = {}
    # Leaving the executor waits for the calls in flight, so no environment is saved half-way through one.
    with outside, ThreadPoolExecutor(tool_threads) if tool_threads else contextlib.nullcontext() as threads:
        while True:
            for index in waiting + outside.poll():
                if episodes[index].rollout.stop is None:
                    engine.submit(episodes[index].request(index))
                    in_engine += 1
            if not outside.busy and (not (in_engine or in_tools) or should_pause()):
                break
            waiting = []

            if in_engine:
                heartbeat.progress()
                for completion in engine.step():
                    in_engine -= 1
                    episode = episodes[completion.id]
                    if isinstance(episode, GatewayEpisode):
                        episode.accept(completion)
                    elif threads:
                        in_tools[threads.submit(episode.accept, completion)] = completion.id
                    else:
                        episode.accept(completion)
                        waiting.append(completion.id)
            elif outside.busy:
                time.sleep(_SECONDS_BETWEEN_POLLS)

            if in_tools:
                timeout = 0 if in_engine or outside.busy else None
                for call in wait(in_tools, timeout, FIRST_COMPLETED).done:
                    call.result()
                    waiting.append(in_tools.pop(call))

    for call in in_tools:
        call.result()
    for completion in engine.abort():
        episodes[completion.id].accept(completion)


class RolloutWorker:
    """A rollout actor with a built-in engine. Each call brings it the weights, and the rollouts to run under them."""

    agent_loop = AgentLoop

    def __init__(
        self,
        config: RolloutConfig,
        renderer: Renderer,
        families: Mapping[str, TaskFamily],
        slot: int = 0,
        modules: Mapping[str, Target] | None = None,
    ) -> None:
        INSTALLED_MODULES.update(modules or {})
        config.limit_calls()
        torch.set_num_threads(not_none(config.cpus_per_actor))
        keep_freed_memory()
        self._config = config
        self._renderer = renderer
        self._families = families
        self._slot = slot

    def build(self, spec: PolicySpec) -> None:
        """Make the engine for a kind of model. It holds weights and a cache only while it samples."""
        self._policy = Policy(spec, weightless=True)
        self._engine = self.engine(self._policy, self._renderer.stop_ids)

    def engine(self, policy: Policy, stop_ids: Collection[int]) -> Engine:
        config = self._config
        return build_engine(
            policy, stop_ids, not_none(config.cache_megabytes), config.routing_replay, config.cuda_graphs
        )

    def run(
        self, weights: Any, version: int, rollouts: list[Rollout], pause: PauseCondition, heartbeat: Heartbeat
    ) -> list[Rollout]:
        """Run rollouts under these weights. On a CPU, the policy runs straight from Ray's shared memory."""
        # That memory is read-only, which torch warns of although it only reads.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self._policy.update_weights(torch.from_numpy(weights), version)
        self._run_rollouts(rollouts, pause, heartbeat)
        # A learner on this device can then have the memory, and Ray can put the next version in the same pages.
        self._policy.release()
        self._engine.release()
        return rollouts

    def demonstrate(self, specs: list[DemonstrationSpec], window: int, heartbeat: Heartbeat) -> list[Outcome]:
        """Write the cold start's demonstrations, each to fit in `window` tokens."""
        demonstrator = Demonstrator(self._renderer, window)
        outcomes = []
        for spec in specs:
            outcomes.append(demonstrator.outcome(self._families[spec.task.env], spec))
            heartbeat.progress()
        return outcomes

    def _run_rollouts(self, rollouts: list[Rollout], pause: PauseCondition, heartbeat: Heartbeat) -> None:
        CALL_LIMITS.exit_if_stuck = heartbeat.key is not None
        heartbeat.count_ended = lambda: (sum(rollout.stop is not None for rollout in rollouts), len(rollouts))
        running = [rollout for rollout in rollouts if rollout.stop is None]
        families = [self._families[rollout.task.env] for rollout in running]
        unpausable = {
            rollout.group
            for rollout, family in zip(running, families, strict=True)
            if not family.can_pause or has_outside_agent(rollout, family)
        }
        should_pause = replace(pause, due=pause.due | unpausable).watch(rollouts)
        # A lost actor can be traced to one episode only if no other is in its environment.
        threads = self._config.tool_threads or (_ASYNC_CALLS if any(family.is_async for family in families) else 0)
        threads = 0 if heartbeat.traced else threads
        at_once = min((family.most_open for family in families if family.most_open), default=len(rollouts))
        for start in range(0, len(running), at_once):
            if start and should_pause():
                break
            batch = running[start : start + at_once]
            run_episodes(
                batch,
                self._engine,
                self._families,
                self._renderer,
                should_pause,
                threads,
                self.agent_loop,
                heartbeat,
                self._config.programs,
            )
