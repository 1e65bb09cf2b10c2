"""A loss of your own: GMPO, which takes the geometric mean of a sequence's clipped ratios.

ninefold run --config-dir examples experiment=smoke learner.ranks=2 \
    rl.loss._target_=gmpo.gmpo rl.loss.averaging=sequence rl.epochs=2 +rl.loss.arguments.clip=0.2
"""

import torch

from ninefold import ScoredSequence


def gmpo(sequence: ScoredSequence, clip: float = 0.4) -> torch.Tensor:
    """Return each token's loss. A log-ratio is clipped only on the side that its advantage favours."""
    sign = sequence.advantages.sign()
    favoured = sign * (sequence.logprobs - sequence.old_logprobs)
    sequence.metrics["clip_fraction"] = favoured > clip
    ratio = (sign * favoured.clamp(max=clip)).mean().exp()
    return -ratio * sequence.advantages
