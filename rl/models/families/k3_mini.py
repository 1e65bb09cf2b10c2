"""`k3_mini`: a hybrid with attention residuals, gated attention and experts in a latent space."""

from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ninefold.rl.models.families.base import ModelFamily
from ninefold.rl.models.families.layouts import HybridLayout
from ninefold.rl.models.forward.decoder import LayerWeights, missing_common_feature, project
from ninefold.rl.models.forward.hybrid import HybridDecoder
from ninefold.rl.models.k3 import residuals
from ninefold.rl.models.k3.configuration import K3MiniConfig
from ninefold.rl.models.k3.modeling import K3MiniForCausalLM
from ninefold.rl.models.kernels.layers import situ_glu

# Ninefold reads `k3_mini` with its own copy of the code. Saved folders carry another, for everyone else.
AutoConfig.register(K3MiniConfig.model_type, K3MiniConfig)
AutoModelForCausalLM.register(K3MiniConfig, K3MiniForCausalLM)
K3MiniConfig.register_for_auto_class()
K3MiniForCausalLM.register_for_auto_class("AutoModelForCausalLM")


class K3MiniDecoder(HybridDecoder):
    """The fused twin of `ninefold.rl.models.k3`."""

    _glu = staticmethod(situ_glu)
    _bounded_decay = True

    def _run_layers(self, tree: Any, hidden: Tensor, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        config = self._config
        routes: list[Tensor] = []

        def layer_output(index: int, sources: Tensor) -> Tensor:
            return self._layer_output(tree, index, sources, routes)

        sources = residuals.through_blocks(hidden, config.num_hidden_layers, config.layers_per_block, layer_output)
        query = self._weights["model.residual_query"]
        gain = self._weights.get("model.residual_gain")
        return residuals.mix(sources.index_select(1, at), query, gain, self._epsilon), routes

    def _layer_input(self, sources: Tensor, layer: LayerWeights) -> Tensor:
        return residuals.mix(sources, layer["residual_query"], layer.get("residual_gain"), self._epsilon)

    def _mlp_input(self, sources: Tensor, x: Tensor, attended: Tensor, layer: LayerWeights, index: int) -> Tensor:
        if self._config.residual_mixes == 1:
            return x + attended
        sources = residuals.with_written(sources, attended, index, self._config.layers_per_block)
        return residuals.mix(sources, layer["mlp_residual_query"], layer["mlp_residual_gain"], self._epsilon)

    def _delta_gate(self, x: Tensor, layer: LayerWeights) -> Tensor:
        return project(x, layer, "self_attn.g_proj")

    def _gate_latent_output(self, out: Tensor, x: Tensor, layer: LayerWeights) -> Tensor:
        return out * project(x, layer, "self_attn.g_proj").sigmoid()

    def _run_experts(self, x: Tensor, layer: LayerWeights, chosen: Tensor, weights: Tensor) -> Tensor:
        latent = project(x, layer, "mlp.to_latent")
        gate_up = layer["mlp.experts.gate_up_proj"]
        down = layer["mlp.experts.down_proj"]
        mixed = self.mix_experts(latent, chosen, weights, gate_up, down, self._quantize_input, situ_glu)
        return project(self._norm(mixed, layer["mlp.latent_norm"]), layer, "mlp.from_latent")


K3_MINI = ModelFamily(K3MiniConfig.model_type, K3MiniDecoder, missing_common_feature, HybridLayout, router="mlp.gate")
