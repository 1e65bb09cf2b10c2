"""Next-token training on plain text and generated documents, for a model that starts from random weights."""

import bisect
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninefold.core import seeds
from ninefold.core.settings import setting
from ninefold.envs.general import gathering
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.training.algorithm import DataSource
from ninefold.rl.training.optim.optimizers import OptimConfig

MAX_BYTES = 200 << 20
_PIECE_CHARACTERS = 1 << 14
_SHARE_OF_THE_LAST = 0.25
HOPS = 3
"""The facts that each question of a generated window needs."""


def _cosine() -> OptimConfig:
    return OptimConfig(lr=3e-3, weight_decay=0.1, warmup_steps=5, decay_share=1.0, decay="cosine", balance=True)


@dataclass
class PretrainConfig:
    """Next-token training on `data.text` and generated documents, before the cold start."""

    steps: int = setting(500, at_least=1)
    """Optimiser steps."""
    batch_tokens: int = setting(4096, at_least=2)
    """Tokens in each step."""
    contexts: list[int] = setting([128, 256, 512], at_least=2)
    """Context lengths, in tokens. They are trained on in this order."""
    shares: list[float] | None = setting(None, above=0)
    """Each context's share of the steps, as weights. With null, each has a quarter as many as the one before."""
    gathering: float = setting(0.0, at_least=0, at_most=1)
    """The share of windows that are generated documents, with questions that need facts from all over the window."""
    optim: OptimConfig = field(default_factory=_cosine)


def pieces(text: str) -> list[str]:
    """Cut a text into pieces, since a tokenizer is slow on one long text."""
    return [text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS)]


def encode(text: str, renderer: Renderer) -> NDArray[np.int32]:
    """Tokenize a long text."""
    encoded = (np.array(renderer.plain(piece), dtype=np.int32) for piece in pieces(text))
    return np.concatenate([np.zeros(0, dtype=np.int32), *encoded])


def stage_ends(config: PretrainConfig) -> list[int]:
    """Return the step before which each context ends. Each has at least one step."""
    count = len(config.contexts)
    shares = np.cumsum(config.shares or _SHARE_OF_THE_LAST ** np.arange(count))
    ends: list[int] = (
        (np.arange(1, count + 1) + (config.steps - count) * shares / shares[-1]).round().astype(int).tolist()
    )
    return ends


def gathering_lines() -> list[str]:
    """Return some generated text, for a new tokenizer to be trained on."""
    rng = seeds.stream("gathering")
    drawn = (gathering.gathering(rng, 1000, HOPS, None) for _ in range(20))
    return "\n".join(text + gathering.worked_questions(chains) for text, chains in drawn).splitlines(keepends=True)


def gathering_window(
    rng: random.Random, renderer: Renderer, length: int, questions: int | None = None
) -> TrainingSample:
    """Return documents and their worked questions, in nearly `length` tokens. Below some length, it takes more.

    Only the questions are trained. The documents are random, so their gradient would be noise.
    """

    def draw(words: int) -> TrainingSample:
        text, chains = gathering.gathering(rng, words, HOPS, questions)
        documents = renderer.plain(text)
        tokens = documents + renderer.plain(gathering.worked_questions(chains))
        return TrainingSample(tokens, range(len(documents), len(tokens)))

    words = length
    window = draw(words)
    # Tokens are not quite in proportion to words, so it aims again until a window fits.
    for attempt in itertools.count():
        words = words * length // len(window.tokens) - attempt
        window = draw(max(words, 0))
        if len(window.tokens) <= length or words <= 0:
            break
    return window


class PretrainingData(DataSource[TrainingSample]):
    """The data source of pretraining: windows that depend on the step alone, from anywhere in the text or generated."""

    def __init__(self, config: PretrainConfig, text: str, renderer: Renderer, seed: int) -> None:
        self._config = config
        self._tokens = encode(text, renderer)
        self._renderer = renderer
        self._seed = seed
        self._ends = stage_ends(config)

    def take(self, step: int) -> list[TrainingSample]:
        rng = seeds.stream(self._seed, "pretrain", step)
        length = self._config.contexts[bisect.bisect(self._ends, step)]
        return [self._window(rng, length) for _ in range(max(1, self._config.batch_tokens // length))]

    def describe(self, taken: Sequence[TrainingSample]) -> dict[str, float]:
        return {"context": max(len(sample.tokens) for sample in taken)}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is no state to restore."""

    def _window(self, rng: random.Random, length: int) -> TrainingSample:
        if rng.random() < self._config.gathering:
            return gathering_window(rng, self._renderer, length)
        start = rng.randrange(len(self._tokens) - length + 1)
        return TrainingSample(self._tokens[start : start + length].tolist(), range(1, length))
