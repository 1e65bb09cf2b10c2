"""Which forward pass each family gets, and that each agrees with transformers' own."""

import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.mistral import modeling_mistral

from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.inference.tree_engine import TreeEngine
from ninefold.rl.models.forward import parity_check
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.training.learners.gradients import leaves_adding_to
from support.models import (
    FUSED_SIZES,
    GENERAL_SIZES,
    complete,
    grouped_rows,
    make_engine,
    make_lora,
    make_policy,
    model_config,
    random_weights,
)

TIERS = dict.fromkeys(FUSED_SIZES, "fused") | dict.fromkeys(GENERAL_SIZES, "general")
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
VARIANTS = [
    ("llama", {"hidden_act": "gelu"}, "general"),
    ("qwen2", WINDOWS, "fused"),
    ("qwen3", WINDOWS, "fused"),
    ("qwen3_moe", WINDOWS, "fused"),
    # Its layers have their window only in their masks.
    ("qwen2_moe", WINDOWS, "general"),
    # These ignore the setting.
    ("granite", {"sliding_window": 9}, "general"),
    ("llama", {"sliding_window": 9}, "fused"),
]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


def logits_and_gradients(policy, samples):
    """Return the one micro-batch, its trained tokens' logits, and the gradient of a loss on them by weight name."""
    (batch,) = policy.micro_batches(samples)
    gradient = torch.zeros_like(policy.flat)
    with policy.running_on(leaves_adding_to(policy.layout.blocks(gradient), policy.blocks, policy.spec)):
        logits = policy.logits(policy.network.features(batch))[: len(batch.targets)] * policy.network.logit_scale
        torch.nn.functional.cross_entropy(logits, batch.targets).backward()
    return batch, logits, policy.layout.named(gradient)


@pytest.mark.parametrize(("family", "changes", "tier"), [*((f, {}, tier) for f, tier in TIERS.items()), *VARIANTS])
def test_logits_and_gradients_on_the_token_tree_are_those_of_transformers(family, changes, tier):
    config = model_config(family, **changes)
    # Norms start at one and biases at zero, which would hide their loss.
    weights = {name: w + 0.1 * torch.randn_like(w) * (w.ndim == 1) for name, w in random_weights(config).items()}
    policy = Policy(PolicySpec(config, 32, quantize=False, max_context=64))
    policy.load(weights)
    assert policy.spec.tier == tier
    batch, logits, gradients = logits_and_gradients(policy, grouped_rows())
    assert 3 * len(batch.tokens) < sum(len(sample.inputs) for sample in batch.samples)

    reference = AutoModelForCausalLM.from_config(config).eval()
    reference.load_state_dict(weights, strict=False)
    # Padding on the right changes nothing before it.
    tokens = torch.tensor([[*sample.inputs, *[0] * (64 - len(sample.inputs))] for sample in batch.samples])
    outputs = reference(tokens, use_cache=False).logits
    expected = torch.cat([row[[p - 1 for p in s.trained]] for row, s in zip(outputs, batch.samples, strict=True)])
    torch.nn.functional.cross_entropy(expected, batch.targets).backward()
    assert (logits - expected).abs().max() < 1e-4
    for name, parameter in reference.named_parameters():
        # The first layer of k3_mini has one source to mix, and so no use for its query or gain.
        if name.startswith("model.layers.0.residual_"):
            continue
        assert (gradients[name] - parameter.grad).norm() < 1e-4 * parameter.grad.norm() + 1e-7, name


@pytest.mark.parametrize("family", ["phi3", "gpt2", "mixtral", "glm4_moe"])
def test_qat_and_lora_on_the_general_tier_are_those_of_the_plain_path(family):
    general = make_policy(family)
    plain = make_policy(family, fast_path=False)
    assert (general.spec.tier, plain.spec.tier) == ("general", "plain")
    # GPT-2's transposed weights take no adapter.
    if family != "gpt2":
        adapted = make_lora(general.spec.config).start()
        for factor in adapted.factors.values():
            factor.normal_(std=0.1)
        general.load(adapted)
        plain.load(adapted)
    _, logits, gradients = logits_and_gradients(general, grouped_rows())
    _, expected_logits, expected = logits_and_gradients(plain, grouped_rows())
    assert (logits - expected_logits).abs().max() < 1e-5
    for name in expected:
        assert (gradients[name] - expected[name]).norm() < 1e-5 * expected[name].norm() + 1e-9, name


