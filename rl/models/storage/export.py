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
from transformers.utils import CONFIG_NAME

from ninefold.core import formats
from ninefold.core.settings import setting
from ninefold.rl.models.families.registry import MODEL_FAMILIES, family_of
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.qat import quantize_weight, quantized_weights
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import load_model, save_model, use_usual_modes
from ninefold.rl.models.storage.declarations import (
    FORMAT,
    QUANTIZATION,
    compressed_tensors_config,
    mx_formats,
    older_keys,
)
from ninefold.rl.models.storage.generation import config_eos, write_generation_config
from ninefold.rl.models.vision.pretrained import WHOLE
from ninefold.rl.mx import pack_mxfp4

_WEIGHTS = shutil.ignore_patterns("*.safetensors", "*.index.json")
_log = logging.getLogger(__name__)


@dataclass
class ExportConfig:
    """How the final model is written for serving, and where it is published."""

    format: str = setting("dequantized", choices=("dequantized", "mxfp4"))
    """How quantised weights are stored. `dequantized` holds their MXFP4 values as ordinary weights, which is safe on
    any server. `mxfp4` packs them in 4 bits, which vLLM and SGLang run rightly only in some cases (see export.md).

    A model family that cannot be packed is always dequantised.
    """
    push_to_hub: str | None = None
    """The Hugging Face repository, as OWNER/NAME, that a finished run uploads its export to. With null, none."""
    private: bool = True
    """Whether that repository must be private. A new one is made so, and a public one is refused."""


def export_dtype(spec: PolicySpec, *, packed: bool) -> torch.dtype:
    """Return the dtype of an export's weights, other than those that are `packed`.

    RL's updates are mostly smaller than a step of bf16, so a model that ran in fp32 stays in it.
    Packed weights need bf16 beside them, which is what compressed-tensors unpacks them to.
    """
    return torch.bfloat16 if packed or spec.precision == "bf16" else torch.float32


def can_pack(config: Any) -> bool:
    """Whether a model of this kind can be exported in MXFP4's own format."""
    return family_of(config).packed_modules is not None and not hasattr(config, WHOLE)


def will_pack(spec: PolicySpec, config: ExportConfig) -> bool:
    """Whether a model that runs as `spec` says is exported in MXFP4's own format."""
    return spec.quantize and config.format == "mxfp4" and can_pack(spec.config)


def export(
    checkpoint: Path,
    folder: Path,
    *,
    quantized: bool,
    packed: bool,
    dtype: torch.dtype = torch.bfloat16,
    weights_only: bool = False,
) -> None:
    """Write a checkpoint's export. Codes and scales come from the fp32 masters through the training quantiser.

    With `quantized`, the weights that QAT covers are rounded. With `packed` too, they are stored in 4 bits.
    `weights_only` declares that activations are not to be rounded.
    """
    config = json.loads((checkpoint / CONFIG_NAME).read_text())
    config |= {"dtype": str(dtype).removeprefix("torch."), FORMAT: formats.EXPORT.version, **older_keys(config)}
    config.pop(QUANTIZATION, None)
    if "text_config" in config:
        config["text_config"] |= older_keys(config["text_config"])
    if quantized:
        config[QUANTIZATION] = mx_formats(weights_only=weights_only)

    folder.mkdir(parents=True)
    packable = {name: family.packed_modules for name, family in MODEL_FAMILIES.items() if family.packed_modules}
    targets = packable.get(config["model_type"])
    if quantized and packed and targets:
        _write_packed(checkpoint, folder, targets)
        config["quantization_config"] = compressed_tensors_config(targets, weights_only=weights_only)
    else:
        if quantized and packed:
            _log.warning("Only %s can be packed, so this export is dequantised.", ", ".join(packable))
        _write_dequantized(checkpoint, folder, quantized, dtype)
    shutil.copytree(checkpoint, folder, ignore=_WEIGHTS, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2))
    use_usual_modes(folder)


def describe_decoding(folder: Path, base: StartingModel) -> None:
    """Write an export's sampling defaults and end tokens. A checkpoint that an earlier version saved has lost them."""
    write_generation_config(folder, base.config, base.renderer, base.sampling)
    config = json.loads((folder / CONFIG_NAME).read_text())
    config["eos_token_id"] = config_eos(config.get("eos_token_id"), base.renderer)
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2))


def describe_efforts(folder: Path, prompt: str, efforts: Mapping[str, str]) -> None:
    """Write efforts.json: each effort's message, and the system prompt that is `prompt` and then that message."""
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
    save_model(model.to(dtype), folder)
