"""Where the quantiser applies in a transformers model: routed experts, or the MLPs of a model that has none."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ninefold.errors import InputError
from ninefold.rl.mx import BLOCK, fake_quantize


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
    for name, module in _targets(model).items():
        if name.endswith(".experts"):
            module.forward = functools.partial(_experts_forward, module)
        for linear in module.modules():
            if isinstance(linear, nn.Linear):
                linear.register_forward_pre_hook(lambda _, inputs: (fake_quantize(inputs[0], "mxfp8"),))


def _targets(model: nn.Module) -> dict[str, Any]:
    modules = dict(model.named_modules())
    experts = {name: module for name, module in modules.items() if name.endswith(".experts")}
    if not all(map(_are_ordinary, experts.values())):
        raise InputError("quant: this model's experts are of a kind that cannot be quantised; set quant=none")
    targets = experts or {name: m for name, m in modules.items() if name.endswith(".mlp") and hasattr(m, "down_proj")}
    if not targets:
        raise InputError("quant: the model has no routed experts and no MLPs to quantise; set quant=none")
    return targets


def _are_ordinary(experts: nn.Module) -> bool:
    weights = {name for name, _ in experts.named_parameters()}
    return weights == {"gate_up_proj", "down_proj"} and getattr(experts, "is_transposed", None) is False


def _experts_forward(self: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """hidden [tokens, width]; chosen and weights [tokens, experts per token]."""
    rounded, out = fake_quantize(hidden, "mxfp8"), torch.zeros_like(hidden)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        inner = fake_quantize(self._apply_gate(rounded[tokens] @ self.gate_up_proj[expert].T), "mxfp8")
        out = out.index_add(0, tokens, (inner @ self.down_proj[expert].T * weights[tokens, ranks, None]).to(out))
    return out
