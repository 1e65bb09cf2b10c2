"""The experts as teachers. They are scored where the student's weights are, so here each is only a folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ninefold.core.errors import InputError
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.training.learners.base import LoadedModel


def log_ratios(
    student: LoadedModel, teacher: Path, samples: Sequence[TrainingSample], temperature: float = 1.0
) -> list[Tensor]:
    """Return log teacher - log student, for each sample's trained tokens."""
    teacher_logprobs = student.logprobs(samples, temperature, teacher)
    student_logprobs = student.logprobs(samples, temperature)
    return [theirs - own for theirs, own in zip(teacher_logprobs, student_logprobs, strict=True)]


def check_vocabulary(teacher: Path, renderer: Renderer) -> None:
    """Refuse a teacher to which an id means something else than to the student. Equal sizes prove nothing."""
    saved = json.loads((teacher / "tokenizer.json").read_bytes())
    own = json.loads(renderer.tokenizer.backend_tokenizer.to_str())
    if _vocabulary(saved) != _vocabulary(own):
        raise InputError(f"{teacher}: the teacher's vocabulary differs from the student's")


def _vocabulary(tokenizer: dict[str, Any]) -> tuple[object, dict[int, str]]:
    return tokenizer["model"]["vocab"], {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
