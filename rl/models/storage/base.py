"""The model that a run starts from, and reading one from a folder or the hub."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoTokenizer

from ninefold.core.errors import InputError, first_line
from ninefold.harnesses.chat.template import TEXT_AS_PARTS, ChatTemplate
from ninefold.harnesses.messages import Marker
from ninefold.harnesses.tokens.picture_tokens import PictureFormat
from ninefold.harnesses.tokens.renderer import Renderer, add_markers
from ninefold.rl.models import qat
from ninefold.rl.models.policy import BUILD_LOCK, Weights, check_supported, meta_model
from ninefold.rl.models.storage.checkpoint import is_packed, load_model, weights_of
from ninefold.rl.models.storage.generation import read_generation_config
from ninefold.rl.models.storage.sharding import own_rows, scatter_rows
from ninefold.rl.models.storage.text_config import read_config
from ninefold.rl.models.vision.config import VisionConfig
from ninefold.rl.models.vision.encoder import has_encoder
from ninefold.rl.models.vision.moonvit import MoonViTFormat
from ninefold.rl.models.vision.pretrained import LANGUAGE_MODELS, WHOLE, ProcessorFormat

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
# For a model with none. A role is named only after the end token, which no text can spell.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class StartingModel:
    """A model's config and tokenizer, with a way to get its weights. It holds none itself."""

    config: Any
    renderer: Renderer
    weights: Callable[..., Weights]
    """Reads the weights, or draws random ones. For a model with a folder, it may be given a device mesh."""
    folder: Path | None = None
    new_markers: frozenset[Marker | None] = frozenset()
    """The markers that the model has never been trained on."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Its generation_config.json, less the end tokens."""
    off_ties: bool = False
    """Whether `load` moves the weights that QAT rounds off MXFP4's ties. Over 1% of a bf16 checkpoint's lie on one,
    and the first update would round half of those the other way, however low the learning rate."""

    def load(self, mesh: DeviceMesh | None = None) -> Weights:
        """Return the weights. With a `mesh`, only this rank's rows of each."""
        weights = dict(self._read(mesh))
        if self.off_ties:
            for name, transposed in qat.quantized_weights(meta_model(self.config)).items():
                weights[name] = qat.move_weight_off_ties(weights[name], transposed)
        return weights

    def _read(self, mesh: DeviceMesh | None) -> Weights:
        if self.folder:
            return self.weights(mesh)
        # Random weights come from torch's one generator, which another stage's thread must not draw from meanwhile.
        with BUILD_LOCK:
            return {name: own_rows(weight, mesh) for name, weight in self.weights().items()}


def from_pretrained(
    name: str,
    *,
    markers: bool = True,
    template_arguments: Mapping[str, Any] | None = None,
    serving: bool = False,
    weightless: bool = False,
    vision: VisionConfig | None = None,
) -> StartingModel:
    """Open a model from a folder or the hub. Without `markers`, its vocabulary stays as it is.

    An export's template adds an effort message to every prompt. That is kept only for `serving`: a run adds its own.
    With `weightless`, only the config and the tokenizer are needed or downloaded, and the model cannot be loaded.
    """
    is_on_hub = not Path(name).is_dir()
    folder = _download(name, weightless=weightless) if is_on_hub else Path(name)
    if not weightless and not any(folder.glob("*.safetensors")):
        raise InputError(f"model: {name} has no .safetensors weights")
    try:
        config = read_config(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"model: cannot read {name}: {first_line(error)}") from error
    takes_parts = hasattr(config, WHOLE)
    pictures = _picture_format(folder, config, tokenizer, vision or VisionConfig())
    check_supported(config, quantize=False)
    if tokenizer.chat_template is None and tokenizer.eos_token:
        tokenizer.chat_template = _PLAIN_TEMPLATE
    packed = vars(config).pop("quantization_config", None)
    if packed and packed.get("quant_method") != "compressed-tensors":
        raise InputError(f"model: cannot train from weights quantised by {packed.get('quant_method')}")

    new_rows = add_markers(tokenizer) if markers else {}
    stored = ChatTemplate.of(tokenizer)
    base_template = TEXT_AS_PARTS + stored.base if takes_parts and not pictures else stored.base
    arguments = {**stored.arguments, **(template_arguments or {})}
    template = replace(stored, base=base_template, arguments=arguments, efforts=stored.efforts if serving else {})
    sampling, stop_ids = read_generation_config(folder, config)
    renderer = Renderer(tokenizer, stop_ids, template, pictures)
    if template != stored:
        # So that checkpoints have it too.
        tokenizer.chat_template = renderer.chat.source
    config.vocab_size = max(config.vocab_size, renderer.vocabulary_size)
    hub_name = name if is_on_hub else None
    weights = functools.partial(_load_with_markers, folder.absolute(), hub_name, config.vocab_size, new_rows)
    return StartingModel(config, renderer, weights, folder, frozenset(map(renderer.marker, new_rows)), sampling)


def _picture_format(folder: Path, config: Any, tokenizer: Any, vision: VisionConfig) -> PictureFormat | None:
    """Return how a model writes a picture, and make its config say whether it reads any, and with what processor."""
    if vision.enabled is False and has_encoder(config):
        vars(config).pop(WHOLE if hasattr(config, WHOLE) else "vision")
    if hasattr(config, WHOLE):
        pictures = ProcessorFormat.open(folder, tokenizer, vision.processor)
        getattr(config, WHOLE)["image_processor"] = pictures.settings
        return pictures
    if vision.processor:
        raise InputError(f"vision.processor: is for a pretrained model of the type {' or '.join(LANGUAGE_MODELS)}")
    return MoonViTFormat(config.vision["patch_size"]) if has_encoder(config) else None


def _download(name: str, revision: str | None = None, *, weightless: bool = False) -> Path:
    patterns = _SMALL_FILES if weightless else [*_SMALL_FILES, "*.safetensors"]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise InputError(f"model: {name!r} is neither a folder nor a model on the hub: {first_line(error)}") from error


@torch.no_grad()
def _load_with_markers(
    folder: Path, hub_name: str | None, rows: int, new_rows: dict[int, list[int]], mesh: DeviceMesh | None = None
) -> Weights:
    """`new_rows` has each new marker's id, with the ids of the tokens that used to spell it."""
    if not folder.is_dir():
        if hub_name is None:
            raise InputError(f"model: {folder} is not a folder on this node, and every rank reads the model from it")
        # A rank on another node has its own hub cache. A snapshot's folder is named by its commit.
        folder = _download(hub_name, folder.name)
    if mesh is not None and is_packed(folder):
        return scatter_rows(lambda: _load_with_markers(folder, hub_name, rows, new_rows), mesh)
    with BUILD_LOCK:
        model = load_model(folder, mesh, whole_embeddings=True)
        model.resize_token_embeddings(rows, mean_resizing=False)
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        for row, parts in new_rows.items():
            table[row] = table[parts].mean(0)
    return weights_of(model, mesh)
