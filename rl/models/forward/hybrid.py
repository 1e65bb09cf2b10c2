"""The fused decoder for hybrids, which mix Kimi Delta Attention (KDA) with latent attention (MLA)."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ninefold.rl.models.forward.decoder import Decoder, LayerWeights, project
from ninefold.rl.models.forward.trees import HybridTree
from ninefold.rl.models.k3.configuration import KDA
from ninefold.rl.models.k3.mla import LATENT_EPSILON
from ninefold.rl.models.k3.routing import route
from ninefold.rl.models.kernels.delta_gates import DeltaGates
from ninefold.rl.models.kernels.layers import rms_norm, swiglu


class HybridDecoder(Decoder, ABC):
    """What the hybrids have in common. Each family's file supplies its gates and its experts."""

    _glu = staticmethod(swiglu)
    _bounded_decay = False

    def _prepare(self, model: Any, device: torch.device) -> None:
        self._layer_types = self._config.layer_types
        self._delta_head_dim = self._config.linear_head_dim
        self._delta_epsilon = self._epsilon

    def _run_layers(self, tree: Any, hidden: Tensor, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        routes: list[Tensor] = []
        for index in range(self._config.num_hidden_layers):
            hidden = hidden + self._layer_output(tree, index, hidden, routes)
        return hidden.index_select(0, at), routes

    def _layer_output(self, tree: HybridTree, index: int, sources: Tensor, routes: list[Tensor]) -> Tensor:
        """Return what a layer adds to the residual stream, and append its chosen experts to `routes`."""
        output: Tensor
        output, chosen = self.call_layer(index, partial(self._hybrid_layer, tree, index, len(routes)), sources)
        routes.extend(chosen)
        return output

    def _hybrid_layer(
        self, tree: HybridTree, index: int, moe_index: int, layer: LayerWeights, sources: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        x = self._layer_input(sources, layer)
        attention = self._delta_attention if self._layer_types[index] == KDA else self._latent_attention
        attended = attention(self._norm(x, layer["input_layernorm"]), layer, tree, index)
        x = self._norm(self._mlp_input(sources, x, attended, layer, index), layer["post_attention_layernorm"])
        if self._router not in layer:
            return attended + self._dense(x, layer, "mlp"), []
        chosen, weights = self._route(x, layer, tree, index, moe_index)
        routed = self._run_experts(x, layer, chosen, weights)
        return attended + routed + self._dense(x, layer, "mlp.shared_experts"), [chosen]

    def _delta_attention(self, x: Tensor, layer: LayerWeights, tree: HybridTree, index: int) -> Tensor:
        qkv = tree.convolve(index, project(x, layer, "self_attn.qkv_proj"), layer["self_attn.conv1d"])
        z = project(project(x, layer, "self_attn.forget_gate.f_a_proj"), layer, "self_attn.forget_gate.f_b_proj")
        gate = self._delta_gate(x, layer)
        gates = DeltaGates(
            decay_logits=z,
            beta_logits=project(x, layer, "self_attn.b_proj"),
            decay_bias=layer["self_attn.forget_gate.dt_bias"],
            log_scale=layer["self_attn.forget_gate.A_log"].flatten(),
            bounded=self._bounded_decay,
        )
        out = tree.recur(index, qkv.unflatten(1, (3, -1, self._delta_head_dim)), gates)
        out = rms_norm(out, layer["self_attn.o_norm"], self._delta_epsilon).flatten(1)
        return project(out * gate.sigmoid(), layer, "self_attn.o_proj")

    def _latent_attention(self, x: Tensor, layer: LayerWeights, tree: HybridTree, index: int) -> Tensor:
        heads = self._config.num_attention_heads
        rank = self._config.kv_lora_rank
        if self._config.q_lora_rank:
            query = rms_norm(project(x, layer, "self_attn.q_a_proj"), layer["self_attn.q_a_layernorm"], LATENT_EPSILON)
            query = project(query, layer, "self_attn.q_b_proj")
        else:
            query = project(x, layer, "self_attn.qkv_proj")
        compressed = project(x, layer, "self_attn.kv_a_proj_with_mqa")
        latent = rms_norm(compressed[:, :rank], layer["self_attn.kv_a_layernorm"], LATENT_EPSILON)
        shared_key = compressed[:, rank:]
        query = query.unflatten(1, (heads, -1))
        expand = layer["self_attn.kv_b_proj"].unflatten(0, (heads, -1))
        out = tree.attend_latent(index, query, latent, shared_key, expand, query.shape[-1] ** -0.5).flatten(1)
        return project(self._gate_latent_output(out, x, layer), layer, "self_attn.o_proj")

    def _dense(self, x: Tensor, layer: LayerWeights, name: str) -> Tensor:
        return project(self._glu(project(x, layer, f"{name}.gate_up_proj")), layer, f"{name}.down_proj")

    def _route(
        self, x: Tensor, layer: LayerWeights, tree: HybridTree, index: int, moe_index: int
    ) -> tuple[Tensor, Tensor]:
        assert self._router
        top_k = self._config.num_experts_per_tok
        replayed = None if tree.routes is None else tree.routes.split(top_k, 1)[moe_index]
        bias = layer[f"{self._router}.e_score_correction_bias"]
        chosen, weights, biased_scores = route(project(x, layer, self._router), bias, top_k, replayed)
        tree.record_router_scores(index, biased_scores, top_k)
        return chosen, weights

    def _layer_input(self, sources: Tensor, layer: LayerWeights) -> Tensor:
        """Return what a layer reads of the residual stream."""
        return sources

    def _mlp_input(self, sources: Tensor, x: Tensor, attended: Tensor, layer: LayerWeights, index: int) -> Tensor:
        """Return what a layer's MLP reads, where attention read `x` of `sources` and wrote `attended`."""
        return x + attended

    def _gate_latent_output(self, out: Tensor, x: Tensor, layer: LayerWeights) -> Tensor:
        """Apply latent attention's output gate, if the family has one."""
        return out

    @abstractmethod
    def _delta_gate(self, x: Tensor, layer: LayerWeights) -> Tensor:
        """Return KDA's output gate, before its sigmoid."""

    @abstractmethod
    def _run_experts(self, x: Tensor, layer: LayerWeights, chosen: Tensor, weights: Tensor) -> Tensor:
        """Return the routed experts' weighted sum."""
