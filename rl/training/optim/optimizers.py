"""Muon and AdamW over the master weights, and the learning-rate schedule."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ninefold.core.settings import known, setting
from ninefold.rl.models.hardware import has_fast_bf16
from ninefold.rl.models.policy import Weights
from ninefold.rl.training.optim.heads import head_rows

# Lookup tables, routers and convolutions are not maps between hidden states, which is what Muon is for.
_NOT_FOR_MUON = ("embed_tokens", "lm_head", ".gate.", ".router.", "conv1d", "A_log")


@dataclass
class OptimConfig:
    kind: str = setting("muon", among=("muon", "adamw"))
    lr: float | None = setting(1e-5, above=0)
    """With null, it follows the size of the model."""
    momentum: float = setting(0.9, least=0, most=0.999)
    weight_decay: float = setting(0.0, least=0)
    max_grad_norm: float = setting(1.0, above=0)
    max_skipped: int = setting(5, least=1)
    """A step whose loss or gradient is not finite is skipped. This many in a row stop the run."""
    warmup_steps: int = setting(0, least=0)
    decay_share: float = setting(0.0, least=0, most=1)
    """The rate falls towards zero over this last share of the steps."""
    decay: str = setting("linear", among=("linear", "cosine"))
    per_head: bool = False
    """Muon takes each head's part of the query, key and value weights as a matrix of its own."""
    qk_clip: float | None = setting(None, above=0)
    """After a step, a head whose attention logits passed this is scaled back to it."""
    balance: bool = False
    """After a step, routers that have a bias set it by quantile balancing."""


class Sharding:
    """Which rows of each weight this process holds. As it stands, all of them."""

    rank = 0

    def shape(self, master: Tensor) -> torch.Size:
        return master.shape

    def rows(self, master: Tensor) -> range:
        return range(len(master))

    def whole(self, master: Tensor, own: Tensor) -> Tensor:
        """From every process's part of something that is shaped like `master`."""
        return own


WHOLE = Sharding()


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    rising = (step + 1) / (config.warmup_steps + 1)
    falling = (steps - step) / (config.decay_share * steps) if config.decay_share else 1.0
    if config.decay == "cosine" and falling < 1:
        falling = (1 - math.cos(math.pi * falling)) / 2
    return known(config.lr) * min(1.0, rising, falling)


def build_optimizers(
    config: OptimConfig, model: Any, masters: Weights, sharding: Sharding = WHOLE
) -> list[torch.optim.Optimizer]:
    """`model` is a transformers config."""
    matrices, tables, vectors = dict[Tensor, int | None](), list[Tensor](), list[Tensor]()
    for name, weight in masters.items():
        if weight.ndim > 1 and config.kind == "muon" and not any(part in name for part in _NOT_FOR_MUON):
            matrices[weight] = head_rows(model, name) if config.per_head else None
        else:
            (vectors if weight.ndim < 2 else tables).append(weight)
    groups = [{"params": tables, "weight_decay": config.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, known(config.lr), (config.momentum, 0.99), fused=True)
    return (
        [adamw, Muon(matrices, known(config.lr), config.momentum, config.weight_decay, sharding)]
        if matrices
        else [adamw]
    )


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon refuses fused experts [experts, out, in]; this treats each as a matrix of its own.

    Updates are scaled to AdamW's size, so one learning rate serves both.
    """

    def __init__(
        self,
        weights: Mapping[Tensor, int | None],
        lr: float,
        momentum: float,
        weight_decay: float,
        sharding: Sharding = WHOLE,
    ) -> None:
        """Each weight comes with the rows in a block of it, or None to take it whole."""
        groups = [
            {"params": [weight for weight, own in weights.items() if own == rows], "rows": rows}
            for rows in dict.fromkeys(weights.values())
        ]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._sharding = sharding

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weights in _batches(group["params"], self._sharding):
                shape = self._sharding.shape(weights[0])
                block = (group["rows"] or shape[-2], shape[-1])
                directions = torch.stack([self._direction(w, group["momentum"]) for w in weights])
                updates = _orthogonalize(directions.view(-1, *block)).reshape(directions.shape)
                for weight, update in zip(weights, updates, strict=True):
                    rows = self._sharding.rows(weight)
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update[rows.start : rows.stop], alpha=-group["lr"] * 0.2 * max(block) ** 0.5)

    def _direction(self, weight: Any, momentum: float) -> Tensor:
        if not self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        own = weight.grad.lerp(self.state[weight]["momentum"].lerp_(weight.grad, 1 - momentum), momentum)
        return self._sharding.whole(weight, own)


def _batches(weights: list[Tensor], sharding: Sharding) -> Iterator[list[Tensor]]:
    """Small weights of one shape go together, since each alone would be all overhead."""
    for shape in dict.fromkeys(map(sharding.shape, weights)):
        alike, size = [w for w in weights if sharding.shape(w) == shape], max(1, (1 << 20) // shape.numel())
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _orthogonalize(update: Tensor) -> Tensor:
    """Five quintic Newton-Schulz steps, which take every singular value to about 1."""
    tall = update.shape[-2] > update.shape[-1]
    x = (update.mT if tall else update).reshape(-1, *sorted(update.shape[-2:]))
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.dtype == torch.float32 and has_fast_bf16(x.device.type) else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).reshape(update.shape)
