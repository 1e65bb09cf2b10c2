"""Quantile balancing and QK-Clip."""

import pytest
import torch

from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.forward_stats import BINS, ForwardStats
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.balancing import busiest, next_bias, quantiles
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import FUSED_SIZES, grouped_rows, model_config, random_weights

EXPERTS, CHOSEN = 32, 4


def skewed(step):
    noise = torch.randn(16_384, EXPERTS, generator=torch.manual_seed(step))
    return (noise + torch.linspace(-1.5, 1.5, EXPERTS)).sigmoid()


def histogram(biased):
    stats = ForwardStats()
    for part in biased.split(5000):
        stats.add_scores(0, part, CHOSEN, torch.ones(len(part), dtype=torch.long))
    return stats.histograms[0]


def loads(biased):
    return biased.topk(CHOSEN).indices.flatten().bincount(minlength=EXPERTS) / (len(biased) * CHOSEN / EXPERTS)


def test_five_steps_bring_the_busiest_expert_within_a_tenth_of_the_mean_and_fixed_steps_do_not():
    bias, fixed, history = torch.zeros(EXPERTS), {0.001: 0, 0.03: 0}, []
    for step in range(6):
        scores = skewed(step)
        history.append([float(loads(scores + each).max()) for each in (bias, *fixed.values())])
        assert busiest(histogram(scores + bias)) == pytest.approx(history[-1][0], abs=1e-3)
        bias = next_bias(bias, histogram(scores + bias), CHOSEN)
        fixed = {size: own + size * (1 - loads(scores + own)).sign() for size, own in fixed.items()}
    print("By quantiles, then by steps of 0.001 and 0.03:", *(torch.tensor(history).T.round(decimals=2)), sep="\n")
    assert history[0][0] > 3
    assert history[-1][0] < 1.1 < min(history[-1][1:])
    assert bias.mean().abs() < 1e-6


def test_the_histogram_is_within_a_bin_of_the_exact_quantile():
    scores, share = skewed(0), 1 - CHOSEN / EXPERTS
    exact = (scores - scores.topk(CHOSEN + 1).values[:, -1:]).quantile(share, 0)
    assert (quantiles(histogram(scores), share) - exact).abs().max() < 2 / BINS


def learner(family, optim, changes=None, **spec):
    config = model_config(family, **changes or {})
    weights = {
        name: w + 0.1 * torch.randn_like(w) * ("proj.bias" in name) for name, w in random_weights(config).items()
    }
    return LocalLearner(Policy(PolicySpec(config, 32, False, "fp64", **spec)), weights, optim, 9)


@pytest.mark.parametrize("family", ["k3_mini", "kimi_linear"])
def test_the_learner_balances_alike_however_rows_are_packed(family):
    name, optim = "model.layers.1.mlp.gate.e_score_correction_bias", OptimConfig(lr=1e-12, balance=True)
    every = learner(family, optim), learner(family, optim, micro_batch_tokens=60, share_prefixes=False)
    for each in every:
        first, *_, last = (each.step(grouped_rows(), sft_loss)["busiest_expert"] for _ in range(4))
        assert last - 1 < (first - 1) / 2
    assert torch.allclose(every[0].masters[name], every[1].masters[name])
    (frozen := learner(family, OptimConfig(weight_decay=0.1))).step(grouped_rows(), sft_loss)
    assert not frozen.masters[name].any()


@pytest.mark.parametrize(
    ("family", "changes"), [*((name, {}) for name in FUSED_SIZES), ("qwen2", {"num_key_value_heads": 4})]
)
def test_qk_clip_brings_the_heads_above_the_threshold_back_to_it(family, changes):
    def largest():
        optim.qk_clip = 1e-9
        own.backward(grouped_rows(), sft_loss)
        logits = own._backward.stats.logits
        return logits[min(logits)].double()

    own = learner(family, optim := OptimConfig(lr=1e-12), changes)
    before = largest()
    optim.qk_clip = float(before.mean())
    assert own.step(grouped_rows(), sft_loss)["clipped_heads"] > 0
    # Where a norm follows the projection, all heads shrink together.
    expected = before * optim.qk_clip / before.max() if "qwen3" in family else before.clamp(max=optim.qk_clip)
    assert torch.allclose(largest(), expected, rtol=1e-4)
