"""Next-token training on plain text, for a model that starts from random weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninefold.core import seeds
from ninefold.core.settings import setting
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.training.algorithm import DataSource
from ninefold.rl.training.optim.optimizers import OptimConfig

MAX_BYTES = 200 << 20
_PIECE_CHARACTERS = 1 << 14


def _cosine() -> OptimConfig:
    return OptimConfig(lr=3e-3, weight_decay=0.1, warmup_steps=5, decay_share=1.0, decay="cosine", balance=True)


@dataclass
class PretrainConfig:
    """Next-token training on `data.text`, before the cold start."""

    steps: int = setting(500, at_least=1)
    """Optimiser steps."""
    batch_tokens: int = setting(4096, at_least=2)
    """Tokens in each step."""
    contexts: list[int] = setting([128, 256, 512], at_least=2)
    """Context lengths, in tokens. Each takes an equal share of the steps, in this order."""
    optim: OptimConfig = field(default_factory=_cosine)


def pieces(text: str) -> list[str]:
    """Cut a text into pieces, since a tokenizer is slow on one long text."""
    return [text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS)]


def encode(text: str, renderer: Renderer) -> NDArray[np.int32]:
    """Tokenize a long text."""
    return np.concatenate([np.array(renderer.plain(piece), dtype=np.int32) for piece in pieces(text)])


class PretrainingData(DataSource[TrainingSample]):
    """The data source of pretraining: windows from anywhere in the text, which depend on the step alone."""

    def __init__(self, config: PretrainConfig, tokens: NDArray[np.int32], seed: int) -> None:
        self._config = config
        self._tokens = tokens
        self._seed = seed

    def take(self, step: int) -> list[TrainingSample]:
        config = self._config
        rng = seeds.stream(self._seed, "pretrain", step)
        length = config.contexts[step * len(config.contexts) // config.steps]
        starts = rng.choices(range(len(self._tokens) - length + 1), k=max(1, config.batch_tokens // length))
        return [TrainingSample(self._tokens[start : start + length].tolist(), range(1, length)) for start in starts]

    def describe(self, taken: Sequence[TrainingSample]) -> dict[str, float]:
        return {"context": len(taken[0].tokens)}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is no state to restore."""
