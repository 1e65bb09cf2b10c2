"""The learner: master weights and an optimiser. It knows rows and a loss, and no algorithm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninefold.rl.learner.losses import Loss
from ninefold.rl.learner.optim import OptimConfig, build_optimizers, learning_rate
from ninefold.rl.policy.model import Policy, Weights
from ninefold.rl.policy.packing import Pack, Row


class Learner:
    def __init__(
        self, policy: Policy, weights: Weights, config: OptimConfig, steps: int, temperature: float = 1.0
    ) -> None:
        """Starts from a copy of `weights`, and keeps `policy` equal to it."""
        flat = torch.zeros_like(policy.flat, dtype=torch.promote_types(policy.dtype, torch.float32))
        self.policy, self.steps = policy, steps
        self.masters, self._gradient = policy.layout.named(flat), torch.empty_like(flat)
        for name, gradient in policy.layout.named(self._gradient).items():
            self.masters[name].copy_(weights[name]).grad = gradient
        self._config, self._temperature, self._step = config, temperature, 0
        self._optimizers = build_optimizers(config, self.masters)
        policy.load(self.masters)

    def logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        return self.policy.logprobs(rows, self._temperature)

    def step(self, rows: Sequence[Row], loss: Loss) -> dict[str, float]:
        """One update on the mean loss of the rows' trained tokens. With no such tokens, only the schedule moves."""
        rate = learning_rate(self._config, self._step, self.steps)
        self._step += 1
        if not any(row.trained for row in rows):
            return {"lr": rate}
        metrics = self.backward(rows, loss)
        # In pieces, since one fp32 sum over a whole model loses digits.
        norm = float(torch.nn.utils.get_total_norm(self._gradient.split(1 << 20), error_if_nonfinite=True))
        if norm > self._config.max_grad_norm:
            self._gradient *= self._config.max_grad_norm / norm
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        self.policy.load(self.masters)
        return metrics | {"lr": rate, "grad_norm": norm}

    def backward(self, rows: Sequence[Row], loss: Loss) -> dict[str, float]:
        """Leave the gradient in the masters' `grad`."""
        # Dividing by the whole batch's count makes the result the same under any split into micro-batches.
        count = sum(len(row.trained) for row in rows)
        with self.policy.accumulating(self._gradient.zero_()):
            sums = [self._backward(batch, loss, count) for batch in self.policy.packs(rows, replay=True)]
        return {name: math.fsum(each[name] for each in sums) / count for name in sums[0]}

    def _backward(self, batch: Pack, loss: Loss, count: int) -> dict[str, float]:
        policy, sums = self.policy, dict[str, float]()
        sampling = self._gradient.new_tensor([value for row in batch.rows for value in row.sampling_logprobs])
        advantages = self._gradient.new_tensor([value for row in batch.rows for value in row.advantages])
        features, slopes = policy.network.features(batch), []
        # On the fast path the head runs forward and backward in here, so a batch's logits never exist all at once.
        for chunk in policy.chunks(batch):
            part = features[chunk].detach().requires_grad_()
            logprobs, entropies = policy.score(part, batch.targets[chunk], self._temperature)
            values = {"loss": loss(logprobs, sampling[chunk], advantages[chunk]), "entropy": entropies}
            (values["loss"].sum() / count).backward()
            assert part.grad is not None
            slopes.append(part.grad)
            if len(sampling):
                values["engine_gap"] = (logprobs - sampling[chunk]).abs()
            sums = {name: sums.get(name, 0.0) + float(value.detach().sum()) for name, value in values.items()}
        features.backward(torch.cat(slopes))
        return sums

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "masters": self.masters, "optimizers": [o.state_dict() for o in self._optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        for name, master in self.masters.items():
            master.copy_(state["masters"][name])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.policy.load(self.masters)
