"""The tokenizer of an export, with which any server renders what training rendered, and reads what the model writes."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ninefold.harnesses.chat.response_template import response_template
from ninefold.harnesses.messages import MARKERS
from ninefold.harnesses.tokens.renderer import Renderer

_MARKERS = frozenset(marker.text for marker in MARKERS)


def save_serving_tokenizer(renderer: Renderer, efforts: Mapping[str, str], folder: Path) -> None:
    """Write the tokenizer into `folder`, with the wrapped chat template and these efforts' messages.

    Markers stop being `special`, as Qwen's are not: servers drop special tokens before they look for a tool call.
    """
    chat = renderer.chat
    renderer.tokenizer.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        _write(folder / name, _with_ordinary_markers(_read(folder / name)))

    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = replace(chat.template, efforts=dict(efforts)).source(chat.layout)
    tokenizer.response_template = response_template(renderer)
    # As in training, a message that spells a control token is only text.
    tokenizer.sanitize_control_tokens = renderer.pictures is None or renderer.pictures.can_sanitize
    tokenizer.chat_control_tokens = sorted(
        text for text in chat.control.ids if text not in tokenizer.all_special_tokens
    )
    # A template that writes `eos_token` would change with it.
    if "eos_token" not in chat.template.base and chat.layout.end_of_turn in chat.control.ids:
        tokenizer.eos_token = chat.layout.end_of_turn
    tokenizer.save_pretrained(folder)
    _write(folder / "tokenizer_config.json", _portable(_read(folder / "tokenizer_config.json")))


def _with_ordinary_markers(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers has no call that makes a special token an ordinary one, and both of its files may list it."""
    for token in [*settings.get("added_tokens", ()), *settings.get("added_tokens_decoder", {}).values()]:
        if token["content"] in _MARKERS:
            token["special"] = False
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(settings.get(key), list):
            settings[key] = [text for text in settings[key] if text not in _MARKERS]
    return settings


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a tokenizer's settings under names that transformers 4 knows too."""
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _write(path: Path, settings: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(settings, ensure_ascii=False, indent=2), encoding="utf-8")
