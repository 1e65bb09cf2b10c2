"""The fused decoder: the forward pass of Llama-like models, over the nodes of a token tree."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ninefold.rl.models.forward import experts
from ninefold.rl.models.forward.low_rank import adapted_linear
from ninefold.rl.models.forward.trees import Tree
from ninefold.rl.models.hardware import needs_padding
from ninefold.rl.models.kernels.layers import rms_norm, rotate, swiglu
from ninefold.rl.models.packing import MicroBatch
from ninefold.rl.models.qat import input_quantizer
from ninefold.rl.models.vision.config import is_in_encoder
from ninefold.rl.models.vision.encoder import PictureEncoder

LayerWeights = dict[str, Tensor]
"""One layer's weights, by their names within it, less any `.weight`."""
Layer = Callable[[LayerWeights, Tensor], tuple[Tensor, list[Tensor]]]
"""Takes a layer's weights and hidden states. Returns new hidden states, and the chosen experts if it has any."""
STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""Rotary embeddings that depend on a token's position alone, and not on the sequence's length."""


def missing_common_feature(config: Any) -> str | None:
    """Name something that a config needs and no fused decoder has."""
    if getattr(config, "hidden_act", "silu") != "silu":
        return f"the {config.hidden_act} activation"
    return None


def missing_feature(config: Any) -> str | None:
    """Name something that a config needs and `Decoder` lacks."""
    rope = config.rope_parameters
    if rope["rope_type"] not in STATIC_ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        return "this kind of rotary embeddings"
    return missing_common_feature(config)


def head_dim(config: Any) -> int:
    """Return the size of one attention head."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def sliding_windows(config: Any) -> list[int | None]:
    """Return each layer's attention window. A model ignores the setting unless its config class declares it."""
    declared = hasattr(type(config), "sliding_window")
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [config.sliding_window if declared and kind == "sliding_attention" else None for kind in layer_types]


def layer_weights(weights: Mapping[str, Tensor]) -> dict[int, LayerWeights]:
    """Group weights by layer. Those outside the layers are left out."""
    layers: dict[int, LayerWeights] = defaultdict(dict)
    for name, weight in weights.items():
        match = re.fullmatch(r"model\.layers\.(\d+)\.(.*?)(\.weight)?", name)
        if match:
            layers[int(match[1])][match[2]] = weight
    return layers


def project(x: Tensor, layer: LayerWeights, name: str) -> Tensor:
    """Apply a layer's linear module of that name."""
    return adapted_linear(x, layer[name], layer.get(f"{name}.bias"), layer, name)


