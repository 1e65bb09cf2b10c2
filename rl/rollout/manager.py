"""The driver's side of sampling: publishes weights to the actors and deals whole groups out to them."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ninefold.core.cluster import Cluster, Resources
from ninefold.core.redaction import redacted
from ninefold.core.user_code.targets import Target
from ninefold.envs.custom.family import is_custom
from ninefold.envs.types import TaskFamily
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.policy import Policy
from ninefold.rl.rollout.actor_pool import ActorPool
from ninefold.rl.rollout.buffer import PauseCondition, in_groups
from ninefold.rl.rollout.failures import Failures
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.rollout.weight_sync import DiskWeightSync
from ninefold.rl.rollout.worker import RolloutConfig, RolloutWorker


class RolloutManager:
    """Actors start with the first rollout, so a run that has nothing left to sample never pays for Ray."""

    def __init__(
        self,
        config: RolloutConfig,
        cluster: Cluster,
        claim: Resources,
        renderer: Renderer,
        families: Mapping[str, TaskFamily],
        shelf: DiskWeightSync | None = None,
        worker: type[RolloutWorker] = RolloutWorker,
        modules: Mapping[str, Target] | None = None,
    ) -> None:
        """With a `shelf`, weights are published there, for servers."""

        def spawn(seat: int) -> Any:
            return cluster.spawn(worker, (config, renderer, families, seat, modules), claim)

        self._config, self._cluster, self._shelf = config, cluster, shelf
        self._crew = ActorPool(cluster, spawn, config.actors, config.timeout, config.retries)
        self._families = families
        self._failures = Failures(config.max_lost)

    def run(self, policy: Policy, rollouts: Sequence[Rollout], quota: PauseCondition | None = None) -> list[Rollout]:
        """Play the rollouts under the policy's present weights, to their end or until `quota` is met. Order is kept."""
        shelf, groups = self._shelf, in_groups(rollouts)
        weights = shelf.put(policy) if shelf else self._cluster.share(policy.flat.view(torch.uint8).cpu().numpy())

        def job(hand: list[Rollout], actor: Any, watch: Heartbeat) -> Any:
            return actor.run.remote(weights, policy.version, hand, quota or PauseCondition(), watch)

        # Hands do not depend on which actors are alive, so losing one changes no result.
        width = min(self._config.actors, len(groups))
        jobs = [functools.partial(job, list(itertools.chain(*groups[seat::width]))) for seat in range(width)]
        returned = [iter(hand) for hand in self._crew.work(policy.spec, jobs)]
        played = [next(returned[index % width]) for index, group in enumerate(groups) for _ in group]
        self.review([new for old, new in zip(rollouts, played, strict=True) if new.stop and not old.stop])
        return played

    def review(self, ended: Sequence[Rollout]) -> None:
        """Make these episodes fit to store, and log their failures. Raises ServiceLost if too many are lost."""
        for rollout in ended:
            if is_custom(self._families[rollout.task.env]) or rollout.crash:
                _hide_secrets(rollout)
        self._failures.review(ended)

    def shutdown(self) -> None:
        """Free the actors' resources. New ones start when there is more to sample."""
        self._crew.shutdown()


def _hide_secrets(rollout: Rollout) -> None:
    """A user's code may have put one in an error or in its state, and an ended rollout may be stored."""
    rollout.crash = redacted(rollout.crash)
    rollout.snapshot = redacted(rollout.snapshot)
    rollout.state.modules = redacted(rollout.state.modules)
    if rollout.verdict:
        rollout.verdict = replace(rollout.verdict, reason=redacted(rollout.verdict.reason))
