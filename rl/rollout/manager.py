"""The driver's side of sampling: it syncs weights to the actors, and shards groups of rollouts over them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ninefold.core.cluster import Cluster, Resources
from ninefold.core.redaction import redacted
from ninefold.core.user_code.targets import Target
from ninefold.envs.types import TaskFamily
from ninefold.harnesses.demonstrations import DemonstrationSpec, Draft
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.rollout.actor_pool import ActorPool
from ninefold.rl.rollout.buffer import PauseCondition, in_groups
from ninefold.rl.rollout.failures import FailureMonitor
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.rollout.weight_sync import ObjectStoreWeightSync, WeightHandle, WeightSync
from ninefold.rl.rollout.worker import RolloutConfig, RolloutWorker

Generate = Callable[[Sequence[Rollout]], list[Rollout]]
"""Runs rollouts to their end, and returns them in the same order."""


class RolloutManager:
    """Runs rollouts on Ray actors, under the weights that it was last given.

    Actors start with the first rollout, so a run that has nothing left to sample never starts Ray.
    """

    def __init__(
        self,
        config: RolloutConfig,
        cluster: Cluster,
        resources: Resources,
        renderer: Renderer,
        families: Mapping[str, TaskFamily],
        sync: WeightSync | None = None,
        worker: type[RolloutWorker] = RolloutWorker,
        modules: Mapping[str, Target] | None = None,
        driver_threads: int | None = None,
    ) -> None:
        """`resources` is for each actor. `sync` must suit `worker`, and by default is through Ray's object store.

        `driver_threads` is what the actors leave of this process's cores, if they share them.
        """

        def spawn(slot: int) -> Any:
            return cluster.spawn(worker, (config, renderer, families, slot, modules), resources, slot)

        self._config = config
        self._families = families
        self._driver_threads = driver_threads
        self._sync = sync or ObjectStoreWeightSync(cluster)
        self._actors = ActorPool(cluster, spawn, config.actors, config.timeout, config.retries)
        self._failures = FailureMonitor(config.max_lost)
        self._weights: WeightHandle | None = None

    @property
    def weights(self) -> WeightHandle:
        """The weights that rollouts are sampled under."""
        if self._weights is None:
            raise RuntimeError("there are no weights to sample under; call update_weights first")
        return self._weights

    def update_weights(self, weights: WeightHandle) -> None:
        """Sample under these weights from now on. They are copied only when there is something to sample."""
        self._weights = weights

    def release_weights(self) -> None:
        """Let go of the weights, so that their model can be freed."""
        self._weights = None
        self._sync.clear()

    def generate(self, rollouts: Sequence[Rollout], pause: PauseCondition | None = None) -> list[Rollout]:
        """Run rollouts to their end, or until `pause` is met, and return them in the same order."""
        return self._start(rollouts, pause)()

    def top_up(self, rollouts: Sequence[Rollout], batch: Sequence[Rollout]) -> list[Rollout]:
        """Run a few more rollouts for a batch. One bad task among them is then not taken for an outage."""
        return self._start(rollouts, None, batch)()

    @contextlib.contextmanager
    def generating(self, rollouts: Sequence[Rollout], pause: PauseCondition) -> Iterator[list[Rollout]]:
        """Run rollouts while the block runs, under the present weights. The list has them once the block has ended."""
        finish = self._start(rollouts, pause)
        results: list[Rollout] = []
        with _threads(self._driver_threads):
            yield results
        results += finish()

    @contextlib.contextmanager
    def demonstrating(self, drafts: Sequence[Draft], window: int) -> Iterator[None]:
        """Write demonstrations while the block runs. Each draft has its outcome once the block has ended."""

        def start(specs: list[DemonstrationSpec], actor: Any, heartbeat: Heartbeat) -> Any:
            return actor.demonstrate.remote(specs, window, heartbeat)

        count = min(self._config.actors, len(drafts))
        shards = [drafts[index::count] for index in range(count)]
        starts = [functools.partial(start, [draft.spec for draft in shard]) for shard in shards]
        wait = self._actors.start(self.weights.spec, starts)
        with _threads(self._driver_threads):
            yield
        for draft, outcome in zip(itertools.chain(*shards), itertools.chain(*wait()), strict=True):
            draft.outcome = outcome

    def _start(
        self, rollouts: Sequence[Rollout], pause: PauseCondition | None, earlier: Sequence[Rollout] = ()
    ) -> Callable[[], list[Rollout]]:
        """Sync the weights and hand out the rollouts. Returns a function that waits for them."""
        weights = self.weights
        location = self._sync.put(weights)

        def start(shard: list[Rollout], actor: Any, heartbeat: Heartbeat) -> Any:
            return actor.run.remote(location, weights.version, shard, pause or PauseCondition(), heartbeat)

        # Groups are sharded by index, so losing an actor changes no result.
        groups = in_groups(rollouts)
        count = min(self._config.actors, len(groups))
        shards = [list(itertools.chain(*groups[index::count])) for index in range(count)]
        wait = self._actors.start(weights.spec, [functools.partial(start, shard) for shard in shards])

        def finish() -> list[Rollout]:
            remaining = [iter(shard) for shard in wait()]
            results = [next(remaining[index % count]) for index, group in enumerate(groups) for _ in group]
            ended = [new for old, new in zip(rollouts, results, strict=True) if new.stop and not old.stop]
            self.review(ended, earlier)
            return results

        return finish

    def review(self, ended: Sequence[Rollout], earlier: Sequence[Rollout] = ()) -> None:
        """Hide secrets in episodes that have ended, and log their failures. Raises ServiceLost if too many are lost."""
        for rollout in ended:
            if self._families[rollout.task.env].is_user_code or rollout.crash:
                _hide_secrets(rollout)
        self._failures.review(ended, earlier)

    def shutdown(self) -> None:
        """Free the actors' resources. New ones start when there is more to sample."""
        self.release_weights()
        self._actors.shutdown()


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    """Limit PyTorch's threads. One that had to share a core would hold up the others at every operation."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, count or before))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _hide_secrets(rollout: Rollout) -> None:
    """A user's code may have put one in an error or in its state, and an ended rollout may be stored."""
    rollout.crash = redacted(rollout.crash)
    rollout.snapshot = redacted(rollout.snapshot)
    rollout.state.modules = redacted(rollout.state.modules)
    if rollout.verdict:
        rollout.verdict = replace(rollout.verdict, reason=redacted(rollout.verdict.reason))
