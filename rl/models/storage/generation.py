"""A model's sampling defaults and end tokens, as generation_config.json holds them."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from ninefold.harnesses.tokens.renderer import Renderer

_NOT_SAMPLING = ("eos_token_id", "transformers_version", "_from_model_config")
_FALLBACK_LENGTH = 20
"""transformers' `max_length` for a model that has none. Old versions saved it as if it were the model's own."""


def read_generation_config(folder: Path, config: Any) -> tuple[dict[str, Any], list[int]]:
    """Return a model's sampling defaults, and the tokens that it stops at."""
    stored = {}
    with contextlib.suppress(OSError):
        stored = GenerationConfig.from_pretrained(folder).to_diff_dict()
    sampling = {key: value for key, value in stored.items() if key not in _NOT_SAMPLING and value is not None}
    stop_ids = stored.get("eos_token_id") or config.eos_token_id
    if stop_ids is None:
        return sampling, []
    return sampling, [stop_ids] if isinstance(stop_ids, int) else list(stop_ids)


def write_generation_config(folder: Path, config: Any, renderer: Renderer, sampling: Mapping[str, Any]) -> None:
    """Write a base's `sampling` defaults. What it leaves open is set as training samples, and not left to a server.

    transformers would otherwise decode greedily, or among the likeliest 50 tokens, and stop after 20.
    """
    settings = {"do_sample": True, "pad_token_id": renderer.end_of_turn, **sampling}
    if settings["do_sample"]:
        # This is the one way to turn top-k off everywhere: SGLang refuses 0, and transformers refuses -1.
        settings = {"temperature": 1.0, "top_p": 1.0, "top_k": config.vocab_size, **settings}
        if settings["top_k"] < 1:
            settings["top_k"] = config.vocab_size
    if settings.get("max_length") == _FALLBACK_LENGTH:
        del settings["max_length"]
    context = getattr(config, "max_position_embeddings", None)
    if context and "max_length" not in settings:
        # vLLM holds every request to this, so it is the model's context and not the run's cap.
        settings.setdefault("max_new_tokens", context)
    settings["eos_token_id"] = _stop_ids(renderer)
    # `GenerationConfig.save_pretrained` refuses settings that many published models have.
    (folder / GENERATION_CONFIG_NAME).write_text(json.dumps(settings, indent=2, sort_keys=True))


def config_eos(before: Any, renderer: Renderer) -> int | list[int]:
    """Return `eos_token_id` for config.json. It is a list only if it was one, since some models' configs take none."""
    return _stop_ids(renderer) if isinstance(before, list) else renderer.end_of_turn


def _stop_ids(renderer: Renderer) -> list[int]:
    """The end of a turn comes first, for programs that take only one."""
    return [renderer.end_of_turn, *sorted(renderer.stop_ids - {renderer.end_of_turn})]
