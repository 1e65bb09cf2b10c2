from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.lora import Lora, LoraConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import weights_of
from ninefold.rl.mx import fake_quantize
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import make_policy, model_config, random_weights
from support.pretend import Work
from support.runs import renderer

ROWS = [TrainingSample(list(range(12)), range(1, 12))]


def make_lora(config):
    return Lora(
        LoraConfig(rank=2, alpha=4), StartingModel(config, renderer(), lambda: random_weights(config)), "base", 0
    )


def moved(lora):
    start = lora.start()
    return replace(start, factors={name: torch.randn_like(factor) / 10 for name, factor in start.factors.items()})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "tied"), [("llama", False), ("llama", True), ("qwen3_moe", False), ("granitemoe", True)]
)
def test_peft_loads_a_saved_adapter_and_merges_it_to_the_same_weights(family, tied, tmp_path):
    config = model_config(family, tie_word_embeddings=tied)
    lora, model = make_lora(config), AutoModelForCausalLM.from_config(config)
    lora.save(tmp_path, weights := moved(lora))
    model.load_state_dict(random_weights(config), strict=False)
    merged = weights_of(peft.PeftModel.from_pretrained(model, tmp_path).merge_and_unload())
    for name, weight in lora.load(tmp_path).items():
        assert torch.equal(weight, weights[name])
        assert torch.allclose(weight.float(), merged[name], atol=1e-5), name
        assert torch.equal(weight, weights.base[name]) == (weight.ndim == 1 or ".gate." in name or ".router." in name)


def test_adapters_share_one_base_and_start_as_it(tmp_path):
    lora = make_lora(config := model_config())
    lora.save(tmp_path, moved(lora))
    assert lora.load(tmp_path).base is lora.start().base
    assert all(torch.equal(lora.start()[name], weight) for name, weight in random_weights(config).items())


def test_qat_quantises_the_merged_weight():
    policy, name = make_policy("qwen3_moe", precision="fp32"), "model.layers.0.mlp.experts.down_proj"
    policy.load(weights := moved(make_lora(policy.spec.config)))
    assert torch.equal(policy.parameters[name], fake_quantize(weights[name], "mxfp4"))
    assert not torch.equal(policy.parameters[name], fake_quantize(weights.base[name], "mxfp4"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2"])
def test_an_adapter_learns_and_the_base_does_not_move(family, device):
    policy = make_policy(family, precision="fp32", device=device)
    learner = LocalLearner(policy, make_lora(policy.spec.config).start(), OptimConfig(lr=1e-2), 10)
    losses = [learner.step(ROWS, sft_loss)["loss"] for _ in range(10)]
    assert losses[-1] < losses[0] - 1
    for name, weight in random_weights(policy.spec.config).items():
        assert torch.equal(learner.weights.base[name].cpu(), weight)


@pytest.mark.parametrize(
    ("family", "tied", "recompute"),
    [("qwen2", True, True), ("qwen3_moe", False, False), ("k3_mini", True, False), ("olmo2", False, False)],
)
def test_the_factors_gradient_is_the_merged_weights_taken_through_the_merge(family, tied, recompute):
    config = model_config(family, tie_word_embeddings=tied)
    spec = PolicySpec(config, 32, True, "fp64", recompute=recompute)
    start = moved(make_lora(config))
    adapted = replace(start, factors={name: factor.double().requires_grad_() for name, factor in start.factors.items()})
    merged = dict(adapted)
    in_full = LocalLearner(Policy(spec), {name: weight.detach() for name, weight in merged.items()}, OptimConfig(), 1)
    in_full.backward(ROWS, sft_loss)
    sum((merged[name] * in_full.masters[name].grad).sum() for name in adapted.pairs).backward()

    learner = LocalLearner(Policy(spec), start, OptimConfig(), 1)
    learner.backward(ROWS, sft_loss)
    for name, factor in adapted.factors.items():
        assert factor.grad.any()
        torch.testing.assert_close(learner.masters[name].grad, factor.grad, rtol=0, atol=1e-12)


def test_on_a_gpu_no_linear_layer_gets_a_whole_gradient_and_the_base_stays_on_the_device(gpu):
    config = model_config("qwen3", 200, intermediate_size=96)
    policy = Policy(PolicySpec(config, 200, False, "bf16", gpu, recompute=True))
    learner = LocalLearner(policy, moved(make_lora(config)), OptimConfig("adamw"), 1)
    with Work() as work:
        learner.backward(ROWS, sft_loss)
    products = [shape for op, shape in work.outputs if op == "mm"]
    assert products
    assert not {tuple(block.shape) for block in policy.blocks.values()}.intersection(products)
    with Work() as work:
        assert learner.update()["grad_norm"] > 0
    assert not work.syncs["blocking copy to the device"]
