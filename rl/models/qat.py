"""Where the quantiser applies in a transformers model: routed experts, or the MLPs of a model that has none."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ninefold.core.errors import InputError
from ninefold.rl.mx import BLOCK, fake_quantize


def quantized_weights(model: nn.Module) -> dict[str, bool]:
    """The parameters that are stored in MXFP4, each with whether it is transposed, as [..., inputs, outputs]."""
    found = {}
    for prefix, target in _targets(model).items():
        for path, module in target.named_modules(prefix=prefix):
            transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter.ndim > 1 and not name.endswith("bias"):
                    if parameter.shape[-2 if transposed else -1] % BLOCK:
                        raise InputError(f"quant: the width of {name} is not a multiple of {BLOCK}; set quant=none")
                    found[name] = transposed
    return found


def rounded(weight: Tensor, transposed: bool) -> Tensor:
    """Blocks run along the inputs."""
    return fake_quantize(weight.mT.contiguous(), "mxfp4").mT if transposed else fake_quantize(weight, "mxfp4")


def quantize_activations(model: nn.Module) -> None:
    """Round the input of every product with an MXFP4 weight to MXFP8."""
    for name, module in _targets(model).items():
        if name.endswith(".experts"):
            module.forward = functools.partial(_experts_forward, module)
        for linear in module.modules():
            if isinstance(linear, nn.Linear | Conv1D):
                linear.register_forward_pre_hook(lambda _, inputs: (fake_quantize(inputs[0], "mxfp8"),))


def _targets(model: nn.Module) -> dict[str, Any]:
    modules = dict(model.named_modules())
    experts = {name: module for name, module in modules.items() if name.endswith(".experts")}
    if not all(map(_are_ordinary, experts.values())):
        raise InputError("quant: this model's experts are of a kind that cannot be quantised; set quant=none")
    targets = experts or {name: module for name, module in modules.items() if name.endswith(".mlp")}
    if not targets:
        raise InputError("quant: the model has no routed experts and no MLPs to quantise; set quant=none")
    return targets


def _are_ordinary(experts: nn.Module) -> bool:
    weights = {name.removesuffix("_bias") for name, _ in experts.named_parameters()}
    return weights == {"gate_up_proj", "down_proj"} and hasattr(experts, "is_transposed")


def _experts_forward(self: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """hidden [tokens, width]; chosen and weights [tokens, experts per token]."""

    def product(inputs: Tensor, name: str, expert: int) -> Tensor:
        weight, bias = getattr(self, name)[expert], getattr(self, f"{name}_bias", None)
        outputs = fake_quantize(inputs, "mxfp8") @ (weight if self.is_transposed else weight.T)
        return outputs if bias is None else outputs + bias[expert]

    out = torch.zeros_like(hidden)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        inner = self._apply_gate(product(hidden[tokens], "gate_up_proj", expert))
        out = out.index_add(0, tokens, (product(inner, "down_proj", expert) * weights[tokens, ranks, None]).to(out))
    return out
