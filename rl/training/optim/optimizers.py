"""Muon and AdamW over the master weights, and the learning-rate schedule."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ninefold.core.settings import not_none, setting
from ninefold.rl.models.hardware import has_fast_bf16
from ninefold.rl.models.policy import Weights
from ninefold.rl.models.vision.config import is_in_encoder
from ninefold.rl.training.optim.heads import head_rows

# Embeddings, routers and convolutions are not maps between hidden states, which is what Muon is for.
_NOT_FOR_MUON = ("embed_tokens", "lm_head", ".gate.", ".router.", "conv1d", "A_log")


@dataclass
class OptimConfig:
    """A stage's optimiser and learning-rate schedule."""

    kind: str = setting("muon", choices=("muon", "adamw"))
    """With `muon`, the hidden layers' matrices use Muon and everything else AdamW."""
    lr: float | None = setting(1e-5, above=0)
    """The peak learning rate. With null, it follows the size of the model."""
    momentum: float = setting(0.9, at_least=0, at_most=0.999)
    """Muon's momentum, and AdamW's beta1. beta2 is 0.99."""
    weight_decay: float = setting(0.0, at_least=0)
    """Decoupled weight decay. Vectors, such as norms and biases, have none."""
    max_grad_norm: float = setting(1.0, above=0)
    """The gradient is clipped to this norm."""
    max_skipped: int = setting(5, at_least=1)
    """A step whose loss or gradient is not finite is skipped. This many in a row stop the run."""
    warmup_steps: int = setting(0, at_least=0)
    """The learning rate rises linearly over this many steps."""
    decay_share: float = setting(0.0, at_least=0, at_most=1)
    """The learning rate falls towards zero over this last share of the steps."""
    decay: str = setting("linear", choices=("linear", "cosine"))
    """The shape of that fall."""
    per_head: bool = False
    """Muon takes each head's part of the query, key and value weights as a matrix of its own."""
    qk_clip: float | None = setting(None, above=0)
    """QK-Clip: after a step, a head whose attention logits passed this is scaled back to it. null turns it off."""
    balance: bool = False
    """After a step, routers that have a bias set it by quantile balancing."""


class Sharding:
    """Tells the optimiser which rows of each weight this process holds. This base class holds them all."""

    rank = 0

    def shape(self, master: Tensor) -> torch.Size:
        """Return the whole weight's shape."""
        return master.shape

    def rows(self, master: Tensor) -> range:
        return range(len(master))

    def whole(self, master: Tensor, own: Tensor) -> Tensor:
        """Gather every process's part of a tensor that is sharded as `master` is."""
        return own


WHOLE = Sharding()


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """Return the learning rate at a step: a warm-up, a plateau, and then a decay."""
    rising = (step + 1) / (config.warmup_steps + 1)
    falling = (steps - step) / (config.decay_share * steps) if config.decay_share else 1.0
    if config.decay == "cosine" and falling < 1:
        falling = (1 - math.cos(math.pi * falling)) / 2
    return not_none(config.lr) * min(1.0, rising, falling)


def build_optimizers(
    config: OptimConfig, model: Any, masters: Weights, sharding: Sharding = WHOLE
) -> list[torch.optim.Optimizer]:
    """Return AdamW, and Muon if any weight is for it. `model` is a transformers config."""
    for_muon: dict[Tensor, int | None] = {}
    matrices = []
    vectors = []
    for name, weight in masters.items():
        if weight.ndim < 2:
            vectors.append(weight)
        elif config.kind == "muon" and _suits_muon(name):
            for_muon[weight] = head_rows(model, name) if config.per_head else None
        else:
            matrices.append(weight)
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, not_none(config.lr), (config.momentum, 0.99), fused=True)
    if not for_muon:
        return [adamw]
    return [adamw, Muon(for_muon, not_none(config.lr), config.momentum, config.weight_decay, sharding)]


def _suits_muon(name: str) -> bool:
    if is_in_encoder(name):
        return "embed" not in name
    return not any(part in name for part in _NOT_FOR_MUON)


class Muon(torch.optim.Optimizer):
    """The Muon optimiser, which orthogonalises each matrix's momentum.

    torch.optim.Muon refuses fused experts [experts, out, in], and this treats each as a matrix of its own.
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
                self._update(weights, group)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        shape = self._sharding.shape(weights[0])
        block = (group["rows"] or shape[-2], shape[-1])
        # A rank's rows of fused experts are whole matrices, so it needs no other rank's.
        sharding = WHOLE if len(shape) == 3 else self._sharding
        directions = torch.stack([sharding.whole(each, self._direction(each, group["momentum"])) for each in weights])
        if not directions.numel():
            return
        updates = _orthogonalize(directions.view(-1, *block)).reshape(directions.shape)
        for weight, update in zip(weights, updates, strict=True):
            rows = sharding.rows(weight)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update[rows.start : rows.stop], alpha=-group["lr"] * 0.2 * max(block) ** 0.5)

    def _direction(self, weight: Any, momentum: float) -> Tensor:
        if not self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        average = self.state[weight]["momentum"].lerp_(weight.grad, 1 - momentum)
        nesterov: Tensor = weight.grad.lerp(average, momentum)
        return nesterov


def _batches(weights: list[Tensor], sharding: Sharding) -> Iterator[list[Tensor]]:
    """Batch small weights of one shape, since each alone would be all overhead."""
    for shape in dict.fromkeys(map(sharding.shape, weights)):
        alike = [weight for weight in weights if sharding.shape(weight) == shape]
        size = max(1, (1 << 20) // shape.numel())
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