@pytest.mark.parametrize("family", GENERAL_SIZES)
def test_the_tree_engine_on_the_general_tier_samples_what_the_plain_one_does(family, device):
    engine = make_engine(make_policy(family, precision="fp32", quantize=False, device=device))
    plain = make_engine(make_policy(family, precision="fp32", quantize=False, fast_path=False))
    assert isinstance(engine, TreeEngine)
    requests = [GenerationRequest(id, [*range(1, 12), id % 2], 6, id, 1.0) for id in range(4)]
    for ours, theirs in zip(complete(engine, *requests), complete(plain, *requests), strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize(("family", "changes"), [("qwen3", WINDOWS), ("gemma3_text", {})])
def test_past_a_window_engine_and_learner_on_a_gpu_give_the_plain_log_probabilities(family, changes, gpu):
    config = model_config(family, **changes)
    ours = Policy(PolicySpec(config, 32, quantize=False, device=gpu))
    plain = Policy(PolicySpec(config, 32, quantize=False, fast_path=False))
    for policy in (ours, plain):
        policy.load(random_weights(config))
    prompt = list(range(1, 14))
    completions = complete(make_engine(ours), *(GenerationRequest(id, prompt, 4, id, 1.0) for id in range(2)))
    samples = [TrainingSample(prompt + completion.tokens, range(13, 17)) for completion in completions]
    expected = torch.cat(plain.logprobs(samples, 1.0)).tolist()
    assert [value for each in completions for value in each.logprobs] == pytest.approx(expected, abs=1e-4)
    assert torch.cat(ours.logprobs(samples, 1.0)).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["olmo2", "mixtral"])
def test_the_general_tier_runs_in_bf16(family, device):
    samples = [TrainingSample(list(range(12)), range(1, 12))]
    (short,) = make_policy(family, precision="bf16", quantize=False, device=device).logprobs(samples, 1.0)
    (exact,) = make_policy(family, quantize=False, fast_path=False).logprobs(samples, 1.0)
    assert (short - exact).abs().median() < 0.05


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        # It names a window to its attention, and leaves it out of its masks.
        ("olmoe", {"sliding_window": 64}, "other logits"),
        ("llama4_text", {}, "chunked_attention"),
        ("gemma2", {"sliding_window": 64}, "soft-capping"),
        ("gpt_oss", {"sliding_window": 64}, "sinks"),
        ("bloom", {}, "attention interface"),
        ("diffllama", {}, "attention interface"),
        ("doge", {}, "a mask or a bias"),
        ("qwen3_5_text", {}, "linear_attention"),
        ("deepseek_v3", {}, "latent attention"),
        ("phi3", {"rope_parameters": LONGROPE}, "the sequence's length"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "sequence's length"),
        ("opt", {"num_key_value_heads": 4}, "failed on a token tree"),
    ],
)
def test_a_model_that_needs_what_the_tree_lacks_takes_the_plain_path(family, changes, reason):
    spec = PolicySpec(model_config(family, **changes), 32, quantize=False, max_context=64)
    assert spec.tier == "plain"
    assert reason in spec.why_plain()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x + 0.1 * x.roll(1, 1), "other logits"),
        (lambda x: x * (1 + torch.arange(x.shape[1])[:, None] // 8192), "index in the batch"),
    ],
    ids=["mixes tokens outside attention", "scales far tokens by their index"],
)
def test_the_probe_finds_what_no_config_shows(change, reason, monkeypatch):
    forward = modeling_mistral.MistralMLP.forward
    monkeypatch.setattr(modeling_mistral.MistralMLP, "forward", lambda self, x: forward(self, change(x)))
    monkeypatch.setattr(parity_check, "_verdicts", {})
    assert reason in parity_check.why_no_tree(model_config("mistral"))


def test_the_probe_trusts_no_window_that_it_cannot_shrink(monkeypatch):
    monkeypatch.delitem(parity_check._SIZE_LIMITS, "sliding_window")
    monkeypatch.setattr(parity_check, "_verdicts", {})
    assert "window could not be made small" in parity_check.why_no_tree(model_config("mistral", sliding_window=64))


def test_the_probe_shrinks_a_real_config_draws_no_global_random_number_and_is_not_repeated_in_a_worker(monkeypatch):
    config = model_config("mixtral", 32000, hidden_size=4096, intermediate_size=14336, num_attention_heads=32)
    spec = PolicySpec(config, 32000, quantize=False)
    state = torch.get_rng_state()
    assert spec.tier == "general"
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.delattr(PolicySpec, "why_plain")
    assert pickle.loads(pickle.dumps(spec)).tier == "general"
