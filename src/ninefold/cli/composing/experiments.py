"""Choosing the experiment when a command names none."""

import re
from collections.abc import Sequence
from pathlib import Path

from ninefold.cli.composing.overrides import key_of, parse
from ninefold.harnesses.tokens.scratch_tokenizer import TEMPLATE
from ninefold.pipeline.config import EvaluateConfig
from ninefold.rl.models.scratch import SCRATCH_MODELS

_OVERRIDE = re.compile(r"[+~\w.]+=")
_TASK_FILE_KEY = re.compile(r"data\.(general|agents|coding)|domains\..*\.file")


def with_implied_overrides(words: Sequence[str], schema: type) -> list[str]:
    """A command line with the overrides that it implies, put before the user's own."""
    given = {key_of(word): word for word in words if "=" in word}
    evaluating = schema is EvaluateConfig
    implied = []
    experiment = _implied_experiment(given, evaluating)
    if experiment:
        implied.append(f"experiment={experiment}")
    # A model is evaluated as it is, unless quantisation is asked for.
    if evaluating and "quant" not in given:
        implied.append("quant=none")
    # Hydra wants all overrides in one unbroken row, with no flag between them.
    first = next((index for index, word in enumerate(words) if _OVERRIDE.match(word)), len(words))
    return [*words[:first], *implied, *words[first:]]


def _implied_experiment(given: dict[str, str], evaluating: bool) -> str | None:
    """The experiment to take in place of `tiny`, whose settings are for its toy model alone."""
    if "experiment" in given or "model" not in given:
        return None
    if "mopd.teacher" in given:
        return "distill"
    if evaluating and given.keys() & {"tasks", "env"}:
        return "rl"
    if all(map(_is_from_scratch, _values(given["model"]))):
        return None
    has_task_file = any(map(_TASK_FILE_KEY.fullmatch, given))
    return "rl" if evaluating and has_task_file else "full"


def _values(word: str) -> list[str]:
    """An override's value, or each of a sweep's."""
    override = parse(word)
    values = override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]
    return [str(value) for value in values]


def _is_from_scratch(model: str) -> bool:
    """Whether Ninefold builds this model from scratch, or did."""
    template = Path(model, "chat_template.jinja")
    return model in SCRATCH_MODELS or (template.is_file() and template.read_bytes() == TEMPLATE.encode())
