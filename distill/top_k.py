"""Reverse KL over the teacher's likeliest tokens: a loss with a gradient for each, and not only for the sampled one."""

from dataclasses import replace

import torch
from torch import Tensor

from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.predictions import TokenScores
from ninefold.rl.training.learners.base import TrainedTokens

_IDS = "top_ids"
_LOGPROBS = "top_logprobs"
_LEAST_REST = 1e-6
"""In fp32, one less a sum of probabilities has no digits below this."""


def with_top_k(sample: TrainingSample, teacher: TokenScores) -> TrainingSample:
    """Return the sample with the columns that `top_k_kl` reads."""
    return replace(sample, columns={_IDS: teacher.top_ids.numpy(), _LOGPROBS: teacher.top_logprobs.numpy()})


def top_k_kl(config: LossConfig, tokens: TrainedTokens) -> Tensor:
    """KL(student || teacher) over the teacher's top k tokens, with all the others as one more outcome.

    Without that outcome, the student could lower the loss by moving its mass to the other tokens.
    """
    teacher = tokens.columns[_LOGPROBS]
    student = tokens.predictions.distributions.gather(1, tokens.columns[_IDS])
    is_listed = teacher.isfinite()
    probabilities = student.exp() * is_listed
    in_top = (probabilities * torch.where(is_listed, student - teacher, 0.0)).sum(-1)
    student_rest = (1 - probabilities.sum(-1)).clamp(min=_LEAST_REST)
    teacher_rest = (1 - teacher.exp().sum(-1)).clamp(min=_LEAST_REST)
    return in_top + student_rest * (student_rest / teacher_rest).log()
