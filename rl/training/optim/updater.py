"""From gradients to updates: the schedule, clipping, skipped steps, and the state that a checkpoint keeps."""

import contextlib
import functools
import math
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ninefold.core.background import in_background
from ninefold.core.errors import RunError
from ninefold.rl.models.forward_stats import ForwardStats
from ninefold.rl.models.policy import Weights
from ninefold.rl.training.optim.balancing import busiest, next_bias
from ninefold.rl.training.optim.heads import clip_factors
from ninefold.rl.training.optim.optimizers import WHOLE, OptimConfig, Sharding, build_optimizers, learning_rate

_COUNTS = ("steps", "skipped", "skipped_in_a_row")


class Backward(NamedTuple):
    """What a step's backward pass found. The gradient itself is in the masters' `grad`."""

    metrics: dict[str, float]
    norm: float
    stats: ForwardStats
    encoder_norm: float | None = None
    """The part of `norm` that is in an encoder of pictures, if one is trained."""


class Updater:
    """Applies optimiser steps to master weights. It works on whole tensors, or on one rank's rows of each."""

    def __init__(
        self, config: OptimConfig, model: Any, masters: Weights, steps: int, sharding: Sharding = WHOLE
    ) -> None:
        """`model` is a transformers config."""
        self._config = config
        self._model = model
        self._masters = masters
        self._steps = steps
        self._sharding = sharding
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._reading: list[futures.Future[None]] = []
        """Any write that is reading the masters and moments themselves."""
        self._optimizers = build_optimizers(config, model, masters, sharding)
        self._optimizer_of = {
            master: optimizer
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for master in group["params"]
        }

    def new_stats(self) -> ForwardStats:
        """Return the stats for a step's forward passes to fill."""
        return ForwardStats(self._config.balance, self._config.qk_clip)

    def step(self, backward: Backward | None, same_step: bool = False) -> dict[str, float]:
        """Take one step, and return its metrics. They have `grad_norm` only if the weights changed.

        With no `backward`, only the learning rate moves. With `same_step`, it does not.
        """
        config = self._config
        counts = self._counts
        if not same_step:
            counts["steps"] += 1
        rate = learning_rate(config, counts["steps"] - 1, self._steps)
        if backward is None:
            return {"lr": rate}

        metrics, norm, stats, encoder_norm = backward
        if not math.isfinite(norm + metrics["loss"]):
            counts["skipped"] += 1
            counts["skipped_in_a_row"] += 1
            if counts["skipped_in_a_row"] >= config.max_skipped:
                raise RunError(f"the loss or its gradient was not finite in {config.max_skipped} steps in a row")
            return {"lr": rate, "skipped_steps": counts["skipped"]}
        counts["skipped_in_a_row"] = 0

        futures.wait(self._reading)
        if norm > config.max_grad_norm:
            for master in self._masters.values():
                assert master.grad is not None
                master.grad.mul_(config.max_grad_norm / norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        stats.move_to_host()
        metrics = metrics | self._balance_experts(stats) | self._clip_heads(stats)
        if encoder_norm is not None:
            metrics["encoder_grad_norm"] = encoder_norm
        return metrics | {"lr": rate, "grad_norm": norm, "skipped_steps": counts["skipped"]}

    def start_saving(self, folder: Path, masters: bool = True) -> futures.Future[None]:
        """Start writing this rank's masters and optimiser state. torch.distributed.checkpoint would make a pickle.

        A GPU's are first copied to the host. A CPU's are written from where they lie, and the next update waits for it.
        """
        tensors = {f"count/{name}": torch.tensor(count) for name, count in self._counts.items()}
        for name, master in self._masters.items():
            fields = dict(self._optimizer_of[master].state.get(master, {}))
            if masters:
                fields["master"] = master
            tensors |= {f"{field}/{name}": tensor.cpu() for field, tensor in fields.items()}
        path = folder / f"learner-{self._sharding.rank:05}.safetensors"
        writing = in_background(functools.partial(save_file, tensors, path))
        self._reading = [writing] if any(master.is_cpu for master in self._masters.values()) else []
        return writing

    def load(self, folder: Path) -> None:
        """Read this rank's rows of what `start_saving` wrote, whatever number of ranks wrote it."""
        futures.wait(self._reading)
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("learner-*"))]
            for key in files[0].keys():  # noqa: SIM118
                field, _, name = key.partition("/")
                if field == "count":
                    self._counts[name] = int(files[0].get_tensor(key))
                    continue
                master = self._masters[name]
                is_scalar = not files[0].get_slice(key).get_shape()
                if is_scalar:
                    value = files[0].get_tensor(key).to(master.device, copy=True)
                else:
                    value = _read_rows(files, key, self._sharding.rows(master)).to(master)
                if field == "master":
                    master.copy_(value)
                else:
                    self._optimizer_of[master].state[master][field] = value

    def _balance_experts(self, stats: ForwardStats) -> dict[str, float]:
        """Move each router's bias by quantile balancing."""
        loads = []
        for layer, histogram in sorted(stats.histograms.items()):
            bias = self._masters[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"]
            moved = next_bias(self._sharding.whole(bias, bias), histogram, self._model.num_experts_per_tok)
            bias.copy_(moved[self._sharding.rows(bias)])
            loads.append(busiest(histogram))
        return {"busiest_expert": max(loads)} if loads else {}

    def _clip_heads(self, stats: ForwardStats) -> dict[str, float]:
        """QK-Clip: scale back each head whose attention logits passed the threshold."""
        threshold = stats.threshold
        if not threshold:
            return {}
        for layer, largest in stats.logits.items():
            shrink = threshold / largest.clamp(min=threshold)
            for name, factors in clip_factors(self._model, self._masters, layer, shrink).items():
                master = self._masters[name]
                master.movedim(0, -1).mul_(factors[self._sharding.rows(master)].to(master))
        return {"clipped_heads": sum(int((largest > threshold).sum()) for largest in stats.logits.values())}


def _read_rows(files: list[Any], key: str, wanted: range) -> Tensor:
    """Read some rows of a tensor that is split over files, in order."""
    parts = []
    offset = 0
    for file in files:
        stored = file.get_slice(key)
        count, *row_shape = stored.get_shape()
        start = max(wanted.start - offset, 0)
        stop = min(wanted.stop - offset, count)
        if start < stop:
            parts.append(stored[start:stop])
        offset += count
    return torch.cat(parts) if parts else torch.empty(0, *row_shape)
