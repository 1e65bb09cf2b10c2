"""Master weights on disk, as ordinary transformers folders."""

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig, GenerationConfig

from ninefold.core.errors import InputError
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.policy import BUILDING, Weights, meta_model, saved_tensors


def load_model(location: str | Path) -> Any:
    """In fp32. An MXFP4 export is unpacked."""
    packed = getattr(AutoConfig.from_pretrained(location), "quantization_config", None)
    options = {"quantization_config": CompressedTensorsConfig(dequantize=True)} if packed else {}
    with BUILDING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            location, dtype=torch.float32, output_loading_info=True, **options
        )
    model, report = loaded
    if report["missing_keys"]:
        raise InputError(f"model: {location} has no weights for {min(report['missing_keys'])}")
    return model


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight.detach().float() for name, weight in saved_tensors(model).items()}


def load_weights(location: str | Path) -> dict[str, torch.Tensor]:
    return weights_of(load_model(location))


def save_checkpoint(folder: Path, config: Any, weights: Weights, renderer: Renderer) -> None:
    model = meta_model(config, dtype=torch.float32)
    model.load_state_dict({name: value.cpu() for name, value in weights.items()}, strict=False, assign=True)
    model.tie_weights()
    model.generation_config = GenerationConfig(
        eos_token_id=sorted(renderer.stop_ids), pad_token_id=renderer.end_of_turn
    )
    model.save_pretrained(folder)
    renderer.tokenizer.save_pretrained(folder)
