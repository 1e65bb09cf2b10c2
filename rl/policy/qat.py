"""Where the quantiser applies: routed experts, or the MLPs of a model that has none."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ninefold.errors import InputError
from ninefold.rl.mx import BLOCK, fake_quantize
from ninefold.rl.policy.hardware import padded

EXPERTS = "ninefold_experts"


def quantized_weights(model: nn.Module) -> set[str]:
    """The names of the parameters that are stored in MXFP4."""
    names = set()
    for prefix, module in _targets(model).items():
        for name, parameter in module.named_parameters(prefix):
            if parameter.ndim > 1:
                if parameter.shape[-1] % BLOCK:
                    raise InputError(f"quant: the width of {name} is not a multiple of {BLOCK}; set quant=none")
                names.add(name)
    return names


def quantize_activations(model: nn.Module) -> None:
    """Round the input of every product with an MXFP4 weight to MXFP8."""
    for module in _targets(model).values():
        if hasattr(module, "gate_up_proj"):
            module.quantizes_inputs = True
        else:
            # One rounding at the MLP's door serves both its gate and its up projection.
            for entry in (module, module.down_proj):
                entry.register_forward_pre_hook(lambda _, inputs: (fake_quantize(inputs[0], "mxfp8"),))


def _targets(model: nn.Module) -> dict[str, Any]:
    modules = dict(model.named_modules())
    experts = {name: module for name, module in modules.items() if name.endswith(".experts")}
    targets = experts or {name: m for name, m in modules.items() if name.endswith(".mlp") and hasattr(m, "down_proj")}
    if not targets:
        raise InputError("quant: the model has no routed experts and no MLPs to quantise; set quant=none")
    return targets


def _experts_forward(self: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """hidden [tokens, width]; chosen and weights [tokens, experts per token]."""
    few_experts = 2 * chosen.shape[1] >= self.num_experts
    return (_every_expert if few_experts else _chosen_experts)(self, _round(self, hidden), chosen, weights.to(hidden))


def _round(experts: Any, values: Tensor) -> Tensor:
    return fake_quantize(values, "mxfp8") if getattr(experts, "quantizes_inputs", False) else values


def _every_expert(self: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Two large products, with unchosen experts weighted by zero, beat many small ones when most are chosen anyway."""
    gates = weights.new_zeros(len(hidden), self.num_experts).scatter(1, chosen, weights)
    gate_up = nn.functional.linear(hidden, self.gate_up_proj.flatten(0, 1)).unflatten(1, (self.num_experts, -1))
    inner = _round(self, self._apply_gate(gate_up)) * gates.unsqueeze(-1)
    return inner.flatten(1) @ self.down_proj.mT.flatten(0, 1)


def _chosen_experts(self: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=self.num_experts).tolist()
    routed = hidden.index_select(0, order // chosen.shape[1]).split(counts)
    outputs = []
    for inputs, gate_up, down in zip(routed, self.gate_up_proj.unbind(), self.down_proj.unbind(), strict=True):
        if count := len(inputs):
            inner = self._apply_gate(nn.functional.pad(inputs, (0, 0, 0, padded(count) - count)) @ gate_up.T)
            outputs.append((_round(self, inner) @ down.T)[:count])
    unsorted = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (unsorted * weights.unsqueeze(-1)).sum(1)


ALL_EXPERTS_FUNCTIONS.register(EXPERTS, _experts_forward)
