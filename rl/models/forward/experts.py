"""A mixture of gated experts: choosing them, and running them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ninefold.rl.models.hardware import pad_rows
from ninefold.rl.models.kernels import routing
from ninefold.rl.models.kernels.layers import swiglu
from ninefold.rl.models.kernels.linear import linear

Activation = Callable[[Tensor], Tensor]
_FEW_TOKENS = 256
"""Up to this many, a GPU takes about as long to read a weight as to multiply by it."""


def is_routed_expert(name: str) -> bool:
    """Whether a weight of a fused decoder is a layer's routed experts, stacked."""
    return name.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def expert_count(weights: Mapping[str, Tensor]) -> int:
    """Return how many routed experts a layer has, given a model's weights. It is 0 for a dense model."""
    return next((len(weight) for name, weight in weights.items() if is_routed_expert(name)), 0)


def route(logits: Tensor, top_k: int, normalize: bool, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights, both [tokens, top_k]. Replay fixes the choice, not the weights."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    chosen = routing.top_k(logits, top_k) if replayed is None else replayed
    if normalize:
        return chosen, logits.gather(1, chosen).softmax(-1)
    return chosen, logits.softmax(-1).gather(1, chosen)


def mix(
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    quantize_input: Activation,
    glu: Activation = swiglu,
) -> Tensor:
    """Return the weighted sum of each token's chosen experts.

    `hidden` is [tokens, hidden], `gate_up` [experts, 2 * inner, hidden], and `down` [experts, hidden, inner].
    """
    run = _best_form(chosen, gate_up, down)
    return run(quantize_input(hidden), chosen, weights, gate_up, down, lambda x: quantize_input(glu(x)))


def run_sorted(rows: Tensor, counts: list[int], gate_up: Tensor, down: Tensor, activate: Activation) -> Tensor:
    """Run each expert on its own rows, which are sorted by expert. `counts` says how many each has."""
    if not len(rows):
        return rows
    if not routing.can_group(gate_up, down):
        return _each_expert(rows, counts, gate_up, down, activate)
    ends = torch.tensor(counts, device=rows.device).cumsum(0, dtype=torch.int32)
    return routing.grouped_linear(activate(routing.grouped_linear(rows, gate_up, ends)), down, ends)


def _best_form(chosen: Tensor, gate_up: Tensor, down: Tensor) -> Callable[..., Tensor]:
    can_group = routing.can_group(gate_up, down)
    if can_group and routing.groups_without_sync(down):
        return _grouped_experts
    if 2 * chosen.shape[1] >= len(down) or _may_be_decoding_on_gpu(chosen):
        return _every_expert
    return _grouped_experts if can_group else _chosen_experts


def _may_be_decoding_on_gpu(chosen: Tensor) -> bool:
    """A decoding step must not wait for the host, since it runs in a CUDA graph."""
    if chosen.is_cpu or torch.is_grad_enabled():
        return False
    return len(chosen) <= _FEW_TOKENS or (chosen.is_cuda and torch.cuda.is_current_stream_capturing())


def _grouped_experts(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activate: Activation
) -> Tensor:
    """Sort the tokens by expert, and run all experts in two grouped matmuls."""
    rows = routing.ExpertRows(chosen, len(down))
    inner = activate(rows.linear(rows.spread(hidden), gate_up))
    return rows.combine(rows.linear(inner, down), weights)


def _every_expert(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activate: Activation
) -> Tensor:
    """Run all experts, and weight the unchosen by zero: two large matmuls beat many small ones."""
    gates = hidden.new_zeros(len(hidden), len(down)).scatter(1, chosen, weights.to(hidden))
    inner = activate(linear(hidden, gate_up.flatten(0, 1)).unflatten(1, (len(down), -1)))
    return (inner * gates.unsqueeze(-1)).flatten(1) @ down.mT.flatten(0, 1)


def _chosen_experts(
    hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activate: Activation
) -> Tensor:
    """Sort the tokens by expert, and run each expert on its own."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=len(down)).tolist()
    outputs = _each_expert(hidden.index_select(0, order // chosen.shape[1]), counts, gate_up, down, activate)
    by_token = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (by_token * weights.to(hidden).unsqueeze(-1)).sum(1)


def _each_expert(rows: Tensor, counts: list[int], gate_up: Tensor, down: Tensor, activate: Activation) -> Tensor:
    outputs = []
    for inputs, own_gate_up, own_down in zip(rows.split(counts), gate_up.unbind(), down.unbind(), strict=True):
        count = len(inputs)
        if count:
            outputs.append(linear(activate(linear(pad_rows(inputs), own_gate_up)), own_down)[:count])
    return torch.cat(outputs)
