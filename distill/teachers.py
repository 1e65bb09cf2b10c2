"""Teachers: the run's own experts, an outside model, or one at a vLLM server. Each scores the student's own tokens."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ninefold.core.errors import InputError
from ninefold.distill.served_teacher import ServedTeacher
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.predictions import TokenScores
from ninefold.rl.training.learners.base import LoadedModel, Scorer

Teacher = Scorer | ServedTeacher
"""Any but a served one is run where the student's weights are."""


def teacher_scores(
    student: LoadedModel, teacher: Teacher, samples: Sequence[TrainingSample], temperature: float = 1.0, top_k: int = 0
) -> list[TokenScores]:
    """Return the teacher's scores of each sample's trained tokens."""
    if isinstance(teacher, ServedTeacher):
        return teacher.scores(samples, top_k)
    return student.scores(samples, temperature, teacher, top_k=top_k)


def log_ratios(
    student: LoadedModel, teacher: Teacher, samples: Sequence[TrainingSample], temperature: float = 1.0
) -> list[Tensor]:
    """Return log teacher - log student, for each sample's trained tokens."""
    theirs = teacher_scores(student, teacher, samples, temperature)
    ours = student.logprobs(samples, temperature)
    return [scores.logprobs - own for scores, own in zip(theirs, ours, strict=True)]


def kl_to_teacher(student: LoadedModel, teacher: Teacher, samples: Sequence[TrainingSample]) -> float:
    """Return KL(student || teacher) for each token that the student sampled.

    It is over the whole vocabulary. A server does not give that, so there it is estimated from the sampled tokens.
    """
    if not isinstance(teacher, ServedTeacher):
        return student.kl(samples, teacher)
    return -float(torch.cat(log_ratios(student, teacher, samples)).mean()) if samples else 0.0


def check_vocabulary(teacher: Path, renderer: Renderer) -> None:
    """Refuse an expert to which an id means something else than to the student. Equal sizes prove nothing."""
    saved = json.loads((teacher / "tokenizer.json").read_bytes())
    own = json.loads(renderer.tokenizer.backend_tokenizer.to_str())
    if _vocabulary(saved) != _vocabulary(own):
        raise InputError(f"{teacher}: the teacher's vocabulary differs from the student's")


def _vocabulary(tokenizer: dict[str, Any]) -> tuple[object, dict[int, str]]:
    return tokenizer["model"]["vocab"], {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
