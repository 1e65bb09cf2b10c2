"""The general tier: transformers' own layers over a token tree, through its attention and experts interfaces.

The tree's nodes go in as one sequence, each with its own position, and attention is handed back to the tree.
That is right only if attention is all that mixes tokens, which `parity_check` tests.
"""

import copy
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ninefold.core.errors import RunError
from ninefold.rl.models import qat
from ninefold.rl.models.forward import experts
from ninefold.rl.models.forward.decoder import sliding_windows
from ninefold.rl.models.forward.hf_model import HFModel
from ninefold.rl.models.forward.trees import Tree
from ninefold.rl.models.packing import MicroBatch
from ninefold.rl.models.vision.encoder import PictureEncoder

_TREE_ATTENTION = "ninefold_tree"
_EXPERTS = "ninefold"
_QUANTIZED_EXPERTS = "ninefold_mxfp8"
_HARMLESS_ARGUMENTS = (
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
)
"""What models pass down to attention that has no bearing on its result."""
_FEATURE_NAMES = {"softcap": "soft-capping", "s_aux": "sinks", "position_bias": "a position bias"}


class UnsupportedAttention(RunError):
    """A model asked for attention that the tree does not implement."""


class _ForwardPass(NamedTuple):
    tree: Tree
    layers: Iterator[int]
    """Numbers the calls to attention."""
    windows: dict[int, int | None]
    """Each layer's, by the config."""


# Not every model hands its keyword arguments down to attention, so the tree goes this way.
_current_pass: ContextVar[_ForwardPass] = ContextVar("forward_pass")


class HFTreeModel(HFModel):
    """A transformers model that computes each shared prefix once, and can sample from the tree engine's KV cache."""

    def __init__(
        self, config: Any, quantize: bool, dtype: torch.dtype, device: torch.device, encoder: PictureEncoder
    ) -> None:
        super().__init__(config, False, dtype, device, encoder)
        model = self.model
        model.config._attn_implementation = _TREE_ATTENTION
        if _has_standard_experts(model):
            model.config._experts_implementation = _QUANTIZED_EXPERTS if quantize else _EXPERTS
        elif quantize:
            qat.quantize_activations(model)
        self._windows = dict(enumerate(sliding_windows(config)))
        # A head may scale or cap its logits, so it runs as the model's own forward pass with the layers taken out.
        self._head = copy.copy(model)
        self._head._modules = model._modules | {model.base_model_prefix: _NoLayers()}

    def features(self, batch: MicroBatch) -> Tensor:
        """Return the last hidden state before each trained token."""
        return self.run(batch, batch.predictors)[0]

    def logits(self, features: Tensor) -> Tensor:
        """Apply the LM head."""
        logits: Tensor = self._head(inputs_embeds=features[None]).logits[0]
        return logits

    def run(self, tree: Tree, at: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the last hidden states of the nodes `at`. The list of chosen experts is always empty."""
        inputs = {"input_ids": tree.tokens[None]}
        if tree.pictures:
            embedded = self.model.get_input_embeddings()(tree.tokens)
            inputs = {"inputs_embeds": self._encoder.place(embedded, tree.pictures)[None]}
        previous = _current_pass.set(_ForwardPass(tree, itertools.count(), self._windows))
        try:
            output = self.model.base_model(**inputs, position_ids=tree.positions[None], use_cache=False)
        finally:
            _current_pass.reset(previous)
        return output.last_hidden_state[0].index_select(0, at), []


class _NoLayers(nn.Module):
    """Stands in for a model's layers, and hands its `inputs_embeds` on as their output."""

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "_HiddenStates":
        return _HiddenStates(inputs_embeds)


class _HiddenStates(NamedTuple):
    """The output of `_NoLayers`. Whatever else a head asks of it, such as attentions or a cache, is None."""

    last_hidden_state: Tensor

    def __getattr__(self, name: str) -> None:
        return None


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes tensors as [1, heads, nodes, head_dim], and returns [1, nodes, heads, head_dim]."""
    tree, layers, windows = _current_pass.get()
    if attention_mask is not None:
        raise UnsupportedAttention("its attention has a mask or a bias of its own")
    if key.shape != value.shape or query.shape[2:] != key.shape[2:]:
        raise UnsupportedAttention("its queries, keys and values differ in size")
    layer = next(layers)
    # Most models name a layer's window here. The others put it only in masks, which are not built for a tree.
    window = options.pop("sliding_window", windows.get(layer))
    _check_options(options)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Some models leave their rotated queries and keys in fp32.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return tree.attend(layer, query, key, value, scale, window or None)[None], None


def _check_options(options: dict[str, Any]) -> None:
    """Refuse any argument that could change the result, including those that we have never heard of."""
    for name, option in options.items():
        if option is None or name in _HARMLESS_ARGUMENTS:
            continue
        if (name, option) in (("dropout", 0), ("is_causal", True)):
            continue
        raise UnsupportedAttention(f"its attention uses {_FEATURE_NAMES.get(name, f'the argument {name}')}")


def _has_standard_experts(model: nn.Module) -> bool:
    """Whether the model has experts, all laid out as `experts.mix` takes them. Others keep transformers' loop."""
    modules = dict(model.named_modules())
    found = {
        name: module for name, module in modules.items() if name.endswith(".experts") or hasattr(module, "has_gate")
    }
    for name, module in found.items():
        if not name.endswith(".experts") or not getattr(module, "has_gate", False):
            return False
        if module.has_bias or module.is_transposed or getattr(module, "has_post_expert_norm", False):
            return False
    return bool(found)


def _run_experts(quantize: bool, module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    gate_up = module.gate_up_proj
    quantize_input = qat.input_quantizer(quantize)
    mixed = experts.mix(
        hidden.to(gate_up), chosen, weights, gate_up, module.down_proj, quantize_input, module._apply_gate
    )
    return mixed.to(hidden)


AttentionInterface.register(_TREE_ATTENTION, _tree_attention)
ALL_EXPERTS_FUNCTIONS.register(_EXPERTS, partial(_run_experts, False))
ALL_EXPERTS_FUNCTIONS.register(_QUANTIZED_EXPERTS, partial(_run_experts, True))
