"""Kimi Linear: a hybrid with an ordinary residual stream."""

from typing import Any

import torch
from torch import Tensor

from ninefold.rl.models.families.base import ModelFamily
from ninefold.rl.models.families.layouts import HybridLayout
from ninefold.rl.models.forward.decoder import LayerWeights, missing_common_feature, project
from ninefold.rl.models.forward.hybrid import HybridDecoder


class KimiLinearDecoder(HybridDecoder):
    """The fused twin of transformers' `kimi_linear`."""

    def _prepare(self, model: Any, device: torch.device) -> None:
        super()._prepare(model, device)
        # transformers divides the queries by the root of their size, which the norm undoes in all but its epsilon.
        self._delta_epsilon = self._epsilon * self._delta_head_dim

    def _delta_gate(self, x: Tensor, layer: LayerWeights) -> Tensor:
        return project(project(x, layer, "self_attn.g_a_proj"), layer, "self_attn.g_b_proj")

    def _run_experts(self, x: Tensor, layer: LayerWeights, chosen: Tensor, weights: Tensor) -> Tensor:
        weights = weights * self._config.routed_scaling_factor
        gate_up = layer["mlp.experts.gate_up_proj"]
        down = layer["mlp.experts.down_proj"]
        return self.mix_experts(x, chosen, weights, gate_up, down, self._quantize_input)


def _missing_feature(config: Any) -> str | None:
    if config.n_group > 1:
        return "groups of experts"
    if not config.norm_topk_prob:
        return "unnormalised routing"
    return missing_common_feature(config)


KIMI_LINEAR = ModelFamily("kimi_linear", KimiLinearDecoder, _missing_feature, HybridLayout, router="mlp.gate")
