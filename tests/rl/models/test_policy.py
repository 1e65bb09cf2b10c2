import gc
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ninefold.core.errors import InputError
from ninefold.rl.models import qat
from ninefold.rl.models.families.registry import family_of, why_not_fused
from ninefold.rl.models.forward.experts import mix
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec, check_supported
from ninefold.rl.mx import fake_quantize
from support.models import FUSED_SIZES, make_policy, model_config, random_weights

TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]


def logprobs(policy):
    return policy.logprobs([TrainingSample(TOKENS, range(1, len(TOKENS)))], 1.0)[0]


@pytest.mark.parametrize("family", FUSED_SIZES)
def test_unquantised_it_is_the_transformers_model(family):
    reference = AutoModelForCausalLM.from_config(model_config(family))
    reference.load_state_dict(random_weights(reference.config))
    expected = reference(torch.tensor([TOKENS])).logits[0].log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
    assert torch.allclose(logprobs(make_policy(family, precision="fp32", quantize=False)), expected, atol=1e-5)
    assert not torch.allclose(logprobs(make_policy(family, precision="fp32")), expected, atol=1e-3)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": YARN}),
        ("llama", {"hidden_size": 96, "num_key_value_heads": 1}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
        ("k3_mini", {"num_hidden_layers": 6, "layers_per_block": 4, "tie_word_embeddings": True}),
        ("k3_mini", {"head_dim": 8, "num_shared_experts": 1, "linear_conv_kernel_dim": 2}),
        ("kimi_linear", {"qk_rope_head_dim": 0, "v_head_dim": 32}),
        ("granitemoe", {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}),
    ],
)
@pytest.mark.parametrize(("precision", "quantize"), [("fp32", False), ("fp64", True)])
def test_the_fused_decoder_follows_every_option_that_it_accepts(family, changes, precision, quantize):
    config = model_config(family, **changes)
    assert why_not_fused(config) is None
    # Norms start at one and biases at zero, which would hide their loss.
    weights = {name: w + 0.1 * torch.randn_like(w) * (w.ndim == 1) for name, w in random_weights(config).items()}
    fast, plain = (Policy(PolicySpec(config, 32, quantize, precision, fast_path=fast)) for fast in (True, False))
    for policy in (fast, plain):
        policy.load(weights)
    assert torch.allclose(logprobs(fast), logprobs(plain), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {}),
        ("kimi_linear", {"n_group": 2}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    ],
)
def test_it_declines_the_others(family, changes):
    assert why_not_fused(model_config(family, **changes))


@pytest.mark.parametrize("family", FUSED_SIZES)
def test_only_experts_or_dense_mlps_are_stored_in_mxfp4(family):
    policy, masters = make_policy(family, precision="fp32"), random_weights(model_config(family))
    for name, parameter in policy.parameters.items():
        target = (".experts." if family_of(policy.spec.config).router else ".mlp.") in name
        assert torch.equal(parameter, fake_quantize(masters[name], "mxfp4") if target else masters[name]), name


def swiglu(hidden, gate, up, down):
    hidden = fake_quantize(hidden, "mxfp8")
    return fake_quantize(torch.nn.functional.silu(hidden @ gate.T) * (hidden @ up.T), "mxfp8") @ down.T


def test_a_dense_mlp_rounds_the_input_of_each_product():
    mlp, hidden = make_policy(fast_path=False).network.model.model.layers[0].mlp, torch.randn(5, 64).double()
    assert torch.allclose(mlp(hidden), swiglu(hidden, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight))


@pytest.mark.parametrize("per_token", [1, 4], ids=["routed", "all at once"])
def test_experts_round_the_input_of_each_product(per_token):
    experts = make_policy("qwen3_moe", fast_path=False).network.model.model.layers[0].mlp.experts
    hidden, (weights, chosen) = torch.randn(5, 64).double(), torch.rand(5, 8).double().topk(per_token)
    each = [swiglu(hidden, *experts.gate_up_proj[e].chunk(2), experts.down_proj[e]) for e in range(8)]
    expected = [
        sum(w * each[e][token] for e, w in zip(chosen[token], weights[token], strict=True)) for token in range(5)
    ]
    assert torch.allclose(experts(hidden, chosen, weights), torch.stack(expected))
    fast = mix(hidden, chosen, weights, experts.gate_up_proj, experts.down_proj, lambda x: fake_quantize(x, "mxfp8"))
    assert torch.allclose(fast, torch.stack(expected))


def test_a_quantiser_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match="no routed experts and no MLPs"):
        qat.quantized_weights(torch.nn.Linear(32, 32))


def test_models_that_cannot_be_trained_are_refused():
    for family in ("t5", "bert", "vit"):
        with pytest.raises(InputError, match=rf"^model: {family} is not a decoder-only"):
            check_supported(AutoConfig.for_model(family), quantize=False)
    with pytest.raises(InputError, match=r"^quant: .* set quant=none"):
        check_supported(AutoConfig.for_model("mamba"), quantize=True)
    with pytest.raises(InputError, match=r"^quant: .*down_proj.* multiple of 32"):
        check_supported(model_config(intermediate_size=40), quantize=True)


@pytest.mark.parametrize(
    ("family", "fast_path"), [("qwen3_moe", True), ("k3_mini", True), ("mixtral", True), ("mixtral", False)]
)
def test_a_dropped_policy_frees_its_weights_without_the_garbage_collector(family, fast_path):
    policy = make_policy(family, fast_path=fast_path)
    logprobs(policy)
    storage = weakref.ref(policy.flat.untyped_storage())
    gc.disable()
    try:
        assert storage() is not None
        del policy
        assert storage() is None
    finally:
        gc.enable()
