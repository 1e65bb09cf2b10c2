"""The experiment that a command takes when none is named."""

import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from ninefold.harnesses.tokens.scratch_tokenizer import TEMPLATE
from ninefold.rl.models.scratch import SCRATCH

_TASK_FILE = re.compile(r"data\.(general|agents|coding)|domains\..*\.file")


def implied_overrides(words: Sequence[str], *, evaluating: bool) -> list[str]:
    """The overrides to put before a user's own. `tiny`'s settings are for its toy model alone."""
    given = {word.lstrip("+").partition("=")[0]: word for word in words if "=" in word}
    # A model is evaluated as it is, unless quantisation is asked for.
    implied = ["quant=none"] if evaluating and "quant" not in given else []
    if "experiment" in given or "model" not in given:
        return implied
    if evaluating and "tasks" in given:
        return ["experiment=rl", *implied]
    if all(map(_is_toy, _values(given["model"]))):
        return implied
    has_file = any(map(_TASK_FILE.fullmatch, given))
    return ["experiment=rl" if evaluating and has_file else "experiment=full", *implied]


def _values(word: str) -> list[str]:
    """An override's value, or each of a sweep's."""
    override = OverridesParser.create().parse_override(word)
    return list(map(str, override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]))


def _is_toy(model: str) -> bool:
    """Whether Ninefold builds this model from scratch, or did."""
    template = Path(model, "chat_template.jinja")
    return model in SCRATCH or (template.is_file() and template.read_bytes() == TEMPLATE.encode())
