"""A checkpoint rewritten for serving: bf16, with the weights that QAT quantised stored as it saw them."""

import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ninefold.rl.mx import BLOCK, fake_quantize, pack_mxfp4
from ninefold.rl.policy.model import MOE_FAMILIES
from ninefold.settings import setting

FORMAT = 1
_log = logging.getLogger(__name__)
# Module names on disk, which for fused experts are not those in memory.
_EXPERTS = r".*\.(experts\.\d+\.(gate|up|down)_proj|block_sparse_moe\.(input|output)_linear)$"
_MLPS = r".*\.mlp\.(gate|up|down)_proj$"


@dataclass
class ExportConfig:
    format: str = setting("mxfp4", among=("mxfp4", "dequantized"))


def export(checkpoint: Path, folder: Path, *, quantized: bool, packed: bool) -> None:
    """Codes and scales come from the fp32 masters through the training quantiser; nothing recomputes them."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"))
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16", "ninefold_format": FORMAT}
    targets = _EXPERTS if config["model_type"] in MOE_FAMILIES else _MLPS
    if quantized and packed and config["model_type"] == "granitemoe":
        # transformers would skip the packed tensors of its fused experts, and leave them random.
        _log.warning("transformers cannot read packed GraniteMoE experts, so the export is dequantised.")
        packed = False
    shards = sorted(checkpoint.glob("*.safetensors"))
    index: dict[str, str] = {}
    for shard in shards:
        tensors = {}
        for name, tensor in load_file(shard).items():
            if not (quantized and re.match(targets, name.removesuffix(".weight"))):
                tensors[name] = tensor.to(torch.bfloat16)
            elif packed:
                tensors[f"{name}_packed"], tensors[f"{name}_scale"] = pack_mxfp4(tensor)
            else:
                tensors[name] = fake_quantize(tensor, "mxfp4").to(torch.bfloat16)
        save_file(tensors, folder / shard.name, metadata={"format": "pt"})
        index |= dict.fromkeys(tensors, shard.name)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    if quantized and packed:
        config["quantization_config"] = _compressed_tensors_config(targets)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _compressed_tensors_config(targets: str) -> dict[str, Any]:
    """As in K3's own checkpoint, the activation format is not recorded."""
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
