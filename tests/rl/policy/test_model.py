import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ninefold.errors import InputError
from ninefold.rl.mx import fake_quantize
from ninefold.rl.policy import qat
from ninefold.rl.policy.model import check_supported
from ninefold.rl.policy.packing import Row
from support import MODEL_SIZES, make_policy, model_config, random_weights

TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]


def logprobs(policy):
    return policy.logprobs([Row(TOKENS, 0, range(1, len(TOKENS)))], 1.0)[0]


@pytest.mark.parametrize("family", MODEL_SIZES)
def test_unquantised_it_is_the_transformers_model(family):
    stock = AutoModelForCausalLM.from_config(model_config(family))
    stock.load_state_dict(random_weights(stock.config))
    expected = stock(torch.tensor([TOKENS])).logits[0].log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
    assert torch.allclose(logprobs(make_policy(family, precision="fp32", quantize=False)), expected, atol=1e-5)
    assert not torch.allclose(logprobs(make_policy(family, precision="fp32")), expected, atol=1e-3)


@pytest.mark.parametrize("family", MODEL_SIZES)
def test_only_experts_or_dense_mlps_are_stored_in_mxfp4(family):
    policy, masters = make_policy(family, precision="fp32"), random_weights(model_config(family))
    for name, parameter in policy.parameters.items():
        target = (".experts." if "moe" in family else ".mlp.") in name
        assert torch.equal(parameter, fake_quantize(masters[name], "mxfp4") if target else masters[name]), name


def swiglu(hidden, gate, up, down):
    hidden = fake_quantize(hidden, "mxfp8")
    return fake_quantize(torch.nn.functional.silu(hidden @ gate.T) * (hidden @ up.T), "mxfp8") @ down.T


def test_a_dense_mlp_rounds_the_input_of_each_product():
    mlp, hidden = make_policy().model.model.layers[0].mlp, torch.randn(5, 64).double()
    assert torch.allclose(mlp(hidden), swiglu(hidden, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight))


@pytest.mark.parametrize("per_token", [1, 4], ids=["routed", "all at once"])
def test_experts_round_the_input_of_each_product(per_token):
    experts = make_policy("qwen3_moe").model.model.layers[0].mlp.experts
    hidden, (weights, chosen) = torch.randn(5, 64).double(), torch.rand(5, 8).double().topk(per_token)
    each = [swiglu(hidden, *experts.gate_up_proj[e].chunk(2), experts.down_proj[e]) for e in range(8)]
    expected = [
        sum(w * each[e][token] for e, w in zip(chosen[token], weights[token], strict=True)) for token in range(5)
    ]
    assert torch.allclose(experts(hidden, chosen, weights), torch.stack(expected))


def test_a_quantiser_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match="no routed experts and no MLPs"):
        qat.quantized_weights(torch.nn.Linear(32, 32))


def test_models_that_cannot_be_trained_are_refused():
    with pytest.raises(InputError, match=r"^model: gpt2 is not one of"):
        check_supported(AutoConfig.for_model("gpt2"), quantize=False)
    with pytest.raises(InputError, match=r"^quant: .*down_proj.* multiple of 32"):
        check_supported(model_config(intermediate_size=40), quantize=True)
