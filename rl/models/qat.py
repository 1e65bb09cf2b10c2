"""Where quantisation-aware training applies in a transformers model: routed experts, or MLPs if it has none."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ninefold.core.errors import InputError
from ninefold.rl.models.kernels import routing
from ninefold.rl.models.vision.config import is_in_encoder
from ninefold.rl.mx import BLOCK, fake_quantize, move_off_ties


def quantized_weights(model: nn.Module) -> dict[str, bool]:
    """Return the parameters that are stored in MXFP4, each with whether it is transposed, as [..., inputs, outputs]."""
    found = {}
    for prefix, target in _quantized_modules(model).items():
        for path, module in target.named_modules(prefix=prefix):
            transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter.ndim < 2 or name.endswith("bias"):
                    continue
                if parameter.shape[-2 if transposed else -1] % BLOCK:
                    raise InputError(f"quant: the width of {name} is not a multiple of {BLOCK}; set quant=none")
                found[name] = transposed
    return found


def quantize_weight(weight: Tensor, transposed: bool) -> Tensor:
    """Round a weight to MXFP4, in blocks along its inputs."""
    if transposed:
        return fake_quantize(weight.mT.contiguous(), "mxfp4").mT
    return fake_quantize(weight, "mxfp4")


def move_weight_off_ties(weight: Tensor, transposed: bool) -> Tensor:
    """Apply `move_off_ties` to a weight, in the blocks that `quantize_weight` rounds it in."""
    return move_off_ties(weight.mT).mT.contiguous() if transposed else move_off_ties(weight)


def input_quantizer(quantize: bool) -> Callable[[Tensor], Tensor]:
    """Return a function that rounds a matmul's input to MXFP8, or that leaves it alone."""
    if quantize:
        return lambda x: fake_quantize(x, "mxfp8")
    return lambda x: x


def quantize_activations(model: nn.Module) -> None:
    """Make a transformers model round the input of every matmul with an MXFP4 weight to MXFP8."""
    for name, module in _quantized_modules(model).items():
        if name.endswith(".experts"):
            # A strong reference would be a cycle, which would keep a dropped policy's weights alive.
            module.forward = functools.partial(_experts_forward, weakref.proxy(module))
        for linear in module.modules():
            if isinstance(linear, nn.Linear | Conv1D):
                linear.register_forward_pre_hook(lambda _, inputs: (fake_quantize(inputs[0], "mxfp8"),))


def _quantized_modules(model: nn.Module) -> dict[str, Any]:
    modules = {name: module for name, module in model.named_modules() if not is_in_encoder(name)}
    experts = {name: module for name, module in modules.items() if name.endswith(".experts")}
    if not all(map(_are_gated_and_fused, experts.values())):
        raise InputError("quant: this model's experts are of a kind that cannot be quantised; set quant=none")
    targets = experts or {name: module for name, module in modules.items() if name.endswith(".mlp")}
    if not targets:
        raise InputError("quant: the model has no routed experts and no MLPs to quantise; set quant=none")
    return targets


def _are_gated_and_fused(experts: nn.Module) -> bool:
    weights = {name.removesuffix("_bias") for name, _ in experts.named_parameters()}
    return weights == {"gate_up_proj", "down_proj"} and hasattr(experts, "is_transposed")


def _experts_forward(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`hidden` is [tokens, hidden size]. `chosen` and `weights` are [tokens, experts per token]."""
    if routing.can_group(module.gate_up_proj, module.down_proj):
        return _grouped_experts_forward(module, hidden, chosen, weights)

    def matmul(inputs: Tensor, name: str, expert: int) -> Tensor:
        weight = getattr(module, name)[expert]
        bias = getattr(module, f"{name}_bias", None)
        outputs = fake_quantize(inputs, "mxfp8") @ (weight if module.is_transposed else weight.T)
        return outputs if bias is None else outputs + bias[expert]

    out = torch.zeros_like(hidden)
    for expert in chosen.unique().tolist():
        tokens, slots = torch.where(chosen == expert)
        inner = module._apply_gate(matmul(hidden[tokens], "gate_up_proj", expert))
        weighted = matmul(inner, "down_proj", expert) * weights[tokens, slots, None]
        out = out.index_add(0, tokens, weighted.to(out))
    return out


def _grouped_experts_forward(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    rows = routing.ExpertRows(chosen, len(module.down_proj))

    def matmul(inputs: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        return rows.linear(inputs, weight.mT if module.is_transposed else weight, getattr(module, f"{name}_bias", None))

    inner = module._apply_gate(matmul(rows.spread(fake_quantize(hidden, "mxfp8")), "gate_up_proj"))
    return rows.combine(matmul(fake_quantize(inner, "mxfp8"), "down_proj"), weights)
