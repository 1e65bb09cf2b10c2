"""A checkpoint rewritten for serving, with the weights that QAT quantised stored as it saw them."""

import json
import logging
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ninefold.core import formats
from ninefold.core.settings import setting
from ninefold.rl.models.families.registry import MODEL_FAMILIES, family_of
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.qat import quantize_weight, quantized_weights
from ninefold.rl.models.storage.checkpoint import load_model
from ninefold.rl.mx import BLOCK, pack_mxfp4

_log = logging.getLogger(__name__)


@dataclass
class ExportConfig:
    """How the final model is written for serving."""

    format: str = setting("mxfp4", choices=("mxfp4", "dequantized"))
    """How quantised weights are stored: `mxfp4` packs them in 4 bits, and `dequantized` holds the same values in bf16.

    A model family that cannot be packed is always dequantised.
    """


def export_dtype(spec: PolicySpec) -> torch.dtype:
    """Return the dtype that a model's export is stored in.

    RL's updates are mostly smaller than a step of bf16, so a model that ran in fp32 stays in it.
    MXFP4 is served beside bf16, which is what compressed-tensors unpacks it to.
    """
    return torch.bfloat16 if spec.quantize or spec.precision == "bf16" else torch.float32


def can_pack(config: Any) -> bool:
    """Whether a model of this kind can be exported in MXFP4's own format."""
    return family_of(config).packed_modules is not None


def export(
    checkpoint: Path, folder: Path, *, quantized: bool, packed: bool, dtype: torch.dtype = torch.bfloat16
) -> None:
    """Write a checkpoint's export. Codes and scales come from the fp32 masters through the training quantiser.

    With `quantized`, the weights that QAT covers are rounded. With `packed` too, they are stored in 4 bits.
    """
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"dtype": str(dtype).removeprefix("torch."), "ninefold_format": formats.EXPORT.version}
    packable = {name: family.packed_modules for name, family in MODEL_FAMILIES.items() if family.packed_modules}
    targets = packable.get(config["model_type"])
    if quantized and packed and targets:
        _write_packed(checkpoint, folder, targets)
        config["quantization_config"] = _compressed_tensors_config(targets)
    else:
        if quantized and packed:
            _log.warning("Only %s can be packed, so this export is dequantised.", ", ".join(packable))
        _write_dequantized(checkpoint, folder, quantized, dtype)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def describe_efforts(folder: Path, prompt: str, efforts: Mapping[str, str]) -> None:
    """Write efforts.json: each effort's message, and a system prompt that ends in it.

    `prompt` is a system prompt that the model was trained under.
    """
    system_prompts = {effort: "\n\n".join(filter(None, [prompt, message])) for effort, message in efforts.items()}
    record = formats.EXPORT.stamped({"messages": dict(efforts), "system_prompts": system_prompts})
    (folder / "efforts.json").write_text(json.dumps(record, indent=2))


def _write_packed(checkpoint: Path, folder: Path, targets: str) -> None:
    shards = sorted(checkpoint.glob("*.safetensors"))
    index: dict[str, str] = {}
    for shard in shards:
        tensors = {}
        for name, tensor in load_file(shard).items():
            if name.endswith(".weight") and re.match(targets, name.removesuffix(".weight")):
                tensors[f"{name}_packed"], tensors[f"{name}_scale"] = pack_mxfp4(tensor)
            else:
                tensors[name] = tensor.to(torch.bfloat16)
        save_file(tensors, folder / shard.name, metadata={"format": "pt"})
        index |= dict.fromkeys(tensors, shard.name)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _write_dequantized(checkpoint: Path, folder: Path, quantized: bool, dtype: torch.dtype) -> None:
    model = load_model(checkpoint)
    if quantized:
        for name, transposed in quantized_weights(model).items():
            weight = model.get_parameter(name)
            weight.data = quantize_weight(weight.data, transposed).contiguous()
    model.to(dtype).save_pretrained(folder)


def _compressed_tensors_config(targets: str) -> dict[str, Any]:
    """Describe the packing for compressed-tensors. As in K3's own checkpoint, the activation format is not recorded."""
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "group",
        "group_size": BLOCK,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.uint8",
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": [f"re:{targets}"], "weights": weights, "input_activations": None}},
        "ignore": ["lm_head"],
    }
