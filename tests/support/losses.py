"""A batch whose loss is worked out by hand, for each named loss."""

import math
from dataclasses import replace

import torch

from ninefold.rl.algorithms.advantages import advantage_rule
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.algorithms.policy_gradient import PolicyGradient, RlConfig
from ninefold.rl.algorithms.sequence_losses import sequence_loss
from support.episodes import finished_rollout

# One group. The first rollout has the reward 1 and three tokens, and the second has 0 and two. Each may take 10.
RATIOS = [[1.1, 1.25, 6.0], [0.4, 1.5]]
CENTRED = 0.5
NORMALIZED = 0.5 / (math.sqrt(0.5) + 1e-6)
PENALTY = 0.01 * sum(math.log(ratio) ** 2 for own in RATIOS for ratio in own)
# PPO takes the lower of ratio x advantage and its clipped twin.
HAND_WORKED = [
    ({}, (PENALTY - CENTRED * (1.1 + 1.25 + 2 - 0.5 - 1.5)) / 5),
    ({"kind": "grpo"}, -NORMALIZED * (1.1 + 1.2 + 1.2 - 0.8 - 1.5) / 5),
    ({"kind": "grpo", "clip_low": 0.5, "clip_high": 0.05}, -NORMALIZED * (3 * 1.05 - 0.5 - 1.5) / 5),
    ({"kind": "grpo", "averaging": "sequence"}, -NORMALIZED * ((1.1 + 1.2 + 1.2) / 3 - (0.8 + 1.5) / 2) / 2),
    ({"kind": "dr_grpo"}, -CENTRED * (1.1 + 1.2 + 1.2 - 0.8 - 1.5) / (2 * 10)),
    ({"kind": "dapo"}, -NORMALIZED * (1.1 + 1.25 + 1.28 - 0.8 - 1.5) / 5),
]


def algorithm(learner, loss, reference=None, **settings):
    config = RlConfig(loss=loss, **settings)
    objective = Objective(loss, learner, reference=reference, sequence_loss=sequence_loss(loss, "rl.loss"))
    advantages = advantage_rule(config.advantage, loss.preset.advantage)
    return PolicyGradient(config, objective, advantages, {("general", "max"): [1.0]}, {})


def group_for(learner):
    """Return the group, sampled so that this learner's ratios are `RATIOS`. The first rollout has two contexts."""
    first, second = finished_rollout(1.0, 2, max_tokens=10), finished_rollout(0.0, 2, max_tokens=10)
    first.segments += finished_rollout(length=1).segments
    segments = [*first.segments, *second.segments]
    for number, segment in enumerate(segments):
        segment.tokens[:1] = [3 + number] * 12
        segment.kinds[:1] = [0] * 12
    ratios = iter(ratio for own in RATIOS for ratio in own)
    for segment, now in zip(segments, logprobs_of(learner, [first, second], by_segment=True), strict=True):
        segment.logprobs = [logprob - math.log(next(ratios)) for logprob in now.tolist()]
    return [first, second]


def logprobs_of(learner, group, teacher=None, by_segment=False):
    by_rollout = [learner.logprobs(rollout.training_samples(), teacher=teacher) for rollout in group]
    return [each for own in by_rollout for each in own] if by_segment else list(map(torch.cat, by_rollout))


def step(learner, loss, group, **settings):
    """Make a step's updates, and return each one's metrics."""
    own = algorithm(learner, loss, **settings)
    first = own.build_batch(group, 0)
    metrics = [first.metrics | learner.step(first.samples, own.loss)]
    return metrics + [batch.metrics | learner.step(batch.samples, own.loss) for batch in first.later]


def check_hand_worked_values(new_learner, config, reference):
    """`new_learner` gives a learner with the same weights each time, and `reference` is another model's folder."""
    for settings, expected in HAND_WORKED:
        learner = new_learner()
        (metrics,) = step(learner, replace(config, **settings), group_for(learner))
        assert math.isclose(metrics["loss"], expected, rel_tol=1e-9), settings

    learner = new_learner()
    group = group_for(learner)
    good, bad = logprobs_of(learner, group)
    weighted = good @ good.new_tensor([1.1, 1.25, 5]) - bad @ bad.new_tensor([0.4, 1.5])
    (metrics,) = step(learner, replace(config, kind="cispo"), group)
    assert math.isclose(metrics["loss"], -NORMALIZED * weighted / 5, rel_tol=1e-9)
    assert metrics["clip_fraction"] == 1 / 5

    learner = new_learner()
    log_ratios = torch.cat(logprobs_of(learner, group, reference)) - torch.cat([good, bad])
    kl = (log_ratios.exp() - log_ratios - 1) @ good.new_tensor([*RATIOS[0], *RATIOS[1]]) / 5
    (metrics,) = step(learner, replace(config, kl=0.3, entropy=0.2), group, reference=reference)
    assert kl > 0.01
    assert math.isclose(metrics["loss"], HAND_WORKED[0][1] + 0.3 * kl - 0.2 * metrics["entropy"], rel_tol=1e-9)

    # GSPO's ratio is to the weights before the step, so it is 1 until the second update.
    for clip, is_clipped in ((1.0, False), (None, True)):
        learner = new_learner()
        own = algorithm(learner, replace(config, kind="gspo", clip_low=clip, clip_high=clip and 99), epochs=2)
        first = own.build_batch(group, 0)
        assert math.isclose(learner.step(first.samples, own.loss)["loss"], 0, abs_tol=1e-12)
        after = logprobs_of(learner, group)
        up, down = ((new - old).mean().exp() for new, old in zip(after, (good, bad), strict=True))
        assert up > 1.01 > 0.99 > down
        (second,) = first.later
        expected = -NORMALIZED * (1.0004 - 0.9997 if is_clipped else up - down) / 2
        metrics = learner.step(second.samples, own.loss)
        assert math.isclose(metrics["loss"], expected, rel_tol=1e-6)
        assert (second.metrics["clip_fraction"], metrics["grad_norm"] == 0) == (is_clipped, is_clipped)
