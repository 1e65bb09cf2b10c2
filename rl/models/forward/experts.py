"""A mixture of gated experts: choosing them, and running them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ninefold.rl.models.hardware import padded
from ninefold.rl.models.kernels.layers import swiglu
from ninefold.rl.models.kernels.linear import linear

Elementwise = Callable[[Tensor], Tensor]


def route(logits: Tensor, count: int, normalize: bool, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both [tokens, count]. Replay fixes the choice, not the weights."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    chosen = logits.topk(count).indices if replayed is None else replayed
    return chosen, logits.gather(1, chosen).softmax(-1) if normalize else logits.softmax(-1).gather(1, chosen)


def mix(
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    rounded: Elementwise,
    glu: Elementwise = swiglu,
) -> Tensor:
    """hidden [tokens, width]; gate_up [experts, 2 * inner, width]; down [experts, width, inner]."""
    most_are_chosen = 2 * chosen.shape[1] >= len(down)
    run = _every_expert if most_are_chosen else _chosen_experts
    return run(rounded(hidden), chosen, weights.to(hidden), gate_up, down, lambda x: rounded(glu(x)))


def _every_expert(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activate: Elementwise
) -> Tensor:
    """Two large products, with unchosen experts weighted by zero, beat many small ones."""
    gates = weights.new_zeros(len(hidden), len(down)).scatter(1, chosen, weights)
    inner = activate(linear(hidden, gate_up.flatten(0, 1)).unflatten(1, (len(down), -1)))
    return (inner * gates.unsqueeze(-1)).flatten(1) @ down.mT.flatten(0, 1)


def _chosen_experts(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activate: Elementwise
) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=len(down)).tolist()
    routed = hidden.index_select(0, order // chosen.shape[1]).split(counts)
    outputs = []
    for inputs, first, second in zip(routed, gate_up.unbind(), down.unbind(), strict=True):
        if count := len(inputs):
            inner = activate(linear(nn.functional.pad(inputs, (0, 0, 0, padded(count) - count)), first))
            outputs.append(linear(inner, second)[:count])
    unsorted = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (unsorted * weights.unsqueeze(-1)).sum(1)
