"""The learner: master weights and an optimiser. It knows rows and a loss, and no algorithm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninefold.rl.learner.losses import Loss
from ninefold.rl.learner.optim import OptimConfig, build_optimizers, learning_rate
from ninefold.rl.policy.model import Policy, Weights
from ninefold.rl.policy.packing import Row


class Learner:
    def __init__(
        self, policy: Policy, weights: Weights, config: OptimConfig, steps: int, temperature: float = 1.0
    ) -> None:
        """Takes over `weights`, and keeps `policy` equal to them."""
        dtype = torch.promote_types(policy.dtype, torch.float32)
        self.policy, self.steps = policy, steps
        self.masters = {name: weights[name].to(policy.device, dtype).contiguous() for name in policy.parameters}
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
        norm = torch.nn.utils.clip_grad_norm_(
            self.masters.values(), self._config.max_grad_norm, error_if_nonfinite=True
        )
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        self.policy.load(self.masters)
        return metrics | {"lr": rate, "grad_norm": float(norm)}

    def backward(self, rows: Sequence[Row], loss: Loss) -> dict[str, float]:
        """Leave the gradient in the masters' `grad`."""
        # Dividing by the whole batch's count makes the result the same under any split into micro-batches.
        count = sum(len(row.trained) for row in rows)
        totals = {"loss": 0.0, "entropy": 0.0} | ({"engine_gap": 0.0} if rows[0].sampling_logprobs else {})
        for master in self.masters.values():
            master.grad = torch.zeros_like(master)
        for batch in self.policy.packs(rows):
            predicted = self.policy.predict(batch, self._temperature)
            logprobs = predicted[batch.predicted_by, batch.targets]
            sampling = logprobs.new_tensor([value for row in batch.rows for value in rows[row].sampling_logprobs])
            advantages = logprobs.new_tensor([value for row in batch.rows for value in rows[row].advantages])
            share = loss(logprobs, sampling, advantages).sum() / count
            with torch.no_grad():
                totals["loss"] += float(share)
                totals["entropy"] -= float(predicted.exp().mul_(predicted).sum(-1)[batch.predicted_by].sum()) / count
                if len(sampling):
                    totals["engine_gap"] += float((logprobs - sampling).abs().sum()) / count
            gradients = torch.autograd.grad(share, list(self.policy.parameters.values()))
            for master, gradient in zip(self.masters.values(), gradients, strict=True):
                assert master.grad is not None
                master.grad += gradient
        return totals

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "masters": self.masters, "optimizers": [o.state_dict() for o in self._optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        for name, master in self.masters.items():
            master.copy_(state["masters"][name])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.policy.load(self.masters)
