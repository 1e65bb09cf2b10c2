"""The interfaces to wherever the weights are: a loaded model, a learner, and the backend that makes both.

`local.py` keeps the weights in this process, and `sharded.py` on FSDP2 ranks. No algorithm can tell which it has.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from torch import Tensor

from ninefold.core.settings import setting
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.predictions import Predictions, TokenScores
from ninefold.rl.models.storage.store import ModelSource, ModelStore, OutsideModel
from ninefold.rl.rollout.weight_sync import WeightHandle
from ninefold.rl.training.optim.optimizers import OptimConfig

Scorer = Path | OutsideModel
"""A model that scores tokens beside the loaded one, as a teacher or a reference. A folder has one of its own kind."""


@dataclass(frozen=True)
class TrainedTokens:
    """What a loss is given: some of a step's trained tokens, from any samples. Each tensor has a row for each."""

    predictions: Predictions
    sampling_logprobs: Tensor
    advantages: Tensor
    columns: Mapping[str, Tensor]
    """Those of their samples."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """The loss may put values here, whose means over the step's tokens are logged."""

    @property
    def logprobs(self) -> Tensor:
        """Under the present weights, with their gradient."""
        return self.predictions.logprobs


Loss = Callable[[TrainedTokens], Tensor]
"""Gives each token's loss."""


@dataclass
class LearnerConfig:
    """Where the master weights and the optimiser live."""

    ranks: int = setting(1, at_least=1)
    """With 1, the learner is in the main process. More shard it over that many Ray workers, by FSDP2."""
    cpus_per_rank: int = setting(1, at_least=1)
    """PyTorch threads for each rank."""
    recompute: bool = False
    """Activation checkpointing: keep each layer's input, and compute the rest again in the backward pass."""
    expert_parallel: int = setting(1, at_least=1)
    """Split each layer's routed experts over groups of this many ranks, and send the tokens to them. With 1, every
    rank gathers every expert. It must divide `ranks`, which must divide the number of experts."""
    copy_experts: bool = True
    """With `expert_parallel`, copy hot experts to other ranks, so that all compute the same number of rows."""


class LoadedModel(Protocol):
    """A model's weights in memory, ready to be sampled from and to score tokens."""

    def publish(self) -> WeightHandle:
        """Return a handle to the present weights, for the rollout manager."""

    def scores(
        self,
        samples: Sequence[TrainingSample],
        temperature: float = 1.0,
        teacher: Scorer | None = None,
        *,
        top_k: int = 0,
        replay: bool = False,
    ) -> list[TokenScores]:
        """Score each sample's trained tokens, under this model or a teacher. `replay` routes them as `backward` does.

        Both are computed on the same micro-batches, or MXFP8 rounding would turn kernel noise into reward.
        """

    def logprobs(
        self, samples: Sequence[TrainingSample], temperature: float = 1.0, teacher: Scorer | None = None
    ) -> list[Tensor]:
        """Return only the log-probabilities of `scores`."""
        return [scores.logprobs for scores in self.scores(samples, temperature, teacher)]

    def kl(self, samples: Sequence[TrainingSample], teacher: Scorer) -> float:
        """Return KL(this model || teacher) over the whole vocabulary, averaged over the trained positions."""


class Learner(LoadedModel, Protocol):
    """Master weights with their optimiser. It knows samples and a loss, and no algorithm."""

    steps: int
    """The length of the learning-rate schedule."""
    version: int
    """Goes up by one with each update."""

    def backward(self, samples: Sequence[TrainingSample], loss: Loss) -> None:
        """Compute the gradient of the trained tokens' mean loss. It changes nothing that `start_saving` writes."""

    def update(self, same_step: bool = False) -> dict[str, float]:
        """Apply the last `backward`, and return the metrics of both. If it had no tokens, only the schedule moves.

        With `same_step`, the learning rate is that of the update before.
        """

    def step(self, samples: Sequence[TrainingSample], loss: Loss) -> dict[str, float]:
        """Run `backward`, and then `update`."""
        self.backward(samples, loss)
        return self.update()

    def start_saving(self, folder: Path, masters: bool = True) -> Future[None]:
        """Start writing the optimiser's state as it is now, with the `masters`. Training may go on meanwhile."""

    def load_state(self, folder: Path, version: int) -> None:
        """Restore what `start_saving` wrote, with any number of ranks."""

    def save_model(self, store: ModelStore, folder: Path) -> None:
        """Write the trained model, or its adapter."""


class Backend(Protocol):
    """The place where a stage's weights live. It holds one model at a time, with that model's teachers."""

    def load(self, source: ModelSource, spec: PolicySpec) -> LoadedModel:
        """Load a model that will not be trained. It keeps one teacher in memory at a time."""

    def learner(
        self, source: ModelSource, spec: PolicySpec, optim: OptimConfig, steps: int, temperature: float = 1.0
    ) -> Learner:
        """Load a model to train. Its logits are divided by `temperature`, as they were in sampling."""

    def run(self, job: Callable[[], None]) -> None:
        """Run a job that needs a whole model in memory, such as an export. It must pickle, and use absolute paths."""

    def shutdown(self) -> None:
        """Give the backend's resources back."""
