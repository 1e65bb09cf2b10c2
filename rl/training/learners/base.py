"""What a learner is: master weights and an optimiser. It knows rows and a loss, and no algorithm."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ninefold.core.settings import setting
from ninefold.rl.models.packing import MicroBatch, TrainingSample
from ninefold.rl.models.policy import Policy, Weights

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(log-probabilities, sampling log-probabilities, advantages) to a loss for each token."""


@dataclass
class LearnerConfig:
    ranks: int = setting(1, least=1)
    """More than one shards the learner over Ray workers, by FSDP2."""
    cpus_per_rank: int = setting(1, least=1)
    recompute: bool = False
    """Activation checkpointing: keep each layer's input, and compute the rest again in the backward pass."""


class Learner(Protocol):
    policy: Policy
    """Kept equal to `weights`."""
    steps: int
    weights: Weights

    def step(self, rows: Sequence[TrainingSample], loss: Loss) -> dict[str, float]:
        """One update on the mean loss of the rows' trained tokens. With no such tokens, only the schedule moves."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Chunk:
    """Some of a pack's trained tokens, few enough that their logits are small."""

    span: slice
    targets: Tensor
    sampling: Tensor
    advantages: Tensor

    def sums(self, policy: Policy, loss: Loss, temperature: float, features: Tensor) -> dict[str, Tensor]:
        logprobs, entropies = policy.score(features, self.targets, temperature)
        values = {"loss": loss(logprobs, self.sampling, self.advantages), "entropy": entropies}
        if len(self.sampling):
            values["engine_gap"] = (logprobs.detach() - self.sampling).abs()
        return {name: value.sum() for name, value in values.items()}


def chunks(policy: Policy, batch: MicroBatch) -> Iterator[Chunk]:
    like = torch.empty(0, dtype=policy.master_dtype, device=policy.device)
    sampling = like.new_tensor([value for row in batch.rows for value in row.sampling_logprobs])
    advantages = like.new_tensor([value for row in batch.rows for value in row.advantages])
    return (Chunk(span, batch.targets[span], sampling[span], advantages[span]) for span in policy.chunks(batch))


def means(sums: Sequence[dict[str, float]], count: int) -> dict[str, float]:
    return {name: sum(each[name] for each in sums) / count for name in sums[0]}
