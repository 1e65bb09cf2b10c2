"""What runs inside a rollout actor. It owns nothing durable: rollouts come in and go out as data."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ninefold.core.settings import known, setting
from ninefold.core.user_code.calls import RULES
from ninefold.core.user_code.targets import Target
from ninefold.envs.types import TaskFamily
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.modules import INSTALLED
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.inference.engine import Engine
from ninefold.rl.inference.hf_engine import HFEngine
from ninefold.rl.inference.hybrid_cache import HybridCache, hybrid_capacity
from ninefold.rl.inference.kv_cache import TreeCache, capacity
from ninefold.rl.inference.tree_engine import TreeEngine
from ninefold.rl.inference.vllm.client import VllmClient, VllmConfig
from ninefold.rl.inference.vllm.engine import VllmEngine
from ninefold.rl.models.forward.decoder import is_hybrid
from ninefold.rl.models.hardware import keep_freed_memory
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.episode import Episode
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout


@dataclass
class RolloutConfig:
    actors: int = setting(2, least=1)
    cpus_per_actor: int | None = setting(1, least=1)
    """With null, the actors share out this machine's cores."""
    cache_megabytes: float | None = setting(1024.0, above=0)
    """Each actor's key-value cache, which limits how many rollouts run at once. With null, it follows the model."""
    tool_threads: int = setting(0, least=0, most=1024)
    """Tool calls that an actor runs while it goes on sampling. With 0 it waits for each, and a run repeats exactly."""
    routing_replay: bool = False
    timeout: float = setting(3600.0, above=0)
    """After this many seconds with no progress, an actor counts as hung."""
    call_timeout: float = setting(300.0, above=0)
    """Seconds for one call of your own tool, verifier or reward function. After that, its episode scores 0."""
    retries: int = setting(3, least=0)
    """How often a call to a lost service is tried again, and how often an actor is replaced with no work done."""
    max_lost: float = setting(0.05, least=0, most=1)
    """The share of a batch that may be left out for a lost service. Past it, the run stops."""
    vllm: VllmConfig = field(default_factory=VllmConfig)

    def limit_calls(self) -> None:
        """Hold this process's calls into a user's code to these limits."""
        RULES.seconds = self.call_timeout
        RULES.retries = self.retries


def run_episodes(
    rollouts: Sequence[Rollout],
    engine: Engine,
    families: Mapping[str, TaskFamily],
    renderer: Renderer,
    enough: Callable[[], bool] = lambda: False,
    tool_threads: int = 0,
    agent_loop: type[AgentLoop] = AgentLoop,
    watch: Heartbeat | None = None,
) -> None:
    """Advance the rollouts in place, until all have ended or `enough` says to pause the rest."""
    watch = watch or Heartbeat()
    episodes = [Episode(r, families[r.task.env], renderer, agent_loop, watch) for r in rollouts if r.stop is None]
    ready, sampling = list(range(len(episodes))), 0
    acting: dict[Future[None], int] = {}
    # Leaving the executor waits for the calls in flight, so no environment is saved half-way through one.
    with ThreadPoolExecutor(tool_threads) if tool_threads else contextlib.nullcontext() as tools:
        while True:
            for id in ready:
                if episodes[id].rollout.stop is None:
                    engine.submit(episodes[id].request(id))
                    sampling += 1
            if not (sampling or acting) or enough():
                break
            ready = []
            if sampling:
                watch.progress()
            for completion in engine.step() if sampling else ():
                sampling -= 1
                if tools:
                    acting[tools.submit(episodes[completion.id].accept, completion)] = completion.id
                else:
                    episodes[completion.id].accept(completion)
                    ready.append(completion.id)
            for call in wait(acting, 0 if sampling else None, FIRST_COMPLETED).done if acting else ():
                call.result()
                ready.append(acting.pop(call))
    for call in acting:
        call.result()
    for completion in engine.abort():
        episodes[completion.id].accept(completion)
    for episode in episodes:
        episode.close()


class RolloutWorker:
    agent_loop = AgentLoop

    def __init__(
        self,
        config: RolloutConfig,
        renderer: Renderer,
        families: Mapping[str, TaskFamily],
        seat: int = 0,
        modules: Mapping[str, Target] | None = None,
    ) -> None:
        INSTALLED.update(modules or {})
        config.limit_calls()
        torch.set_num_threads(known(config.cpus_per_actor))
        keep_freed_memory()
        self._config, self._renderer, self._families, self._seat = config, renderer, families, seat

    def build(self, spec: PolicySpec) -> None:
        self._policy = Policy(spec)
        self._engine = self.engine(self._policy, self._renderer.stop_ids)

    def engine(self, policy: Policy, stop_ids: Collection[int]) -> Engine:
        config = self._config
        if not policy.spec.fast_path:
            return HFEngine(policy, stop_ids)
        spec = policy.spec
        megabytes = known(config.cache_megabytes)
        if is_hybrid(spec.config):
            cache: TreeCache = HybridCache(spec, *hybrid_capacity(spec, megabytes))
        else:
            cache = TreeCache(spec, capacity(spec, megabytes))
        return TreeEngine(policy, stop_ids, cache, config.routing_replay)

    def run(
        self, weights: Any, version: int, rollouts: list[Rollout], quota: PauseCondition, watch: Heartbeat
    ) -> list[Rollout]:
        """On a CPU, the policy runs straight from Ray's shared memory."""
        # That memory is read-only, which torch warns of although it only reads.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self._policy.update_weights(torch.from_numpy(weights), version)
        self._play(rollouts, quota, watch)
        # Ray can then put the next version in the same pages.
        self._policy.release()
        return rollouts

    def _play(self, rollouts: list[Rollout], quota: PauseCondition, watch: Heartbeat) -> None:
        RULES.expendable = watch.key is not None
        live = [rollout for rollout in rollouts if rollout.stop is None]
        unpausable = {r.group for r in live if not getattr(self._families[r.task.env], "can_pause", True)}
        enough = replace(quota, due=quota.due | unpausable).watch(rollouts)
        # A loss can be traced to one episode only if no other is in its environment.
        threads = 0 if watch.traced else self._config.tool_threads
        limits = {getattr(self._families[env], "most_open", None) for env in {rollout.task.env for rollout in live}}
        size = min(filter(None, limits), default=len(rollouts))
        for start in range(0, len(live), size):
            if not (start and enough()):
                batch = live[start : start + size]
                run_episodes(
                    batch, self._engine, self._families, self._renderer, enough, threads, self.agent_loop, watch
                )


class VllmWorker(RolloutWorker):
    """Has a server to itself, since a pause stops all of a server's requests."""

    def build(self, spec: PolicySpec) -> None:
        vllm = self._config.vllm
        server = VllmClient(vllm.urls[self._seat], self._config.timeout)
        self._engine = self._vllm = VllmEngine(server, self._renderer.stop_ids, vllm.concurrency)

    def run(
        self, weights: Path, version: int, rollouts: list[Rollout], quota: PauseCondition, watch: Heartbeat
    ) -> list[Rollout]:
        self._vllm.update_weights(weights, version)
        self._play(rollouts, quota, watch)
        return rollouts
