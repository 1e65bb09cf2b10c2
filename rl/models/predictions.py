"""What a model makes of some tokens: their log-probabilities, and the distributions that they were drawn from."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ninefold.rl.models.kernels.softmax import log_softmax, target_logprobs


class TokenScores(NamedTuple):
    """A model's scores, with a row for each token."""

    logprobs: Tensor
    entropies: Tensor
    top_ids: Tensor
    """[tokens, k]: the likeliest tokens at each position."""
    top_logprobs: Tensor


NO_SCORES = TokenScores(torch.zeros(0), torch.zeros(0), torch.zeros(0, 0, dtype=torch.long), torch.zeros(0, 0))
"""Of a sample with no trained token."""


class Predictions:
    """The LM head's output at some positions, each of which has a target token."""

    def __init__(self, logits: Tensor, targets: Tensor, vocabulary_size: int, scale: float) -> None:
        """`logits` may have rows and columns of padding. They are multiplied by `scale`."""
        self._logits = logits
        self._vocabulary_size = vocabulary_size
        self._scale = scale
        count = len(targets)
        padded = nn.functional.pad(targets, (0, len(logits) - count))
        logprobs, entropies = target_logprobs(logits, padded, vocabulary_size, scale)
        self.logprobs = logprobs[:count]
        """Of the targets."""
        self.entropies = entropies[:count]
        """They have no gradient."""

    @functools.cached_property
    def distributions(self) -> Tensor:
        """Log-probabilities [tokens, vocabulary]. Unlike `logprobs`, they take an fp32 copy of the logits."""
        return log_softmax(self._logits[: len(self.logprobs)], self._vocabulary_size, self._scale)

    def scores(self, top_k: int) -> TokenScores:
        """Return what outlasts the logits."""
        if top_k:
            top_logprobs, top_ids = self.distributions.topk(top_k)
        else:
            top_logprobs = self.logprobs.new_empty(len(self.logprobs), 0)
            top_ids = top_logprobs.long()
        return TokenScores(self.logprobs, self.entropies, top_ids, top_logprobs)
