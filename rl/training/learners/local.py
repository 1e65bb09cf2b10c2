"""The learner in this process."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ninefold.rl.models.flat import Layout
from ninefold.rl.models.forward_stats import ForwardStats
from ninefold.rl.models.lora import Adapted, trained_part, with_trained
from ninefold.rl.models.packing import MicroBatch, TrainingSample
from ninefold.rl.models.policy import Policy, Weights
from ninefold.rl.training.learners.base import Loss, chunks, means
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.optim.updater import Updater


class LocalLearner:
    def __init__(
        self, policy: Policy, weights: Weights, config: OptimConfig, steps: int, temperature: float = 1.0
    ) -> None:
        """Starts from a copy of `weights`. Of adapted ones, it copies and trains only the adapter."""
        self.policy, self.steps, self._temperature = policy, steps, temperature
        start, layout = trained_part(weights), policy.layout
        if isinstance(weights, Adapted):
            layout = Layout({name: factor.shape for name, factor in start.items()}, str)
        flat = torch.zeros(layout.size, dtype=policy.master_dtype, device=policy.device)
        self.masters, self._gradient = layout.named(flat), torch.empty_like(flat)
        for name, gradient in layout.named(self._gradient).items():
            self.masters[name].copy_(start[name]).grad = gradient
        self._totals, self.weights = layout.blocks(self._gradient), with_trained(weights, self.masters)
        self._updater = Updater(config, policy.spec.config, self.masters, steps)
        policy.load(self.weights)

    def step(self, rows: Sequence[TrainingSample], loss: Loss) -> dict[str, float]:
        def backward(stats: ForwardStats) -> tuple[dict[str, float], float]:
            metrics = self.backward(rows, loss, stats)
            # In pieces, since one fp32 sum over a whole model loses digits.
            return metrics, float(torch.nn.utils.get_total_norm(self._gradient.split(1 << 20)))

        metrics = self._updater.step(backward if any(row.trained for row in rows) else None)
        if "grad_norm" in metrics:
            self.policy.load(self.weights)
        return metrics

    def backward(
        self, rows: Sequence[TrainingSample], loss: Loss, stats: ForwardStats | None = None
    ) -> dict[str, float]:
        """Leave the gradient in the masters' `grad`."""
        # Dividing by the whole batch's count makes the result the same under any split into micro-batches.
        count, sums = sum(len(row.trained) for row in rows), list[dict[str, float]]()
        self._gradient.zero_()
        with self.policy.draining(self._absorb):
            for batch in self.policy.packs(rows, replay=True):
                batch.stats = stats
                sums += self._backward(batch, loss, count)
        return means(sums, count)

    def save(self, folder: Path) -> None:
        self._updater.save(folder)

    def load(self, folder: Path) -> None:
        self._updater.load(folder)
        self.policy.load(self.weights)

    def _backward(self, batch: MicroBatch, loss: Loss, count: int) -> list[dict[str, float]]:
        features, slopes, sums = self.policy.network.features(batch), [], []
        # On the fast path the head runs forward and backward in here, so a batch's logits never exist all at once.
        for chunk in chunks(self.policy, batch):
            part = features[chunk.span].detach().requires_grad_()
            values = chunk.sums(self.policy, loss, self._temperature, part)
            (values["loss"] / count).backward()
            assert part.grad is not None
            slopes.append(part.grad)
            sums.append({name: float(value.detach()) for name, value in values.items()})
        features.backward(torch.cat(slopes))
        return sums

    def _absorb(self, block: str, gradient: Tensor) -> None:
        if isinstance(self.weights, Adapted):
            for name, part in self.policy.layout.members(block, gradient.to_dense()).items():
                self.weights.absorb(name, part)
        elif gradient.is_sparse:
            total = self._totals[block]
            total.index_add_(0, gradient._indices()[0], gradient._values().to(total.dtype))
        elif gradient.is_cpu:
            # A CPU first converts the whole addend to the total's type, so pieces keep that copy in its cache.
            pieces = (whole.reshape(-1).split(1 << 18) for whole in (self._totals[block], gradient))
            for into, piece in zip(*pieces, strict=True):
                into += piece
        else:
            self._totals[block] += gradient
