"""Next-token training on plain text, for a model that starts from random weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninefold.core import seeds
from ninefold.core.settings import setting
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.algorithms.losses import imitation_loss
from ninefold.rl.algorithms.workbench import Workbench
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Weights
from ninefold.rl.training.learners.base import Loss
from ninefold.rl.training.loop import TrainBatch
from ninefold.rl.training.optim.optimizers import OptimConfig

MAX_BYTES = 200 << 20
_PIECE_CHARACTERS = 1 << 14


def _cosine() -> OptimConfig:
    return OptimConfig(lr=3e-3, weight_decay=0.1, warmup_steps=5, decay_share=1.0, decay="cosine", balance=True)


@dataclass
class PretrainConfig:
    steps: int = setting(500, least=1)
    batch_tokens: int = setting(4096, least=2)
    contexts: list[int] = setting([128, 256, 512], least=2)
    """Each takes an equal share of the steps, in this order."""
    optim: OptimConfig = field(default_factory=_cosine)


def pieces(text: str) -> list[str]:
    """A tokenizer is slow on one long text."""
    return [text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS)]


def encode(text: str, renderer: Renderer) -> NDArray[np.int32]:
    return np.concatenate([np.array(renderer.plain(piece), dtype=np.int32) for piece in pieces(text)])


class Pretraining:
    """Windows from anywhere in the text. They depend on the step alone, so there is no state to save."""

    def __init__(self, config: PretrainConfig, tokens: NDArray[np.int32], seed: int) -> None:
        self.loss: Loss = imitation_loss
        self._config, self._tokens, self._seed = config, tokens, seed

    def collect(self, step: int) -> list[TrainingSample]:
        config, rng = self._config, seeds.stream(self._seed, "pretrain", step)
        length = config.contexts[step * len(config.contexts) // config.steps]
        starts = rng.choices(range(len(self._tokens) - length + 1), k=max(1, config.batch_tokens // length))
        return [TrainingSample(self._tokens[start : start + length].tolist(), range(1, length)) for start in starts]

    def weigh(self, batch: list[TrainingSample]) -> TrainBatch:
        return TrainBatch(batch, {"context": len(batch[0].tokens)})

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def run_pretraining(bench: Workbench, config: PretrainConfig, start: Weights, text: str, folder: Path) -> None:
    course = Pretraining(config, encode(text, bench.renderer), bench.seed)
    bench.train("pretrain", bench.learner(start, config.optim, config.steps), course, [], folder)
