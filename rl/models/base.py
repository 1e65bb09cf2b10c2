"""The model that a run starts from, and reading one from a folder or the hub."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ninefold.core.errors import InputError, first_line
from ninefold.harnesses.messages import Marker
from ninefold.harnesses.tokens.renderer import Renderer, add_markers
from ninefold.rl.models.checkpoint import load_model, weights_of
from ninefold.rl.models.policy import Weights, check_supported

_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
# For a model with none. A role is named only after the end token, which no text can spell.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class StartingModel:
    config: Any
    renderer: Renderer
    weights: Callable[[], Weights]
    folder: Path | None = None
    new_markers: frozenset[Marker | None] = frozenset()
    """Those that the model has never been trained on."""


def from_pretrained(name: str, *, markers: bool = True) -> StartingModel:
    """A model from a folder or the hub. Without `markers`, its vocabulary stays as it is."""
    try:
        folder = Path(name) if Path(name).is_dir() else Path(snapshot_download(name, allow_patterns=_MODEL_FILES))
    except (OSError, ValueError) as error:
        raise InputError(f"model: {name!r} is neither a folder nor a model on the hub: {first_line(error)}") from error
    if not any(folder.glob("*.safetensors")):
        raise InputError(f"model: {name} has no .safetensors weights")
    try:
        config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"model: cannot read {name}: {first_line(error)}") from error
    check_supported(config, quantize=False)
    if tokenizer.chat_template is None and tokenizer.eos_token:
        tokenizer.chat_template = _PLAIN_TEMPLATE
    packed = vars(config).pop("quantization_config", None)
    if packed and packed.get("quant_method") != "compressed-tensors":
        raise InputError(f"model: cannot train from weights quantised by {packed.get('quant_method')}")
    new_rows = add_markers(tokenizer) if markers else {}
    renderer = Renderer(tokenizer, _stop_ids(folder, config))
    config.vocab_size = max(config.vocab_size, renderer.vocabulary_size)
    weights = functools.partial(_load_with_markers, folder, config.vocab_size, new_rows)
    return StartingModel(config, renderer, weights, folder, frozenset(map(renderer.marker, new_rows)))


def _stop_ids(folder: Path, config: Any) -> list[int]:
    ids = config.eos_token_id
    with contextlib.suppress(OSError):
        ids = GenerationConfig.from_pretrained(folder).eos_token_id or ids
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


@torch.no_grad()
def _load_with_markers(folder: Path, rows: int, new_rows: dict[int, list[int]]) -> Weights:
    model = load_model(folder)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        for row, parts in new_rows.items():
            # A marker starts as the mean of the tokens that used to spell it.
            table[row] = table[parts].mean(0)
    return weights_of(model)
