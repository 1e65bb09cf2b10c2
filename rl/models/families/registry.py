"""Finds the families in this folder, and looks them up."""

import importlib
import pkgutil
from typing import Any

from ninefold.rl.models import families
from ninefold.rl.models.families.base import ModelFamily
from ninefold.rl.models.families.layouts import AttentionLayout, LatentLayout


def discover() -> dict[str, ModelFamily]:
    """Import every module of the folder, and return the families that they hold, by `model_type`."""
    found = {}
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, ModelFamily):
                found[value.model_type] = value
    return found


MODEL_FAMILIES = discover()


def family_of(config: Any) -> ModelFamily:
    """Return the entry for a transformers config, or a default one if its family has none."""
    if config.model_type in MODEL_FAMILIES:
        return MODEL_FAMILIES[config.model_type]
    # Reading a setting that differs by layer raises an error, which `hasattr` would pass on.
    if "kv_lora_rank" in (config.per_layer_attributes or ()) or hasattr(config, "kv_lora_rank"):
        return ModelFamily(config.model_type, attention=LatentLayout)
    return ModelFamily(config.model_type)


def attention_layout(config: Any) -> AttentionLayout:
    """Return the head layout and cache layout of a model."""
    return family_of(config).attention(config)


def why_not_fused(config: Any) -> str | None:
    """Return why a model cannot run on a fused decoder, or None if it can."""
    family = family_of(config)
    if family.decoder is None:
        covered = sorted(name for name, other in MODEL_FAMILIES.items() if other.decoder)
        return f"it covers only {', '.join(covered)}"
    feature = family.missing_feature(config)
    return f"it lacks {feature}" if feature else None
