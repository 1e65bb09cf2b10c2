"""The driver's side of sampling: publishes weights to the actors and deals whole groups out to them."""

import contextlib
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ninefold.envs.types import Family
from ninefold.harnesses.codec import Codec
from ninefold.rl.policy.model import Policy
from ninefold.rl.rollout.cluster import Cluster, RayConfig
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.rollout.worker import Worker
from ninefold.settings import setting

_log = logging.getLogger(__name__)


@dataclass
class RolloutConfig:
    actors: int = setting(2, least=1)
    cpus_per_actor: int = setting(1, least=1)
    max_batch: int = setting(256, least=1)
    """Rollouts that one actor decodes together. A group is never split."""
    timeout: float = setting(3600.0, above=0)


class Pool:
    """Ray starts with the first rollout, so a run that has nothing left to sample never pays for it."""

    def __init__(self, config: RolloutConfig, ray: RayConfig, codec: Codec, families: Mapping[str, Family]) -> None:
        self._config, self._arguments = config, (codec, families, config.cpus_per_actor)
        self._cluster, self._stack = Cluster(ray), contextlib.ExitStack()
        self._actors: list[Any] = []
        self._published: tuple[Policy | None, int] = (None, 0)

    def run(self, policy: Policy, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Play the rollouts to their end under the policy's present weights. The order is kept."""
        self._publish(policy)
        groups = [list(group) for _, group in itertools.groupby(rollouts, lambda rollout: rollout.group)]
        width = len(self._actors)
        count = width * math.ceil(len(rollouts) / (width * self._config.max_batch))
        bounds = [len(groups) * index // count for index in range(count + 1)] if rollouts else []
        batches = [[r for group in groups[start:end] for r in group] for start, end in itertools.pairwise(bounds)]
        calls = [actor.run.remote(batch) for actor, batch in zip(itertools.cycle(self._actors), batches)]
        played = [rollout for call in calls for rollout in self._cluster.wait([call], self._config.timeout)[0]]
        if crashes := [rollout.crash for rollout in played if rollout.crash]:
            if len(crashes) == len(played):
                raise RuntimeError(f"every rollout in a batch crashed. The first:\n{crashes[0]}")
            _log.warning("%d rollouts crashed and are left out. The first:\n%s", len(crashes), crashes[0])
        return played

    def close(self) -> None:
        self._stack.close()

    def _publish(self, policy: Policy) -> None:
        config = self._config
        if not self._actors:
            self._stack.enter_context(self._cluster)
            on_gpu = policy.device.type == "cuda"
            self._actors = self._cluster.spawn(Worker, self._arguments, config.actors, config.cpus_per_actor, on_gpu)
        if self._published != (policy, policy.version):
            spec = None if self._published[0] is policy else policy.spec
            weights = self._cluster.share(policy.to_bytes().numpy())
            self._cluster.wait(
                [actor.load.remote(spec, weights, policy.version) for actor in self._actors], config.timeout
            )
            self._published = (policy, policy.version)
