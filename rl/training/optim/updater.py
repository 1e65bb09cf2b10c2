"""From gradients to updates: the schedule, clipping, skipped steps, and the state that a checkpoint keeps.

It works on whole tensors, or on one rank's rows of each.
"""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ninefold.core.errors import RunError
from ninefold.rl.models.forward_stats import ForwardStats
from ninefold.rl.models.policy import Weights
from ninefold.rl.training.optim.balancing import busiest, next_bias
from ninefold.rl.training.optim.heads import clip_factors
from ninefold.rl.training.optim.optimizers import WHOLE, OptimConfig, Sharding, build_optimizers, learning_rate

_COUNTS = ("steps", "skipped", "skipped_in_a_row")


class Updater:
    def __init__(
        self, config: OptimConfig, model: Any, masters: Weights, steps: int, sharding: Sharding = WHOLE
    ) -> None:
        """`model` is a transformers config."""
        self._model = model
        self._config, self._masters, self._steps, self._sharding = config, masters, steps, sharding
        self._optimizers, self._counts = build_optimizers(config, model, masters, sharding), dict.fromkeys(_COUNTS, 0)
        self._states = {p: o.state for o in self._optimizers for group in o.param_groups for p in group["params"]}

    def step(self, backward: Callable[[ForwardStats], tuple[dict[str, float], float]] | None) -> dict[str, float]:
        """`backward` fills gradients and gauges, and returns metrics and the norm. Without it only the rate moves."""
        config, counts = self._config, self._counts
        rate = learning_rate(config, counts["steps"], self._steps)
        counts["steps"] += 1
        if backward is None:
            return {"lr": rate}
        metrics, norm = backward(stats := ForwardStats(config.balance, config.qk_clip))
        if not math.isfinite(norm + metrics["loss"]):
            counts["skipped"] += 1
            counts["skipped_in_a_row"] += 1
            if counts["skipped_in_a_row"] >= config.max_skipped:
                raise RunError(f"the loss or its gradient was not finite in {config.max_skipped} steps in a row")
            return {"lr": rate, "skipped_steps": counts["skipped"]}
        counts["skipped_in_a_row"] = 0
        if norm > config.max_grad_norm:
            for master in self._masters.values():
                assert master.grad is not None
                master.grad.mul_(config.max_grad_norm / norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        return metrics | self._correct(stats) | {"lr": rate, "grad_norm": norm, "skipped_steps": counts["skipped"]}

    def _correct(self, stats: ForwardStats) -> dict[str, float]:
        metrics, model, sharding = dict[str, float](), self._model, self._sharding
        for layer, histogram in sorted(stats.histograms.items()):
            bias = self._masters[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"]
            bias.copy_(next_bias(sharding.whole(bias, bias), histogram, model.num_experts_per_tok)[sharding.rows(bias)])
            metrics["busiest_expert"] = max(metrics.get("busiest_expert", 0), busiest(histogram))
        if threshold := stats.threshold:
            metrics["clipped_heads"] = sum(int((largest > threshold).sum()) for largest in stats.logits.values())
            for layer, largest in stats.logits.items():
                shrink = threshold / largest.clamp(min=threshold)
                for name, factors in clip_factors(model, self._masters, layer, shrink).items():
                    master = self._masters[name]
                    master.movedim(0, -1).mul_(factors[sharding.rows(master)].to(master))
        return metrics

    def save(self, folder: Path) -> None:
        """Not by torch.distributed.checkpoint, whose index is a pickle."""
        tensors = {f"count/{name}": torch.tensor(count) for name, count in self._counts.items()}
        for name, master in self._masters.items():
            fields = {"master": master, **self._states[master].get(master, {})}
            tensors |= {f"{field}/{name}": tensor for field, tensor in fields.items()}
        save_file(tensors, folder / f"learner-{self._sharding.rank:05}.safetensors")

    def load(self, folder: Path) -> None:
        """Whatever number of ranks saved it."""
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("learner-*"))]
            for key in files[0].keys():  # noqa: SIM118
                field, _, name = key.partition("/")
                if field == "count":
                    self._counts[name] = int(files[0].get_tensor(key))
                    continue
                master = self._masters[name]
                if not files[0].get_slice(key).get_shape():
                    value = files[0].get_tensor(key).to(master.device, copy=True)
                else:
                    value = _rows(files, key, self._sharding.rows(master)).to(master)
                if field == "master":
                    master.copy_(value)
                else:
                    self._states[master][master][field] = value


def _rows(files: list[Any], key: str, wanted: range) -> Tensor:
    parts, offset = [], 0
    for file in files:
        count, *rest = (stored := file.get_slice(key)).get_shape()
        start, stop = max(wanted.start - offset, 0), min(wanted.stop - offset, count)
        parts += [stored[start:stop]] if start < stop else []
        offset += count
    return torch.cat(parts) if parts else torch.empty(0, *rest)
