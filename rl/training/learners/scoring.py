"""What both learners compute on one micro-batch: its loss, and its KL to a teacher."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.models.packing import MicroBatch, TrainingSample
from ninefold.rl.models.policy import Policy
from ninefold.rl.training.learners.base import Loss, TrainedTokens

_COUNTED_BY = {"engine_gap": "fresh_tokens", "stale_gap": "stale_tokens"}
"""The metrics that are means over only some of the trained tokens, each with the sum that counts those."""


@dataclass(frozen=True)
class LossChunk:
    """Some of a micro-batch's trained tokens, few enough that their logits are small."""

    span: slice
    targets: Tensor
    sampling_logprobs: Tensor
    advantages: Tensor
    stale: Tensor
    """1 for a token that older weights sampled, and otherwise 0."""
    columns: dict[str, Tensor]

    def sums(self, policy: Policy, loss: Loss, temperature: float, features: Tensor) -> dict[str, Tensor]:
        """Return the loss and the metrics, each summed over these tokens."""
        predictions = policy.predict(features, self.targets, temperature)
        logprobs = predictions.logprobs
        tokens = TrainedTokens(predictions, self.sampling_logprobs, self.advantages, self.columns)
        values = {"loss": loss(tokens), "entropy": predictions.entropies} | tokens.metrics
        if len(self.sampling_logprobs):
            gap = (logprobs.detach() - self.sampling_logprobs).abs()
            fresh = 1 - self.stale
            values |= {"engine_gap": gap * fresh, "fresh_tokens": fresh}
            values |= {"stale_gap": gap * self.stale, "stale_tokens": self.stale}
        return {name: value.sum() for name, value in values.items()}


def loss_chunks(policy: Policy, batch: MicroBatch, version: int) -> Iterator[LossChunk]:
    """Split a micro-batch's trained tokens, so that its logits never exist all at once."""
    like = torch.empty(0, dtype=policy.master_dtype, device=policy.device)
    sampling_logprobs = like.new_tensor([value for sample in batch.samples for value in sample.sampling_logprobs])
    advantages = like.new_tensor([value for sample in batch.samples for value in sample.advantages])
    stale = like.new_tensor([flag for sample in batch.samples for flag in _stale(sample, version)])
    columns = {name: _column(batch, name, like) for name in batch.samples[0].columns}
    for span in policy.chunks(batch):
        own = {name: column[span] for name, column in columns.items()}
        yield LossChunk(span, batch.targets[span], sampling_logprobs[span], advantages[span], stale[span], own)


def _column(batch: MicroBatch, name: str, like: Tensor) -> Tensor:
    column = torch.from_numpy(np.concatenate([sample.columns[name] for sample in batch.samples]))
    return column.to(like) if column.is_floating_point() else column.to(like.device)


def _stale(sample: TrainingSample, version: int) -> list[bool]:
    return [own < version for own in sample.versions] or [False] * len(sample.sampling_logprobs)


def backpropagate(
    policy: Policy, batch: MicroBatch, features: Tensor, loss: Loss, temperature: float, tokens: int, version: int
) -> list[dict[str, Tensor]]:
    """Run the backward pass of a micro-batch's loss, divided by `tokens`. Returns each chunk's sums, on the device.

    `version` is that of the policy's weights.
    """
    feature_gradients = []
    sums = []
    # Except on the plain path, the head runs forward and backward in here, so only a chunk's logits exist at once.
    for chunk in loss_chunks(policy, batch, version):
        chunk_features = features[chunk.span].detach().requires_grad_()
        values = chunk.sums(policy, loss, temperature, chunk_features)
        (values["loss"] / tokens).backward()
        assert chunk_features.grad is not None
        feature_gradients.append(chunk_features.grad)
        sums.append({name: value.detach() for name, value in values.items()})
    features.backward(torch.cat(feature_gradients))
    return sums


def read_sums(sums: Sequence[dict[str, Tensor]]) -> list[dict[str, float]]:
    """Copy the chunks' sums to the host, waiting for the device once."""
    if not sums:
        return []
    values = iter(torch.stack([value for chunk in sums for value in chunk.values()]).tolist())
    return [{name: next(values) for name in chunk} for chunk in sums]


def token_means(sums: Sequence[dict[str, float]], tokens: int) -> dict[str, float]:
    """Turn the chunks' sums into means over a step's trained tokens. A metric that has no tokens is left out."""
    totals = {name: sum(chunk[name] for chunk in sums) for name in sums[0]}
    counts = {name: totals.pop(count) for name, count in _COUNTED_BY.items() if name in totals}
    return {name: total / counts.get(name, tokens) for name, total in totals.items() if counts.get(name, tokens)}


def trained_tokens(samples: Sequence[TrainingSample]) -> int:
    """Count the tokens that have a loss."""
    return sum(len(sample.trained) for sample in samples)


def kl_sums(student: Policy, teacher: Policy, batch: MicroBatch) -> list[float]:
    """Return KL(student || teacher), summed over each chunk of a micro-batch's trained positions."""
    student_features = student.network.features(batch)
    teacher_features = teacher.network.features(batch)
    sums = []
    for span in student.chunks(batch):
        student_logprobs = student.distributions(student_features[span])
        teacher_logprobs = teacher.distributions(teacher_features[span])
        sums.append((student_logprobs.exp() * (student_logprobs - teacher_logprobs)).sum())
    return torch.stack(sums).tolist()
