"""What an export's config.json tells other programs: its quantisation, and its shape in transformers 4's keys."""

from collections.abc import Mapping
from typing import Any

from ninefold.rl.models.families.base import DENSE_MLP
from ninefold.rl.mx import BLOCK

QUANTIZATION = "ninefold_quantization"
"""The key that records what a quantised model was trained and scored with, however its weights are stored."""
FORMAT = "ninefold_format"


def mx_formats(*, weights_only: bool) -> dict[str, str]:
    """Return what a quantised model has under `QUANTIZATION`."""
    return {"weights": "mxfp4", "activations": "none" if weights_only else "mxfp8"}


def declares_weights_only(config: Any) -> bool:
    """Whether a transformers config says that its model was quantised with its activations left unrounded."""
    return bool(getattr(config, QUANTIZATION, None) == mx_formats(weights_only=True))


def describe_quantization(*, weights_only: bool) -> str:
    """Say in words how a quantised model runs."""
    return f"MXFP4 weights and {'unrounded' if weights_only else 'MXFP8'} activations"


def compressed_tensors_config(packed_modules: str, *, weights_only: bool) -> dict[str, Any]:
    """Declare MXFP4 weights with MXFP8 activations, or for a dense model that is `weights_only`, with none.

    Where experts declare none, vLLM may round them to 4 bits, and has no flag against it. MXFP8 is much nearer.
    """
    blocks = {
        "type": "float",
        "strategy": "group",
        "group_size": BLOCK,
        "symmetric": True,
        "scale_dtype": "torch.uint8",
    }
    targets = [f"re:{packed_modules}"]
    ignored = ["lm_head"]
    # SGLang refuses a model unless each linear layer is listed, under its fused name too. It is left to refuse a
    # MoE, since SGLang 1.0 would skip Qwen3-MoE's packed experts and serve the rest with no error.
    if packed_modules == DENSE_MLP:
        targets.append(r"re:.*\.mlp\.gate_up_proj$")
        ignored.append(r"re:.*\.self_attn\..*")
    activations = blocks | {"num_bits": 8, "dynamic": True}
    group = {
        "targets": targets,
        "weights": blocks | {"num_bits": 4, "dynamic": False},
        "input_activations": None if weights_only and packed_modules == DENSE_MLP else activations,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }


def older_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings that transformers 5 has renamed, under their old keys. Version 4 would take defaults for them."""
    keys = {}
    if config["model_type"] == "qwen3_moe" and "num_local_experts" in config:
        keys["num_experts"] = config["num_local_experts"]
    rope = config.get("rope_parameters") or {}
    if "full_attention" in rope:
        if config["model_type"].startswith("gemma3"):
            keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if config["model_type"] == "gpt_neox":
        keys |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    if rope.get("rope_type", "default") != "default":
        scaling = {key: value for key, value in rope.items() if key not in keys}
        keys["rope_scaling"] = scaling
    return keys
