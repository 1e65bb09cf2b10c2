"""From rollouts' samples to a step's updates: the reference's scores, averaging, minibatches and sequence losses."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ninefold.core import seeds
from ninefold.rl.algorithms.losses import REFERENCE, WEIGHTS, LossConfig, Term, policy_loss
from ninefold.rl.algorithms.sequence_losses import (
    SLOPES,
    VALUES,
    ScoredSequence,
    SequenceLoss,
    linearized,
    values_and_slopes,
)
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.predictions import TokenScores
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.training.algorithm import TrainBatch
from ninefold.rl.training.learners.base import LoadedModel, Loss
from ninefold.rl.training.learners.scoring import trained_tokens

Samples = Sequence[TrainingSample]
"""One rollout's samples, which are a *sequence* to a loss. It has several if its context was rewritten."""


@dataclass(frozen=True)
class Objective:
    """A stage's loss, with all that has to be computed for it before a backward pass."""

    config: LossConfig
    model: LoadedModel
    temperature: float = 1.0
    reference: Path | None = None
    """The model for the KL term."""
    sequence_loss: SequenceLoss | None = None
    term: Term | None = None
    """A per-token term in place of that of `config.kind`."""
    epochs: int = 1
    minibatches: int = 1

    @property
    def loss(self) -> Loss:
        return policy_loss(self.config, linearized if self.sequence_loss else self.term)

    def batch(self, sequences: Sequence[Samples], rollouts: Sequence[Rollout], step: int) -> TrainBatch:
        """Return a step's first update, which holds the later ones.

        `rollouts` are all that have a score, with those that are not trained on. They count in a constant average.
        """
        sequences = list(filter(None, sequences))
        if not sequences:
            return TrainBatch([])
        if self.config.needs_reference:
            scores = self.model.logprobs(_flat(sequences), self.temperature, self.reference)
            sequences = _with_column(sequences, REFERENCE, torch.cat(scores).numpy())
        most_tokens = sum(rollout.limits.max_tokens for rollout in rollouts)
        updates = self._updates(sequences, most_tokens, seeds.stream("minibatches", step))
        return replace(next(updates), later=updates)

    def _updates(self, sequences: Sequence[Samples], most_tokens: int, rng: random.Random) -> Iterator[TrainBatch]:
        """Yield each update's samples. Each is made when it is asked for, under the weights of that time."""
        old = self._scores(sequences) if self.sequence_loss else []
        parts = min(self.minibatches, len(sequences))
        for number, indices in enumerate(self._minibatches(len(sequences), parts, rng)):
            chosen: Sequence[Samples] = [sequences[index] for index in indices]
            metrics: dict[str, float] = {}
            if self.sequence_loss:
                before = [old[index] for index in indices]
                now = self._scores(chosen) if number else before
                chosen, metrics = _linearize(self.sequence_loss, chosen, now, before)
            yield TrainBatch(_flat(self._weighted(chosen, most_tokens / parts)), metrics)

    def _minibatches(self, count: int, parts: int, rng: random.Random) -> Iterator[list[int]]:
        for _ in range(self.epochs):
            order = rng.sample(range(count), count)
            for part in range(parts):
                yield sorted(order[part::parts])

    def _scores(self, sequences: Sequence[Samples]) -> list[TokenScores]:
        """Score each whole sequence under the present weights."""
        by_sample = iter(self.model.scores(_flat(sequences), self.temperature, replay=True))
        joined = []
        for samples in sequences:
            fields = zip(*itertools.islice(by_sample, len(samples)), strict=True)
            joined.append(TokenScores(*map(torch.cat, fields)))
        return joined

    def _weighted(self, sequences: Sequence[Samples], most_tokens: float) -> Sequence[Samples]:
        """Weigh the tokens so that their mean, which the learner takes, is the average that the config asks for."""
        averaging = self.config.averaging or self.config.preset.averaging
        if averaging == "token":
            return sequences
        lengths = np.array([trained_tokens(samples) for samples in sequences])
        divisors = len(sequences) * lengths if averaging == "sequence" else np.full(len(lengths), most_tokens)
        return _with_column(sequences, WEIGHTS, np.repeat(lengths.sum() / divisors, lengths))


def _linearize(
    loss: SequenceLoss, sequences: Sequence[Samples], now: Sequence[TokenScores], before: Sequence[TokenScores]
) -> tuple[Sequence[Samples], dict[str, float]]:
    """Return the sequences with each token's loss and slope, and the means of what the loss logged."""
    values = []
    slopes = []
    logged = defaultdict(list)
    for samples, own_now, own_before in zip(sequences, now, before, strict=True):
        sequence = _scored_sequence(samples, own_now, own_before)
        own_values, own_slopes = values_and_slopes(loss, sequence)
        values.append(own_values)
        slopes.append(own_slopes)
        for name, value in sequence.metrics.items():
            logged[name].append(float(torch.as_tensor(value).detach().double().mean()))
    sequences = _with_column(sequences, VALUES, torch.cat(values).numpy())
    sequences = _with_column(sequences, SLOPES, torch.cat(slopes).numpy())
    return sequences, {name: fmean(own) for name, own in logged.items()}


def _scored_sequence(samples: Samples, now: TokenScores, before: TokenScores) -> ScoredSequence:
    def joined(parts: Iterable[Sequence[float] | np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(parts))).to(now.logprobs.dtype)

    has_reference = REFERENCE in samples[0].columns
    return ScoredSequence(
        tokens=torch.tensor([sample.tokens[position] for sample in samples for position in sample.trained]),
        logprobs=now.logprobs.clone().requires_grad_(),
        old_logprobs=before.logprobs.clone(),
        sampling_logprobs=joined(sample.sampling_logprobs for sample in samples),
        advantages=joined(sample.advantages for sample in samples),
        entropies=now.entropies.clone(),
        reference_logprobs=joined(sample.columns[REFERENCE] for sample in samples) if has_reference else None,
    )


def _flat(sequences: Iterable[Samples]) -> list[TrainingSample]:
    return list(itertools.chain(*sequences))


def _with_column(sequences: Sequence[Samples], name: str, values: np.ndarray) -> Sequence[Samples]:
    """Give every sample its own rows of a column that runs over all of them."""
    ends = np.cumsum([len(sample.trained) for sample in _flat(sequences)])
    parts = iter(np.split(values, ends[:-1]))
    return [
        [replace(sample, columns={**sample.columns, name: next(parts)}) for sample in samples] for samples in sequences
    ]
