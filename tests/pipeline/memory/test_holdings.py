"""The plan's terms against the tensors that the real learner and engine keep alive."""

import pytest
import torch

from benchmarks.gpu import models
from ninefold.pipeline.config import Config
from ninefold.pipeline.memory.forward_pass import ForwardPass
from ninefold.pipeline.memory.holdings import LearnerMemory, Part, Phase, engine_holding
from ninefold.pipeline.memory.model import model_sizes
from ninefold.pipeline.memory.workload import Batch, Episodes, StageWork
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.lora import LoraConfig
from ninefold.rl.models.policy import Policy, PolicySpec, meta_model, saved_tensors
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.live_tensors import LiveTensors
from support.memory import real_config
from support.models import FUSED_SIZES, make_lora, model_config, random_weights

STATE = (Part.MASTERS, Part.GRADIENTS, Part.OPTIMIZER, Part.WORKING_COPY)


def on_meta(name, layers, recompute=False):
    config = real_config(name, num_hidden_layers=layers)
    return PolicySpec(config, config.vocab_size, True, "bf16", "meta", models.MICRO_BATCH_TOKENS, recompute=recompute)


def planned_over_traced(spec, weights, tokens):
    """Compare the plan with the peak of one sequence's forward and backward passes."""
    learner = LocalLearner(Policy(spec), weights, OptimConfig(), 1)
    # The gradient is counted with the state.
    learner._masters.gradient  # noqa: B018
    with LiveTensors(spec.device) as live:
        learner.backward(models.random_samples(spec.config, 1, tokens), sft_loss)
    return sum(ForwardPass(spec, model_sizes(spec.config, False)).training(tokens)) / live.peak


def assert_covers_the_trace(name, layers, recompute, tokens):
    spec = on_meta(name, layers, recompute)
    ratio = planned_over_traced(spec, saved_tensors(meta_model(spec.config).requires_grad_(False)), tokens)
    print(f"{name}, {layers} layers, recompute={recompute}, {tokens} tokens: {ratio:.3f}")
    assert 0.97 < ratio < 1.15


@pytest.mark.parametrize(("name", "recompute"), [("Qwen3-4B", False), ("Qwen3-30B-A3B", True)])
def test_a_gpus_activations_and_logits_at_real_widths(name, recompute):
    assert_covers_the_trace(name, 2, recompute, 8192)


@pytest.mark.parametrize(
    ("name", "layers", "recompute", "tokens"),
    [("Qwen3-4B", 36, False, 8192), ("Qwen3-4B", 36, True, 32768), ("Qwen3-30B-A3B", 48, True, 8192)],
)
def test_a_gpus_activations_and_logits_at_real_sizes(long_trial, name, layers, recompute, tokens):
    assert_covers_the_trace(name, layers, recompute, tokens)


@pytest.mark.parametrize(("family", "error"), [("llama", 0.15), ("qwen3_moe", 0.2), ("k3_mini", 0.3), ("gpt_oss", 0.3)])
def test_a_cpus_activations_on_each_kind_of_model(family, error):
    experts = {"num_local_experts": 8} if family == "gpt_oss" else {}
    config = model_config(family, hidden_size=128, intermediate_size=384, **experts)
    spec = PolicySpec(config, config.vocab_size, False, fast_path=family in FUSED_SIZES)
    assert planned_over_traced(spec, random_weights(config), 256) == pytest.approx(1, abs=error)


@pytest.mark.parametrize(
    ("kind", "quantize", "precision", "rank"),
    [("adamw", False, "fp32", 0), ("muon", True, "fp32", 0), ("muon", False, "bf16", 0), ("adamw", True, "bf16", 2)],
)
def test_what_a_learner_keeps_between_steps(kind, quantize, precision, rank):
    model = model_config("qwen3_moe", 256)
    spec = PolicySpec(model, model.vocab_size, quantize, precision)
    weights = make_lora(model).start() if rank else random_weights(model)
    optim = OptimConfig(kind)
    policy = Policy(spec, weightless=True)
    with LiveTensors("cpu") as live:
        learner = LocalLearner(policy, weights, optim, 1)
        learner.backward(models.random_samples(model, 1, 8), sft_loss)
        learner.update()
    memory = LearnerMemory(Config(lora=LoraConfig(rank)), spec, model_sizes(model, quantize), Episodes(0, 8, 8), False)
    parts = memory.holding(StageWork("sft", trained=Batch(1), optim=optim), Phase.LEARNING).device
    assert sum(parts[part] for part in STATE) == pytest.approx(live.now, rel=0.02)


def test_what_an_engine_holds_on_a_gpu():
    spec = on_meta("Qwen3-4B", layers=2)
    model = model_sizes(spec.config, True)
    policy = Policy(spec)
    with LiveTensors("meta") as live, torch.no_grad():
        contexts = [models.random_tokens(spec.config, 512, seed) for seed in range(32)]
        models.decoding_engine(policy, contexts).step()
    megabytes = 32 * (512 + 128) * model.cached_width * 2 / 2**20
    config = Config(rollout=RolloutConfig(actors=1, cache_megabytes=megabytes))
    parts = engine_holding(config, spec, model, Episodes(512, 128, 640), Batch(32)).device
    assert parts.pop(Part.ENGINE_WEIGHTS) == pytest.approx(policy.flat.nbytes, rel=1e-4)
    assert live.peak <= parts.total() < 1.5 * live.peak
