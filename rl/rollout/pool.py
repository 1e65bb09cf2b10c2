"""The driver's side of sampling: publishes weights to the actors and deals whole groups out to them."""

import contextlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ninefold.envs.types import Family
from ninefold.harnesses.tokens.codec import Codec
from ninefold.rl.policy.model import Policy, PolicySpec
from ninefold.rl.rewards import judged
from ninefold.rl.rollout.cluster import Cluster, RayConfig
from ninefold.rl.rollout.partial import Quota, in_groups
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.rollout.worker import RolloutConfig, Worker

_log = logging.getLogger(__name__)


class Pool:
    """Ray starts with the first rollout, so a run that has nothing left to sample never pays for it."""

    def __init__(
        self,
        config: RolloutConfig,
        ray: RayConfig,
        codec: Codec,
        families: Mapping[str, Family],
        worker: type[Worker] = Worker,
    ) -> None:
        self._config, self._worker, self._arguments = config, worker, (config, codec, families)
        self._cluster, self._stack = Cluster(ray), contextlib.ExitStack()
        self._actors: list[Any] = []
        self._spec: PolicySpec | None = None

    def run(self, policy: Policy, rollouts: Sequence[Rollout], quota: Quota | None = None) -> list[Rollout]:
        """Play the rollouts under the policy's present weights, to their end or until `quota` is met. Order is kept."""
        self._prepare(policy.spec)
        weights = self._cluster.share(policy.flat.view(torch.uint8).cpu().numpy())
        groups, width = in_groups(rollouts), len(self._actors)
        hands = [list(itertools.chain(*groups[seat::width])) for seat in range(width)]
        calls = [
            actor.run.remote(weights, policy.version, hand, quota or Quota())
            for actor, hand in zip(self._actors, hands, strict=True)
        ]
        returned = [iter(hand) for hand in self._cluster.wait(calls, self._config.timeout)]
        played = [next(returned[index % width]) for index, group in enumerate(groups) for _ in group]
        if crashes := [new.crash for old, new in zip(rollouts, played, strict=True) if new.crash and not old.crash]:
            if not judged(played):
                raise RuntimeError(f"every rollout that ended in a batch crashed. The first:\n{crashes[0]}")
            _log.warning("%d rollouts crashed and are left out. The first:\n%s", len(crashes), crashes[0])
        return played

    def close(self) -> None:
        self._stack.close()

    def _prepare(self, spec: PolicySpec) -> None:
        config = self._config
        if not self._actors:
            self._stack.enter_context(self._cluster)
            resources = (config.actors, config.cpus_per_actor, spec.device == "cuda")
            self._actors = self._cluster.spawn(self._worker, self._arguments, *resources)
        if self._spec is not spec:
            self._cluster.wait([actor.build.remote(spec) for actor in self._actors], config.timeout)
            self._spec = spec
