"""The engine and the learner give on the GPU path what they give on a CPU."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.models.lora import Lora, LoraConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import complete, make_engine, model_config, random_weights

PROMPT = list(range(1, 8))
SAMPLES = [TrainingSample([*PROMPT, *reply], range(7, 10)) for reply in ([3, 1, 4], [3, 5, 9])]
# Each with as few layers as have every kind of them.
MODELS = {
    "dense": ("qwen3", {"num_hidden_layers": 1}),
    "moe": ("qwen3_moe", {"num_hidden_layers": 1}),
    "hybrid": ("k3_mini", {"num_hidden_layers": 2}),
    "general": ("olmoe", {"num_hidden_layers": 1}),
}


def gradients_of(optimizer):
    return [
        weight.grad.flatten().to("cpu", copy=True) for group in optimizer.param_groups for weight in group["params"]
    ]


def step_and_sample(config, weights, device):
    """Take a step with QAT and activation checkpointing, then sample. Return the metrics, gradient and completions."""
    policy = Policy(PolicySpec(config, 32, True, "fp32", device, recompute=True))
    learner = LocalLearner(policy, weights, OptimConfig(lr=1e-6), steps=2)
    gradients = []
    # A GPU frees the gradient at the end of a step.
    with register_optimizer_step_pre_hook(lambda optimizer, *_: gradients.extend(gradients_of(optimizer))):
        metrics = learner.step(SAMPLES, sft_loss)
    requests = [GenerationRequest(id, [*PROMPT, id], 2, id, 1.0) for id in range(2)]
    return metrics, torch.cat(gradients), complete(make_engine(policy, cache_tokens=256, states=8), *requests)


def adapted_weights(config):
    """An adapter starts with one factor at zero, which would leave the other with no gradient."""
    base = StartingModel(config, byte_renderer(), lambda: random_weights(config))
    weights = Lora(LoraConfig(rank=2, alpha=4), base, "base", 0).start()
    for factor in weights.factors.values():
        factor.normal_(std=0.05)
    return weights


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("model", MODELS)
def test_a_step_and_then_sampling_match_the_cpu(model, lora, gpu):
    family, changes = MODELS[model]
    config = model_config(family, **changes)
    weights = adapted_weights(config) if lora else random_weights(config)
    metrics, gradient, completions = step_and_sample(config, weights, gpu)
    expected_metrics, expected_gradient, expected_completions = step_and_sample(config, weights, "cpu")
    # A last bit can send an activation to the next MXFP8 value, which is up to an eighth away.
    assert metrics == pytest.approx(expected_metrics, rel=1e-2)
    assert (gradient - expected_gradient).norm() < 1e-2 * expected_gradient.norm()
    for ours, expected in zip(completions, expected_completions, strict=True):
        assert ours.tokens == expected.tokens
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-2)
