"""Multimodal checkpoints, whose language model's config is nested."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.checkpoint import save_checkpoint
from ninefold.rl.models.storage.export import export
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import complete, make_engine, model_sizes
from support.runs import renderer

_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PARTS = {
    "qwen3_5": (model_sizes("qwen3_5_text"), _QWEN_VISION),
    "qwen3_5_moe": (model_sizes("qwen3_5_text", shared_expert_intermediate_size=32, **_EXPERTS), _QWEN_VISION),
    "gemma3": (model_sizes("gemma3_text", final_logit_softcapping=None), _VISION),
    "mistral3": (model_sizes("mistral"), _VISION),
}
TOKENS = list(range(20, 32))


def expected_logprobs(model):
    # Qwen's tokenizer class adds a token, and so a row to the head.
    logits = model(torch.tensor([TOKENS])).logits[0, :, : renderer().vocabulary_size]
    return logits.log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]


@pytest.mark.parametrize(
    ("family", "tied", "tier"),
    [
        ("qwen3_5", True, "plain"),
        ("qwen3_5_moe", False, "plain"),
        ("gemma3", True, "general"),
        ("gemma3", False, "general"),
        ("mistral3", False, "general"),
    ],
)
def test_its_language_model_loads_trains_samples_and_exports(family, tied, tier, tmp_path):
    text, vision = PARTS[family]
    text = text | {"vocab_size": renderer().vocabulary_size}
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(vision), tie_word_embeddings=tied)
    torch.manual_seed(0)
    original = AutoModelForImageTextToText.from_config(config).eval()
    original.save_pretrained(tmp_path / "original")
    renderer().tokenizer.save_pretrained(tmp_path / "original")

    base = from_pretrained(str(tmp_path / "original"), markers=False)
    policy = Policy(PolicySpec(base.config, renderer().vocabulary_size, quantize=False))
    policy.load(base.weights())
    samples = [TrainingSample(TOKENS, range(1, len(TOKENS)))]
    (before,) = policy.logprobs(samples, 1.0)
    assert (policy.spec.tier, base.config.tie_word_embeddings) == (tier, tied)
    assert torch.allclose(before, expected_logprobs(original), atol=1e-5)

    learner = LocalLearner(policy, base.weights(), OptimConfig("adamw", lr=1e-3), 1)
    assert learner.step(samples, sft_loss)["loss"] == pytest.approx(-before.mean().item(), abs=1e-4)
    (after,) = policy.logprobs(samples, 1.0)
    assert after.mean() > before.mean() + 0.1

    (completion,) = complete(make_engine(policy), GenerationRequest(0, TOKENS, 4, 0, 1.0))
    (rescored,) = policy.logprobs([TrainingSample(TOKENS + completion.tokens, range(12, 16))], 1.0)
    assert completion.logprobs == pytest.approx(rescored.tolist(), abs=1e-4)

    save_checkpoint(tmp_path / "checkpoint", base.config, learner.weights, base.renderer)
    export(tmp_path / "checkpoint", tmp_path / "export", quantized=False, packed=False, dtype=torch.float32)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert torch.allclose(expected_logprobs(exported), after, atol=1e-5)
