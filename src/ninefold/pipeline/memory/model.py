"""A model's sizes, read from the shapes of its weights. They are counts of numbers, and not of bytes."""

import re
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from torch import Size

from ninefold.rl.models import qat
from ninefold.rl.models.forward.experts import expert_count, is_routed_expert
from ninefold.rl.models.policy import meta_model, saved_tensors
from ninefold.rl.models.vision.config import is_in_encoder

_LAYER = re.compile(r"\.(\d+)\.")
_SHARES_INPUT = re.compile(r"\.(k|v|up)_proj\.")
_QUERY_OR_KEY = re.compile(r"\.([qk])_proj\.")
_ROUTER = re.compile(r"\.(gate|router)\.")


@dataclass(frozen=True)
class Counts:
    """A count of weights, for the layers and for the rest."""

    in_layers: int
    outside_layers: int
    """The embeddings and the LM head, which Muon leaves to AdamW, and any encoder of pictures."""

    @property
    def total(self) -> int:
        return self.in_layers + self.outside_layers


@dataclass(frozen=True)
class ModelSizes:
    """What decides how much memory a model takes."""

    weights: Counts
    adapter: Counts
    """The factors of a LoRA adapter of rank 1."""
    adapter_in_experts: int
    quantized: int
    """The weights that QAT rounds."""
    largest_layer: int
    largest_in_layers: int
    """The largest one weight of any layer. A layer's experts are stacked in one."""
    largest_matrix: int
    """The same, without the experts."""
    experts: int
    """How many routed experts a layer has."""
    layer_experts: int
    """Their weights."""
    routed_width: int
    """What one token sends to its experts in a layer."""
    hidden: int
    vocabulary: int
    cached_width: int
    """The keys and values of one token in all layers, as transformers' own cache holds them."""
    matmul_widths: tuple[int, ...]
    """For each layer, the inputs and outputs of its matmuls for one token, which is what a backward pass needs."""

    @property
    def head(self) -> int:
        return self.hidden * self.vocabulary


def model_sizes(config: Any, quantize: bool) -> ModelSizes:
    """Measure the model that a transformers config describes. `quantize` says that it is trained with QAT."""
    model = meta_model(config)
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    weights: Counter[int | None] = Counter()
    adapter: Counter[int | None] = Counter()
    widths: Counter[int] = Counter()
    largest = 0
    largest_matrix = 0
    routed: Counter[int] = Counter()
    routed_width = 0
    cached = 0
    in_experts = 0
    tensors = saved_tensors(model)
    for name, weight in tensors.items():
        match = _LAYER.search(name)
        layer = int(match[1]) if match and not is_in_encoder(name) else None
        weights[layer] += weight.numel()
        is_matmul = weight.ndim == 2 or (weight.ndim == 3 and ".experts." in name)
        if is_matmul and not _ROUTER.search(name) and not is_in_encoder(name):
            factors = weight.shape[:-2].numel() * sum(weight.shape[-2:])
            adapter[layer] += factors
            in_experts += factors if weight.ndim == 3 else 0
        if layer is not None:
            largest = max(largest, weight.numel())
            if is_routed_expert(name):
                routed[layer] += weight.numel()
            else:
                largest_matrix = max(largest_matrix, weight.numel())
            if name.endswith(".experts.down_proj"):
                routed_width = getattr(config, "num_experts_per_tok", 1) * weight.shape[1]
            widths[layer] += _width(config, name, weight.shape, tensors.keys()) if is_matmul else 0
            cached += len(weight) if name.endswith((".k_proj.weight", ".v_proj.weight")) else 0
    return ModelSizes(
        weights=_counts(weights),
        adapter=_counts(adapter),
        adapter_in_experts=in_experts,
        quantized=sum(tensors[name].numel() for name in qat.quantized_weights(model)) if quantize else 0,
        largest_layer=max((weights[layer] for layer in widths), default=0),
        largest_in_layers=largest,
        largest_matrix=largest_matrix,
        experts=expert_count(tensors),
        layer_experts=max(routed.values(), default=0),
        routed_width=routed_width,
        hidden=hidden,
        vocabulary=vocabulary,
        cached_width=cached or 2 * hidden * len(widths),
        matmul_widths=tuple(widths.values()) or (hidden,),
    )


def _counts(by_layer: Counter[int | None]) -> Counts:
    return Counts(by_layer.total() - by_layer[None], by_layer[None])


def _width(config: Any, name: str, shape: Size, names: Set[str]) -> int:
    """Count the numbers that go into and come out of one weight for a token, and of any norm after it."""
    outputs, inputs = shape[-2:]
    if len(shape) == 3:
        experts = shape[0]
        chosen = int(getattr(config, "num_experts_per_tok", experts))
        # Where a token chooses most of the experts, it is run through them all.
        return (experts if 2 * chosen >= experts else chosen) * (inputs + outputs)
    norm = _QUERY_OR_KEY.sub(r".\1_norm.", name)
    is_normed = norm != name and norm in names
    return (2 * outputs if is_normed else outputs) + (0 if _SHARES_INPUT.search(name) else inputs)
