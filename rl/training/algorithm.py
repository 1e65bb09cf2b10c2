"""What the training loop is given: a source of data, and an algorithm that turns the data into a batch."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.training.learners.base import Loss

Item = TypeVar("Item")
"""What a data source gives: rollouts for RL and distillation, and ready-made samples for SFT."""


class Graded(NamedTuple):
    """A rollout, with what the algorithm made of it."""

    rollout: Rollout
    reward: float
    advantage: float
    """The mean over its tokens."""


@dataclass(frozen=True)
class TrainBatch:
    """One step's samples, each with its tokens' advantages if the loss needs them."""

    samples: Sequence[TrainingSample]
    metrics: dict[str, float] = field(default_factory=dict)
    later: Iterable["TrainBatch"] = ()
    """The step's further updates. Each is asked for after the one before has been made."""
    graded: Sequence[Graded] = ()
    """The rollouts behind the samples, and those that were left out of the loss, for the log."""


class DataSource(Protocol[Item]):
    """Gives each step its data, and can be resumed."""

    def take(self, step: int) -> list[Item]:
        """Return the step's data."""

    def prefetching(self, step: int) -> AbstractContextManager[None]:
        """Return a block in which a step's data may be got ready in the background. Leaving it waits for that."""
        return nullcontext()

    def describe(self, taken: Sequence[Item]) -> dict[str, float]:
        """Return metrics of what `take` has just given."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data. It is taken before every step, so must be cheap, and must not change."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the position that `state_dict` gave."""


class Algorithm(Protocol[Item]):
    """Decides what each token is worth. It keeps nothing that a checkpoint would need."""

    loss: Loss

    def build_batch(self, items: list[Item], step: int) -> TrainBatch:
        """Turn a step's data into training samples."""
