"""The driver's side of the sharded learner: it deals micro-batches to the ranks, and gathers what they trained."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ninefold.core.cluster import ActorLost, Cluster, Resources, node_address
from ninefold.core.errors import RunError, first_line
from ninefold.rl.models.lora import Adapted, with_trained
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, Weights
from ninefold.rl.training.learners.base import LearnerConfig, Loss
from ninefold.rl.training.learners.rank import Arrays, Rank
from ninefold.rl.training.optim.optimizers import OptimConfig


class LearnerGroup:
    """The ranks. They start with the first stage that trains, and serve every later one."""

    def __init__(self, config: LearnerConfig, cluster: Cluster, claim: Resources, device: str, seconds: float) -> None:
        self.size, self.cluster = config.ranks, cluster
        self._config, self._claim, self._device, self._seconds = config, claim, device, seconds
        self._ranks: list[Any] = []

    @property
    def started(self) -> bool:
        return bool(self._ranks)

    def call(self, method: str, *arguments: Any, each: Sequence[Any] = ()) -> list[Any]:
        """On every rank. `each` has a first argument for each."""
        try:
            self._start()
            firsts = [(own,) for own in each] or [()] * self.size
            calls = [getattr(r, method).remote(*own, *arguments) for r, own in zip(self._ranks, firsts, strict=True)]
            try:
                return self.cluster.wait(calls, self._seconds)
            except RuntimeError:
                # When a rank dies, the others' collectives may fail first.
                self.cluster.check_alive(self._ranks)
                raise
        except ActorLost as error:
            raise RunError(f"a rank of the learner was lost: {first_line(error)}") from error

    def shutdown(self) -> None:
        while self._ranks:
            self.cluster.kill(self._ranks.pop())

    def _start(self) -> None:
        if not self._ranks:
            settings = (self.size, self._config.cpus_per_rank, self._seconds)
            self._ranks = [self.cluster.spawn(Rank, (rank, *settings), self._claim) for rank in range(self.size)]
            (meeting,) = self.cluster.wait([self._ranks[0].host.remote(node_address)], self._seconds)
            self.cluster.wait([rank.join.remote(*meeting, self._device) for rank in self._ranks], self._seconds)


class ShardedLearner:
    def __init__(
        self,
        team: LearnerGroup,
        policy: Policy,
        weights: Weights,
        config: OptimConfig,
        steps: int,
        temperature: float = 1.0,
    ) -> None:
        self.policy, self.steps, self.weights, self._team = policy, steps, weights, team
        tensors, adapter = weights, None
        if isinstance(weights, Adapted):
            tensors, adapter = {**weights.base, **weights.factors}, replace(weights, base={}, factors={})
        arrays = {name: tensor.to("cpu", policy.master_dtype).numpy() for name, tensor in tensors.items()}
        team.call("begin", policy.spec, team.cluster.share(arrays), adapter, config, steps, temperature)
        policy.load(weights)

    def step(self, rows: Sequence[TrainingSample], loss: Loss) -> dict[str, float]:
        batches, size = [batch.rows for batch in self.policy.packs(rows, replay=True)], self._team.size
        hands, count = [batches[rank::size] for rank in range(size)], sum(len(row.trained) for row in rows)
        metrics: dict[str, float] = self._team.call("step", len(hands[0]), count, loss, each=hands)[0]
        if "grad_norm" in metrics:
            self._gather()
        return metrics

    def save(self, folder: Path) -> None:
        self._team.call("save", folder.resolve())

    def load(self, folder: Path) -> None:
        self._team.call("load", folder.resolve())
        self._gather()

    def _gather(self) -> None:
        # The last step's copy goes before the next one comes.
        self.weights = with_trained(self.weights, {})
        self.weights = with_trained(self.weights, _Joined(self._team.call("masters")))
        self.policy.load(self.weights)


class _Joined(Mapping[str, Tensor]):
    """The ranks' rows stay in Ray's shared memory, and a weight is put together when it is asked for."""

    def __init__(self, shards: Sequence[Arrays]) -> None:
        self._shards = shards

    def __getitem__(self, name: str) -> Tensor:
        return torch.from_numpy(np.concatenate([shard[name] for shard in self._shards]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards[0])

    def __len__(self) -> int:
        return len(self._shards[0])
