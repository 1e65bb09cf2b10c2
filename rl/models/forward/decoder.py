"""The fast path: the forward pass of Llama-like models, over the nodes of a token tree."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ninefold.rl.models.forward import experts
from ninefold.rl.models.forward.trees import Tree
from ninefold.rl.models.kernels.layers import rms_norm, rotate, swiglu
from ninefold.rl.models.kernels.linear import linear
from ninefold.rl.models.packing import MicroBatch
from ninefold.rl.mx import fake_quantize

_HYBRIDS = ("k3_mini", "kimi_linear")
FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe", *_HYBRIDS)
_MOE_BLOCKS = {"mlp": "gate", "block_sparse_moe": "router"}
Layer = Callable[[dict[str, Tensor], Tensor], tuple[Tensor, list[Tensor]]]
"""Weights and hidden states, to new ones and the experts that were chosen, if it has any."""


def why_not_covered(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"it covers only {', '.join(FAMILIES)}"
    if getattr(config, "sliding_window", None):
        return "it has no sliding window"
    if getattr(config, "hidden_act", "silu") != "silu":
        return f"it has no {config.hidden_act} activation"
    if config.model_type == "kimi_linear" and (config.q_lora_rank or config.n_group > 1 or not config.norm_topk_prob):
        return "it has no low-rank queries, groups of experts or unnormalised routing"
    if is_hybrid(config):
        return None
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "linear", "llama3", "yarn") or rope.get("partial_rotary_factor", 1) != 1:
        return "it lacks this kind of rotary positions"
    return None


def is_hybrid(config: Any) -> bool:
    return config.model_type in _HYBRIDS


def has_experts(config: Any) -> bool:
    return hasattr(config, "num_experts_per_tok")


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def layer_weights(weights: Mapping[str, Tensor]) -> dict[int, dict[str, Tensor]]:
    layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in weights.items():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(.*?)(\.weight)?", name):
            layers[int(match[1])][match[2]] = weight
    return layers


class Decoder:
    def __init__(self, skeleton: Any, quantize: bool, device: torch.device, recompute: bool = False) -> None:
        """`skeleton` is the transformers model on the meta device."""
        self._config = config = skeleton.config
        self._rounded: experts.Elementwise = (lambda x: fake_quantize(x, "mxfp8")) if quantize else (lambda x: x)
        self._recompute, self.logit_scale = recompute, 1 / getattr(config, "logits_scaling", 1.0)
        self.through: Callable[[int, Layer, Tensor], Any] = self._through
        """Gives a layer its weights. The sharded learner puts its own here, which gathers them."""
        self._prepare(skeleton, device)

    def _prepare(self, skeleton: Any, device: torch.device) -> None:
        self._rotary, self._width = type(skeleton.model.rotary_emb)(self._config).to(device), head_width(self._config)

    @staticmethod
    def block_of(name: str) -> str:
        """Projections of one input are one product."""
        return re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", re.sub(r"\.[qkv]_proj\.", ".qkv_proj.", name))

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        self._embeddings, self._final_norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        self._head = weights.get("lm_head.weight", self._embeddings)
        self._outer, self._layers = weights, layer_weights(weights)

    def features(self, batch: MicroBatch) -> Tensor:
        return self.run(batch, batch.predictors)[0]

    def logits(self, features: Tensor) -> Tensor:
        return linear(features, self._head)

    def run(self, tree: Tree, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The last hidden states [len(at), width], and for each MoE layer the experts that every node used."""
        embedded = nn.functional.embedding(tree.tokens, self._embeddings, sparse=self._embeddings.is_leaf)
        hidden, routes = self._stack(tree, embedded, at)
        return self._norm(hidden, self._final_norm), routes

    def _stack(self, tree: Tree, hidden: Tensor, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        config = self._config
        hidden = hidden * getattr(config, "embedding_multiplier", 1.0)
        angles, routes = self._angles(tree.positions), list[Tensor]()
        for index in range(config.num_hidden_layers):
            hidden, chosen = self.through(index, partial(self._layer, tree, index, angles, len(routes)), hidden)
            routes += chosen
        return hidden.index_select(0, at), routes

    def _through(self, index: int, layer: Layer, hidden: Tensor) -> Any:
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(layer, self._layers[index], hidden, use_reentrant=False)
        return layer(self._layers[index], hidden)

    def _layer(
        self, tree: Tree, index: int, angles: tuple[Tensor, Tensor], moe: int, layer: dict[str, Tensor], hidden: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """`moe` counts the layers with experts before this one."""
        residual = getattr(self._config, "residual_multiplier", 1.0)
        attended = self._attention(self._norm(hidden, layer["input_layernorm"]), layer, tree, index, angles)
        hidden = hidden.add(attended, alpha=residual)
        mixed, chosen = self._feed_forward(self._norm(hidden, layer["post_attention_layernorm"]), layer, tree, moe)
        return hidden.add(mixed, alpha=residual), chosen

    def _attention(
        self, x: Tensor, layer: dict[str, Tensor], tree: Tree, index: int, angles: tuple[Tensor, Tensor]
    ) -> Tensor:
        config = self._config
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        query, key, value = project(x, layer, "self_attn.qkv_proj").unflatten(1, (-1, self._width)).split(heads, 1)
        if "self_attn.q_norm" in layer:
            query, key = self._norm(query, layer["self_attn.q_norm"]), self._norm(key, layer["self_attn.k_norm"])
        scale = getattr(config, "attention_multiplier", self._width**-0.5)
        mixed = tree.attend(index, rotate(query, *angles), rotate(key, *angles), value, scale)
        return project(mixed.flatten(1), layer, "self_attn.o_proj")

    def _feed_forward(self, x: Tensor, layer: dict[str, Tensor], tree: Tree, moe: int) -> tuple[Tensor, list[Tensor]]:
        for block, router in _MOE_BLOCKS.items():
            if f"{block}.{router}" in layer:
                count, normalize = self._config.num_experts_per_tok, getattr(self._config, "norm_topk_prob", True)
                replayed = None if tree.routes is None else tree.routes.split(count, 1)[moe]
                chosen, weights = experts.route(project(x, layer, f"{block}.{router}"), count, normalize, replayed)
                gate_up, down = layer[f"{block}.experts.gate_up_proj"], layer[f"{block}.experts.down_proj"]
                return experts.mix(x, chosen, weights, gate_up, down, self._rounded), [chosen]
        # In a model that has experts, they alone are quantised.
        rounded = self._rounded if not has_experts(self._config) else (lambda x: x)
        return project(rounded(swiglu(project(rounded(x), layer, "mlp.gate_up_proj"))), layer, "mlp.down_proj"), []

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight, self._config.rms_norm_eps)

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (part[0] for part in self._rotary(positions.float(), positions[None]))
        first, second = sin.chunk(2, -1)
        return cos.contiguous(), torch.cat([-first, second], -1)


def project(x: Tensor, layer: dict[str, Tensor], name: str) -> Tensor:
    return linear(x, layer[name], layer.get(f"{name}.bias"))
