"""Pretrained vision-language models, whose processor, encoder and projector are transformers' own.

Such a model is taken apart when it is read, and put together again when it is saved.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from ninefold.core.errors import InputError, first_line
from ninefold.data.pictures.picture import Picture
from ninefold.harnesses.chat.template import TemplateError
from ninefold.rl.models.vision.config import MODULE, is_in_encoder

LANGUAGE_MODELS = {"idefics3": "text_model", "llava": "language_model"}
"""By `model_type`, the language model's attribute. These read a picture only as embeddings: unlike Qwen-VL or Gemma 3,
they have no positions or attention of their own for it."""
WHOLE = "ninefold_whole_model"
"""The key of a language model's config that has the whole model's config, and its image processor's."""
_OWN_PREFIX = "ninefold_"
_MAX_CACHED_SIZES = 10_000


class ProcessorFormat:
    """The `PictureFormat` of a pretrained model, which asks its processor."""

    # With it, Idefics3's processor fails on any picture.
    can_sanitize = False

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.placeholder = str(processor.image_token)
        self._by_size: dict[tuple[int, int], str] = {}

    @classmethod
    def open(cls, folder: Path, tokenizer: Any, settings: Mapping[str, Any]) -> "ProcessorFormat":
        """Read a folder's processor. `settings` replace those of its image processor."""
        try:
            processor = AutoProcessor.from_pretrained(folder)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"model: cannot read its processor: {first_line(error)}. For text alone, set vision.enabled=false"
            ) from error
        if not hasattr(processor, "image_processor"):
            raise InputError("model: has no image processor. For text alone, set vision.enabled=false")
        stored = processor.image_processor.to_dict()
        for name in settings.keys() - stored.keys():
            raise InputError(f"vision.processor.{name}: the model's image processor has no such setting")
        processor.tokenizer = tokenizer
        # The tokenizer's own may know nothing of pictures.
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        self = cls(processor)
        try:
            processor.image_processor = type(processor.image_processor).from_dict(stored | dict(settings))
            self._expand((32, 32))
        except Exception as error:  # Each processor checks its settings in its own way.
            raise InputError(f"vision.processor: {first_line(error)}") from error
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """The image processor's class and settings, as JSON-ready data."""
        image_processor = self._processor.image_processor
        return {"class": type(image_processor).__name__, "settings": json.loads(image_processor.to_json_string())}

    def expansion(self, picture: Picture) -> str:
        if picture.frames > 1:
            raise TemplateError("model: reads still pictures, and not a clip")
        size = (picture.width, picture.height)
        if size not in self._by_size:
            if len(self._by_size) == _MAX_CACHED_SIZES:
                self._by_size.clear()
            self._by_size[size] = self._expand(size)
        return self._by_size[size]

    def save_processor(self, folder: Path, tokenizer: Any) -> None:
        processor = copy.copy(self._processor)
        processor.tokenizer = tokenizer
        processor.chat_template = tokenizer.chat_template
        processor.save_pretrained(folder)

    def _expand(self, size: tuple[int, int]) -> str:
        processor = self._processor
        inputs = processor(text=[self.placeholder], images=[[Image.new("RGB", size)]], add_special_tokens=False)
        ids = list(map(int, inputs["input_ids"][0]))
        return str(processor.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))


class PretrainedTower:
    """The `Tower` of a pretrained model."""

    def __init__(self, config: Any) -> None:
        self.module = tower_module(config)
        stored = getattr(config, WHOLE)["image_processor"]
        self._image_processor = getattr(transformers, stored["class"]).from_dict(stored["settings"])

    def encode(self, pictures: Sequence[Picture]) -> list[Tensor]:
        # One at a time, since a batch would be padded to the picture with the most tiles.
        return [self._encode(picture) for picture in pictures]

    def _encode(self, picture: Picture) -> Tensor:
        module: Any = self.module
        inputs = self._image_processor(picture.images(), return_tensors="pt").to(module.device, dtype=module.dtype)
        parts = module.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat([part.flatten(0, -2) for part in parts])


def is_outer_key(key: str) -> bool:
    """Tell whether a key is stored in the whole model's config, and read from the language model's."""
    return key in ("eos_token_id", "quantization_config") or (key.startswith(_OWN_PREFIX) and key != WHOLE)


def describe_whole(whole_config: Any) -> dict[str, Any]:
    """Return what a language model's config has under `WHOLE`, until a processor is chosen for it."""
    return {"config": json.loads(whole_config.to_json_string(use_diff=False))}


def whole_config(config: Any) -> Any:
    """Return the config of the whole model that a language model is part of."""
    text = {key: value for key, value in config.to_dict().items() if not key.startswith(_OWN_PREFIX)}
    outer = getattr(config, WHOLE)["config"]
    stored = {key: value for key, value in outer.items() if not is_outer_key(key)}
    stored |= {key: value for key, value in config.to_dict().items() if is_outer_key(key)}
    stored |= {key: text[key] for key in ("vocab_size", "tie_word_embeddings") if key in outer}
    stored["text_config"] = text
    return AutoConfig.for_model(**copy.deepcopy(stored))


def tower_module(config: Any) -> nn.Module:
    """Build the whole model's base without its language model, on the default device."""
    whole = whole_config(config)
    # So that little memory is taken for the part that is dropped.
    whole.text_config.num_hidden_layers = 0
    module: nn.Module = AutoModelForImageTextToText.from_config(whole).model
    delattr(module, LANGUAGE_MODELS[whole.model_type])
    return module.eval()


def take_apart(whole: Any, model: Any) -> None:
    """Give a whole model's weights to a language model that has a tower."""
    weights = whole.state_dict()
    model.load_state_dict({name: weights[_name_in_whole(name, whole)] for name in model.state_dict()}, assign=True)
    model.tie_weights()


def put_together(model: Any) -> Any:
    """Return the whole model, which shares the weights of a language model that has a tower."""
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(whole_config(model.config), dtype=model.dtype)
    weights = {_name_in_whole(name, whole): weight for name, weight in model.state_dict().items()}
    whole.load_state_dict(weights, assign=True)
    whole.tie_weights()
    return whole


def _name_in_whole(name: str, whole: Any) -> str:
    if is_in_encoder(name):
        return name.replace(MODULE, "model", 1)
    return name.replace("model.", f"model.{LANGUAGE_MODELS[whole.config.model_type]}.", 1)
