"""The tokenizer of an export, with which any server renders what training rendered."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from ninefold.harnesses.messages import MARKERS
from ninefold.harnesses.tokens.renderer import Renderer


def save_serving_tokenizer(renderer: Renderer, efforts: Mapping[str, str], folder: Path) -> None:
    """Write the tokenizer into `folder`, with the wrapped chat template and these efforts' messages.

    Markers stop being `special`, as Qwen's are not: servers drop special tokens before they look for a tool call.
    """
    markers = {marker.text for marker in MARKERS}
    renderer.tokenizer.save_pretrained(folder)
    _edit(folder / "tokenizer.json", markers)
    _edit(folder / "tokenizer_config.json", markers)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    template = replace(renderer.chat.template, efforts=dict(efforts))
    tokenizer.chat_template = template.source(renderer.chat.layout)
    tokenizer.save_pretrained(folder)


def _edit(path: Path, markers: set[str]) -> None:
    """transformers has no call that makes a special token an ordinary one, and both files may list it."""
    settings = json.loads(path.read_bytes())
    for token in [*settings.get("added_tokens", ()), *settings.get("added_tokens_decoder", {}).values()]:
        if token["content"] in markers:
            token["special"] = False
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(settings.get(key), list):
            settings[key] = [text for text in settings[key] if text not in markers]
    path.write_text(json.dumps(settings, ensure_ascii=False), encoding="utf-8")
