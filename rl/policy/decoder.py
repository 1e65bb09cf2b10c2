"""The fast path: the forward pass of Llama-like models, over the nodes of a token tree."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ninefold.rl.kernels.layers import rms_norm, rotate, swiglu
from ninefold.rl.kernels.linear import linear
from ninefold.rl.mx import fake_quantize
from ninefold.rl.policy import experts
from ninefold.rl.policy.packing import Pack

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe")
_MOE_BLOCKS = {"mlp": "gate", "block_sparse_moe": "router"}
Layer = Callable[[dict[str, Tensor], Tensor], tuple[Tensor, list[Tensor]]]
"""Weights and hidden states, to new ones and the experts that were chosen, if it has any."""


class Tree(Protocol):
    """The nodes of one forward pass: a learner's pack, or a step of the engine's cache."""

    tokens: Tensor
    positions: Tensor
    routes: Tensor | None
    """Experts to use in place of the router's choice, [nodes, layers * experts per token]."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each of query, key, value and the result is [nodes, heads, width]."""


def why_not_covered(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"it covers only {', '.join(FAMILIES)}"
    if getattr(config, "sliding_window", None):
        return "it has no sliding window"
    if config.hidden_act != "silu":
        return f"it has no {config.hidden_act} activation"
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "linear", "llama3", "yarn") or rope.get("partial_rotary_factor", 1) != 1:
        return "it lacks this kind of rotary positions"
    return None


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
        self._rotary = type(skeleton.model.rotary_emb)(config).to(device)
        self._rounded: experts.Rounding = (lambda x: fake_quantize(x, "mxfp8")) if quantize else (lambda x: x)
        self._width, self._recompute = head_width(config), recompute
        self.logit_scale = 1 / getattr(config, "logits_scaling", 1.0)

    @staticmethod
    def block_of(name: str) -> str:
        """Projections of one input are one product."""
        return re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", re.sub(r"\.[qkv]_proj\.", ".qkv_proj.", name))

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        self._embeddings, self._final_norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        self._head = weights.get("lm_head.weight", self._embeddings)
        self._layers = layer_weights(weights)

    def features(self, batch: Pack) -> Tensor:
        return self.run(batch, batch.predictors)[0]

    def logits(self, features: Tensor) -> Tensor:
        return linear(features, self._head)

    def run(self, tree: Tree, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The last hidden states [len(at), width], and for each MoE layer the experts that every node used."""
        config = self._config
        hidden = nn.functional.embedding(tree.tokens, self._embeddings, sparse=self._embeddings.is_leaf)
        hidden = hidden * getattr(config, "embedding_multiplier", 1.0)
        angles, routes = self._angles(tree.positions), list[Tensor]()
        for index in range(config.num_hidden_layers):
            hidden, chosen = self.through(index, partial(self._layer, tree, index, angles, len(routes)), hidden)
            routes += chosen
        return self._norm(hidden.index_select(0, at), self._final_norm), routes

    def through(self, index: int, layer: Layer, hidden: Tensor) -> Any:
        """Gives a layer its weights. The sharded learner gathers them here."""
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
        query, key, value = _linear(x, layer, "self_attn.qkv_proj").unflatten(1, (-1, self._width)).split(heads, 1)
        if "self_attn.q_norm" in layer:
            query, key = self._norm(query, layer["self_attn.q_norm"]), self._norm(key, layer["self_attn.k_norm"])
        scale = getattr(config, "attention_multiplier", self._width**-0.5)
        mixed = tree.attend(index, rotate(query, *angles), rotate(key, *angles), value, scale)
        return _linear(mixed.flatten(1), layer, "self_attn.o_proj")

    def _feed_forward(self, x: Tensor, layer: dict[str, Tensor], tree: Tree, moe: int) -> tuple[Tensor, list[Tensor]]:
        for block, router in _MOE_BLOCKS.items():
            if f"{block}.{router}" in layer:
                count, normalize = self._config.num_experts_per_tok, getattr(self._config, "norm_topk_prob", True)
                replayed = None if tree.routes is None else tree.routes.split(count, 1)[moe]
                chosen, weights = experts.route(_linear(x, layer, f"{block}.{router}"), count, normalize, replayed)
                gate_up, down = layer[f"{block}.experts.gate_up_proj"], layer[f"{block}.experts.down_proj"]
                return experts.mix(x, chosen, weights, gate_up, down, self._rounded), [chosen]
        # In a model that has experts, they alone are quantised.
        rounded = self._rounded if not has_experts(self._config) else (lambda x: x)
        return _linear(rounded(swiglu(_linear(rounded(x), layer, "mlp.gate_up_proj"))), layer, "mlp.down_proj"), []

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight, self._config.rms_norm_eps)

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (part[0] for part in self._rotary(positions.float(), positions[None]))
        first, second = sin.chunk(2, -1)
        return cos.contiguous(), torch.cat([-first, second], -1)


def _linear(x: Tensor, layer: dict[str, Tensor], name: str) -> Tensor:
    return linear(x, layer[name], layer.get(f"{name}.bias"))
