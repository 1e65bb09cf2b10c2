"""Master weights on disk, as ordinary transformers folders."""

import contextlib
import json
import re
import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, CompressedTensorsConfig, GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    convert_and_load_state_dict_in_model,
)
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ninefold.core.errors import InputError
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.policy import BUILD_LOCK, Weights, meta_model, saved_tensors
from ninefold.rl.models.storage.declarations import FORMAT, QUANTIZATION, mx_formats
from ninefold.rl.models.storage.generation import config_eos, write_generation_config
from ninefold.rl.models.storage.sharding import own_rows, row_range, scatter_rows
from ninefold.rl.models.storage.text_config import loading_options, read_config
from ninefold.rl.models.vision.pretrained import WHOLE, put_together, take_apart


def load_model(location: str | Path, mesh: DeviceMesh | None = None, *, whole_embeddings: bool = False) -> Any:
    """Load a transformers model in fp32. An MXFP4 export is unpacked, but only with no `mesh`.

    With a `mesh`, matrices are sharded by rows, and this rank reads only its own. `whole_embeddings` excepts the
    embeddings and the head. A pretrained vision-language model is always read whole.
    """
    if mesh is None or hasattr(read_config(location), WHOLE):
        model, missing = _load_whole(location)
    else:
        model, missing = _load_sharded(Path(location), mesh, whole_embeddings)
    if missing:
        raise InputError(f"model: {location} has no weights for {min(missing)}")
    return model


def is_packed(location: str | Path) -> bool:
    """Tell whether a folder's weights are stored quantised, as an MXFP4 export's are."""
    return bool(getattr(read_config(location), "quantization_config", None))


def weights_of(model: Any, mesh: DeviceMesh | None = None) -> dict[str, Tensor]:
    """Return a model's saved tensors in fp32. With a `mesh`, only this rank's rows of each."""
    return {name: own_rows(weight.detach(), mesh).float() for name, weight in saved_tensors(model).items()}


def load_weights(location: str | Path, mesh: DeviceMesh | None = None) -> dict[str, Tensor]:
    """Read a folder's weights in fp32. With a `mesh`, only this rank's rows of each."""
    if mesh is not None and is_packed(location):
        return scatter_rows(lambda: load_weights(location), mesh)
    return weights_of(load_model(location, mesh), mesh)


def save_checkpoint(
    folder: Path,
    config: Any,
    weights: Weights,
    renderer: Renderer,
    sampling: Mapping[str, Any] | None = None,
    *,
    quantized: bool = False,
    weights_only: bool = False,
) -> None:
    """Write a folder that plain transformers loads, with the tokenizer, the end tokens and the base's `sampling`.

    `quantized` records that the weights are QAT's masters, which are to be rounded when they run.
    `weights_only` adds that their activations are not.
    """
    model = meta_model(config, dtype=torch.float32)
    model.load_state_dict({name: value.cpu() for name, value in weights.items()}, strict=False, assign=True)
    # While another thread builds a model, transformers does not tie weights.
    with BUILD_LOCK:
        model.tie_weights()
    model.config.eos_token_id = config_eos(getattr(config, "eos_token_id", None), renderer)
    # What a base that was an export says of itself is not true of a model trained from it.
    for key in (FORMAT, QUANTIZATION):
        vars(model.config).pop(key, None)
    if quantized:
        setattr(model.config, QUANTIZATION, mx_formats(weights_only=weights_only))
    save_model(model, folder)
    write_generation_config(folder, config, renderer, sampling or {})
    if renderer.pictures:
        renderer.pictures.save_processor(folder, renderer.tokenizer)
    renderer.tokenizer.save_pretrained(folder)


def save_model(model: Any, folder: Path) -> None:
    """Write a transformers model's config and weights. Its sampling defaults are for the caller to write."""
    if hasattr(model.config, WHOLE):
        with BUILD_LOCK:
            model = put_together(model)
    model.generation_config = GenerationConfig()
    model.save_pretrained(folder)
    (folder / GENERATION_CONFIG_NAME).unlink(missing_ok=True)
    use_usual_modes(folder)


def use_usual_modes(folder: Path) -> None:
    """Give a folder's weights its config's mode. safetensors writes files that only their owner can read."""
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG_NAME, path)


def _load_whole(location: str | Path) -> tuple[Any, set[str]]:
    config = read_config(location)
    has_tower = hasattr(config, WHOLE)
    loader: Any = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    options = {} if has_tower else loading_options(location)
    if is_packed(location):
        options["quantization_config"] = CompressedTensorsConfig(dequantize=True)
    with BUILD_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        model, report = loader.from_pretrained(location, dtype=torch.float32, output_loading_info=True, **options)
        if has_tower:
            whole = model
            vars(config).pop("quantization_config", None)
            model = meta_model(config, dtype=torch.float32)
            take_apart(whole, model)
    return model, set(report["missing_keys"])


def _load_sharded(folder: Path, mesh: DeviceMesh, whole_embeddings: bool) -> tuple[Any, set[str]]:
    """transformers renames and fuses the stored tensors, and reads only the local rows of a sharded parameter."""
    model = meta_model(read_config(folder), dtype=torch.float32)
    conversions: Any = get_model_conversion_mapping(model, loading_options(folder).get("key_mapping"))
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for prefix, module in model.named_modules():
        if whole_embeddings and module in tables:
            continue
        for name, weight in list(module.named_parameters(recurse=False)):
            if _can_read_by_rows(f"{prefix}.{name}", weight, conversions, mesh.size()):
                rows = own_rows(weight.detach(), mesh)
                sharded = DTensor.from_local(rows, mesh, [Shard(0)], shape=weight.shape, stride=weight.stride())
                setattr(module, name, nn.Parameter(sharded))
    settings = LoadStateDictConfig(dtype=torch.float32, weight_mapping=conversions)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in _weight_files(folder)]
        stored = {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118
        report, _ = convert_and_load_state_dict_in_model(model, stored, settings)
    model.tie_weights(missing_keys=report.missing_keys)
    return model, {name for name, weight in saved_tensors(model).items() if weight.is_meta}


def _weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would read: the single one, or else those in the index."""
    if (folder / SAFE_WEIGHTS_NAME).exists():
        return [folder / SAFE_WEIGHTS_NAME]
    index = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]


def _can_read_by_rows(name: str, weight: Tensor, conversions: Sequence[Any], ranks: int) -> bool:
    """Tell whether a rank's rows of a weight can be made from the same rows of the tensors on disk."""
    # A vector is not worth the trouble, and fused experts cannot be put together from no rows.
    if weight.ndim < 2 or not row_range(len(weight), ranks - 1, ranks):
        return False
    operations = [
        operation
        for conversion in conversions
        if isinstance(conversion, WeightConverter) and any(re.search(own, name) for own in conversion.target_patterns)
        for operation in conversion.operations
    ]
    return all(map(_keeps_rows, operations))


def _keeps_rows(operation: object) -> bool:
    """Stacking experts does, and joining along another dimension. Joining rows would mix the ranks' up."""
    if isinstance(operation, MergeModulelist):
        return operation.dim == 0
    return isinstance(operation, Concatenate) and operation.dim > 0