class Decoder:
    """A pre-norm transformer with RoPE, grouped-query attention, and SwiGLU MLPs or experts. It owns no weights."""

    def __init__(
        self,
        model: Any,
        quantize: bool,
        device: torch.device,
        encoder: PictureEncoder,
        recompute: bool = False,
        router: str | None = None,
    ) -> None:
        """`model` is the transformers model on the meta device, and `router` comes from its family."""
        self._config = model.config
        self._epsilon = self._config.rms_norm_eps
        self._encoder = encoder
        self._router = router
        self._quantize_input = input_quantizer(quantize)
        # In a model that has experts, they alone are quantised.
        self._quantize_mlp_input = input_quantizer(quantize and router is None)
        self._layers: dict[int, LayerWeights] = {}
        self.logit_scale = 1 / getattr(self._config, "logits_scaling", 1.0)
        # A bound method here would be a reference cycle, which would keep a dropped policy's weights alive.
        self.call_layer: Callable[[int, Layer, Tensor], Any] = partial(_call_layer, self._layers, recompute)
        """Calls layer `index` with its weights. The sharded learner puts its own here, which gathers them."""
        self.mix_experts = experts.mix
        """Runs a layer's routed experts. With expert parallelism, the learner puts its exchange here."""
        self._prepare(model, device)

    def _prepare(self, model: Any, device: torch.device) -> None:
        config = self._config
        self._rotary = type(model.model.rotary_emb)(config).to(device)
        self._head_dim = head_dim(config)
        self._qkv_heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self._attention_scale = getattr(config, "attention_multiplier", self._head_dim**-0.5)
        self._residual_scale = getattr(config, "residual_multiplier", 1.0)
        self._windows = sliding_windows(config)

    @staticmethod
    def block_of(name: str) -> str:
        """Return the block that a weight belongs to. Projections of one input form one block, for one matmul."""
        if is_in_encoder(name):
            return name
        name = re.sub(r"\.[qkv]_proj\.", ".qkv_proj.", name)
        return re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", name)

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        """Run on these blocks of weights, without copying them."""
        self._weights = weights
        self._embeddings = weights["model.embed_tokens.weight"]
        self._final_norm = weights["model.norm.weight"]
        self._head = weights.get("lm_head.weight", self._embeddings)
        self._layers.clear()
        self._layers.update(layer_weights(weights))

    def features(self, batch: MicroBatch) -> Tensor:
        """Return the last hidden state before each trained token."""
        return self.run(batch, batch.predictors)[0]

    def logits(self, features: Tensor) -> Tensor:
        """Apply the LM head. The caller multiplies by `logit_scale`."""
        module = "model.embed_tokens" if self._head is self._embeddings else "lm_head"
        return adapted_linear(features, self._head, None, self._weights, module)

    def run(self, tree: Tree, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the last hidden states of the nodes `at`, and for each MoE layer the experts that its nodes used.

        Those are all the nodes, except that a micro-batch's last layer may run its MLP on `at` alone.
        """
        # A CPU is slow to fill a gradient as large as the table, and a GPU is not.
        sparse = self._embeddings.is_leaf and self._embeddings.is_cpu
        embedded = nn.functional.embedding(tree.tokens, self._embeddings, sparse=sparse)
        hidden, routes = self._run_layers(tree, self._encoder.place(embedded, tree.pictures), at)
        return self._norm(hidden, self._final_norm), routes

    def _run_layers(self, tree: Tree, hidden: Tensor, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        hidden = hidden * getattr(self._config, "embedding_multiplier", 1.0)
        rope = self._rope(tree.positions)
        routes: list[Tensor] = []
        count = self._config.num_hidden_layers
        kept = at if _skips_unread_nodes(tree, hidden, at) else None
        for index in range(count):
            layer = partial(self._layer, tree, index, rope, len(routes), kept if index == count - 1 else None)
            hidden, chosen = self.call_layer(index, layer, hidden)
            routes += chosen
        return hidden.index_select(0, at) if kept is None else hidden, routes

    def _layer(
        self,
        tree: Tree,
        index: int,
        rope: tuple[Tensor, Tensor],
        moe_index: int,
        kept: Tensor | None,
        layer: LayerWeights,
        hidden: Tensor,
    ) -> tuple[Tensor, list[Tensor]]:
        """`moe_index` counts the layers with experts before this one. Only the `kept` nodes go on after attention."""
        attended = self._attention(self._norm(hidden, layer["input_layernorm"]), layer, tree, index, rope)
        routes = tree.routes
        if kept is not None:
            hidden = hidden.index_select(0, kept)
            attended = attended.index_select(0, kept)
            routes = None if routes is None else routes.index_select(0, kept)
        hidden = hidden.add(project(attended, layer, "self_attn.o_proj"), alpha=self._residual_scale)
        x = self._norm(hidden, layer["post_attention_layernorm"])
        if self._router in layer:
            mixed, chosen = self._moe(x, layer, routes, moe_index)
            return hidden.add(mixed, alpha=self._residual_scale), [chosen]
        return hidden.add(self._mlp(x, layer), alpha=self._residual_scale), []

    def _attention(self, x: Tensor, layer: LayerWeights, tree: Tree, index: int, rope: tuple[Tensor, Tensor]) -> Tensor:
        qkv = project(x, layer, "self_attn.qkv_proj").unflatten(1, (-1, self._head_dim))
        query, key, value = qkv.split(self._qkv_heads, 1)
        if "self_attn.q_norm" in layer:
            query = self._norm(query, layer["self_attn.q_norm"])
            key = self._norm(key, layer["self_attn.k_norm"])
        window = self._windows[index]
        mixed = tree.attend(index, rotate(query, *rope), rotate(key, *rope), value, self._attention_scale, window)
        return mixed.flatten(1)

    def _mlp(self, x: Tensor, layer: LayerWeights) -> Tensor:
        inner = swiglu(project(self._quantize_mlp_input(x), layer, "mlp.gate_up_proj"))
        return project(self._quantize_mlp_input(inner), layer, "mlp.down_proj")

    def _moe(self, x: Tensor, layer: LayerWeights, routes: Tensor | None, moe_index: int) -> tuple[Tensor, Tensor]:
        assert self._router
        top_k = self._config.num_experts_per_tok
        normalize = getattr(self._config, "norm_topk_prob", True)
        replayed = None if routes is None else routes.split(top_k, 1)[moe_index]
        chosen, weights = experts.route(project(x, layer, self._router), top_k, normalize, replayed)
        block = self._router.rpartition(".")[0]
        gate_up = layer[f"{block}.experts.gate_up_proj"]
        down = layer[f"{block}.experts.down_proj"]
        return self.mix_experts(x, chosen, weights, gate_up, down, self._quantize_input), chosen

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight, self._epsilon)

    def _rope(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines as `rotate` takes them."""
        cos, sin = self._rotary(positions.float(), positions[None])
        first, second = sin[0].chunk(2, -1)
        return cos[0].contiguous(), torch.cat([-first, second], -1)


def _skips_unread_nodes(tree: Tree, hidden: Tensor, at: Tensor) -> bool:
    """Whether the last layer's MLP runs only on the nodes `at`. The engine needs every node's experts."""
    has_any_shape = not needs_padding(hidden.device, hidden.dtype)
    return isinstance(tree, MicroBatch) and has_any_shape and len(at) < len(hidden)


def _call_layer(weights: Mapping[int, LayerWeights], recompute: bool, index: int, layer: Layer, hidden: Tensor) -> Any:
    if recompute and torch.is_grad_enabled():
        return checkpoint(layer, weights[index], hidden, use_reentrant=False)
    return layer(weights[index], hidden)
