"""A registry entry: everything that differs between one model family and another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ninefold.rl.models.families.layouts import AttentionLayout, GroupedQueryLayout
from ninefold.rl.models.forward.decoder import Decoder, missing_feature

DENSE_MLP = r".*\.mlp\.(gate|up|down)_proj$"
"""The `packed_modules` of a model with Llama's MLPs."""


@dataclass(frozen=True)
class ModelFamily:
    """One `model_type` of transformers. The defaults describe a family that has no entry."""

    model_type: str
    decoder: type[Decoder] | None = None
    """The fused forward pass. With None, transformers' own runs."""
    missing_feature: Callable[[Any], str | None] = missing_feature
    """Given a config, names something that it needs and `decoder` lacks."""
    attention: type[AttentionLayout] = GroupedQueryLayout
    """How the heads lie in the weights, and what the engine caches."""
    router: str | None = None
    """The router's name within a layer that has experts. Its experts lie beside it."""
    packed_modules: str | None = None
    """A pattern for the modules that an MXFP4 export packs, by their names on disk. With None, it is dequantised."""
