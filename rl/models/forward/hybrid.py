"""The fast path for models that mix KDA and latent attention: `k3_mini`, and transformers' `kimi_linear`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ninefold.rl.models.forward import experts
from ninefold.rl.models.forward.decoder import Decoder, project
from ninefold.rl.models.forward.trees import HybridTree
from ninefold.rl.models.k3.configuration import KDA, K3MiniConfig
from ninefold.rl.models.k3.kda import log_decay
from ninefold.rl.models.k3.mla import LATENT_EPSILON
from ninefold.rl.models.k3.residuals import mix, through_blocks
from ninefold.rl.models.k3.routing import route
from ninefold.rl.models.kernels.layers import rms_norm, situ_glu, swiglu


class HybridDecoder(Decoder):
    def _prepare(self, skeleton: Any, device: torch.device) -> None:
        self._k3, self._kinds = isinstance(self._config, K3MiniConfig), self._config.layer_types
        self._glu = situ_glu if self._k3 else swiglu

    def _stack(self, tree: Any, hidden: Tensor, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        config, routes = self._config, list[Tensor]()

        def write(index: int, sources: Tensor) -> Tensor:
            written: Tensor
            written, chosen = self.through(index, partial(self._write, tree, index, len(routes)), sources)
            routes.extend(chosen)
            return written

        if self._k3:
            sources = through_blocks(hidden, config.num_hidden_layers, config.layers_per_block, write)
            return mix(sources.index_select(1, at), self._outer["model.residual_query"], config.rms_norm_eps), routes
        for index in range(config.num_hidden_layers):
            hidden = hidden + write(index, hidden)
        return hidden.index_select(0, at), routes

    def _write(
        self, tree: HybridTree, index: int, moe: int, layer: dict[str, Tensor], sources: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        x = mix(sources, layer["residual_query"], self._config.rms_norm_eps) if self._k3 else sources
        attention = self._delta_attention if self._kinds[index] == KDA else self._latent_attention
        attended = attention(self._norm(x, layer["input_layernorm"]), layer, tree, index)
        x = self._norm(x + attended, layer["post_attention_layernorm"])
        if "mlp.gate" not in layer:
            return attended + self._dense(x, layer, "mlp"), []
        routed, chosen = self._routed(x, layer, tree, index, moe)
        return attended + routed + self._dense(x, layer, "mlp.shared_experts"), [chosen]

    def _delta_attention(self, x: Tensor, layer: dict[str, Tensor], tree: HybridTree, index: int) -> Tensor:
        width, epsilon = self._config.linear_head_dim, self._config.rms_norm_eps
        qkv = tree.convolve(index, project(x, layer, "self_attn.qkv_proj"), layer["self_attn.conv1d"])
        z = project(project(x, layer, "self_attn.forget_gate.f_a_proj"), layer, "self_attn.forget_gate.f_b_proj")
        bias, log_scale = layer["self_attn.forget_gate.dt_bias"], layer["self_attn.forget_gate.A_log"]
        if self._k3:
            g, gate = log_decay(z, bias, log_scale), project(x, layer, "self_attn.g_proj")
        else:
            z = z.to(torch.promote_types(z.dtype, torch.float32)) + bias
            g = -log_scale.view(-1, 1).exp() * nn.functional.softplus(z).unflatten(1, (-1, width))
            # It also divides its queries by the root of the width, which the norm undoes in all but its epsilon.
            gate, epsilon = (
                project(project(x, layer, "self_attn.g_a_proj"), layer, "self_attn.g_b_proj"),
                epsilon * width,
            )
        beta = project(x, layer, "self_attn.b_proj").sigmoid()
        out = tree.recur(index, qkv.unflatten(1, (3, -1, width)), g, beta, self._k3)
        return project(
            rms_norm(out, layer["self_attn.o_norm"], epsilon).flatten(1) * gate.sigmoid(), layer, "self_attn.o_proj"
        )

    def _latent_attention(self, x: Tensor, layer: dict[str, Tensor], tree: HybridTree, index: int) -> Tensor:
        heads, rank = self._config.num_attention_heads, self._config.kv_lora_rank
        query, latent = project(x, layer, "self_attn.qkv_proj"), project(x, layer, "self_attn.kv_a_proj_with_mqa")
        latent, shared = rms_norm(latent[:, :rank], layer["self_attn.kv_a_layernorm"], LATENT_EPSILON), latent[:, rank:]
        query, expand = query.unflatten(1, (heads, -1)), layer["self_attn.kv_b_proj"].unflatten(0, (heads, -1))
        out = tree.attend_latent(index, query, latent, shared, expand, query.shape[-1] ** -0.5).flatten(1)
        return project(
            out * project(x, layer, "self_attn.g_proj").sigmoid() if self._k3 else out, layer, "self_attn.o_proj"
        )

    def _dense(self, x: Tensor, layer: dict[str, Tensor], name: str) -> Tensor:
        return project(self._glu(project(x, layer, f"{name}.gate_up_proj")), layer, f"{name}.down_proj")

    def _routed(
        self, x: Tensor, layer: dict[str, Tensor], tree: HybridTree, index: int, moe: int
    ) -> tuple[Tensor, Tensor]:
        count = self._config.num_experts_per_tok
        replayed = None if tree.routes is None else tree.routes.split(count, 1)[moe]
        logits, bias = project(x, layer, "mlp.gate"), layer["mlp.gate.e_score_correction_bias"]
        chosen, weights, biased = route(logits, bias, count, replayed)
        tree.note_scores(index, biased, count)
        matrices = layer["mlp.experts.gate_up_proj"], layer["mlp.experts.down_proj"]
        if not self._k3:
            weights = weights * self._config.routed_scaling_factor
            return experts.mix(x, chosen, weights, *matrices, self._rounded), chosen
        mixed = experts.mix(project(x, layer, "mlp.to_latent"), chosen, weights, *matrices, self._rounded, situ_glu)
        return project(self._norm(mixed, layer["mlp.latent_norm"]), layer, "mlp.from_latent"), chosen
