"""Reading the language model out of a multimodal checkpoint, such as Qwen3.5's, Gemma 3's or Mistral 3's.

The rest of the code sees a flat config. Unless `vision.pretrained` knows the model, only the language model is trained,
saved and exported.
"""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from ninefold.rl.models.vision.pretrained import LANGUAGE_MODELS, WHOLE, describe_whole, is_outer_key

_LANGUAGE_MODEL_KEYS = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
"""From the names on disk to those in the language model alone."""


def read_config(folder: str | Path) -> Any:
    """Return the config of the language model in a folder."""
    config = AutoConfig.from_pretrained(folder)
    return _text_config(config, Path(folder)) if _is_nested(config) else config


def loading_options(folder: str | Path) -> dict[str, Any]:
    """Return what `AutoModelForCausalLM.from_pretrained` needs to load the model that `read_config` describes."""
    if not _is_nested(AutoConfig.from_pretrained(folder)):
        return {}
    return {"config": read_config(folder), "key_mapping": _LANGUAGE_MODEL_KEYS}


def _is_nested(config: Any) -> bool:
    text = getattr(config, "text_config", None)
    return text is not None and not config.is_encoder_decoder and type(text) in AutoModelForCausalLM._model_mapping


def _text_config(config: Any, folder: Path) -> Any:
    text = config.get_text_config()
    for key, value in vars(config).items():
        if is_outer_key(key) and value is not None:
            setattr(text, key, value)
    # The two configs often disagree on tying, so the weights decide.
    either_ties = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    text.tie_word_embeddings = either_ties and not _has_lm_head(folder)
    if config.model_type in LANGUAGE_MODELS:
        setattr(text, WHOLE, describe_whole(config))
    return text


def _has_lm_head(folder: Path) -> bool:
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "pt") as tensors:
            names = tensors.keys()
        if any(name.endswith("lm_head.weight") for name in names):
            return True
    return False
