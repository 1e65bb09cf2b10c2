"""Models of other kinds, from a folder."""

import copy
import logging
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import ninefold
from ninefold.pipeline.checks.model_support import policy_spec
from ninefold.pipeline.checks.preflight import prepare
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.policy import Policy
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import load_weights
from ninefold.rl.mx import fake_quantize
from ninefold.rl.training.learners.local import LocalBackend
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.files import read_jsonl
from support.models import grouped_rows, make_policy, model_config, random_weights
from support.pretrained import TEMPLATE, pretrained
from support.runs import ONE_CELL, compose, renderer


def saved(folder, model, template=True):
    tokenizer = copy.deepcopy(renderer().tokenizer)
    tokenizer.chat_template = tokenizer.chat_template if template else None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"model={folder}"


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt_oss", "gpt2", "mixtral"])
def test_a_step_of_sft_and_one_of_rl(family, tmp_path, local_actors, request):
    # Every other run is on the fused tier. gpt2 is on the general one, and has no chat template.
    if family != "gpt2":
        request.getfixturevalue("long_trial")
    model = AutoModelForCausalLM.from_config(model_config(family, renderer().vocabulary_size))
    words = ["experiment=smoke", saved(tmp_path / "model", model, template=family != "gpt2"), f"run_dir={tmp_path}/run"]
    words += [*ONE_CELL, "stages=[sft,experts]", "domains.general.experts.max.steps=1", "wandb.mode=disabled"]
    words += ["sft.steps=25", "probe.times=0", "eval.greedy=false"]
    ninefold.run(*words, "budget.tasks=4", "rl.prompts=4", "rl.samples=16", "domains.general.sft_batch=4")
    (step,) = (m for m in read_jsonl(tmp_path / "run/metrics.jsonl") if "tau" in m)
    assert step["engine_gap"] < 0.05
    before, after = (load_weights(*tmp_path.glob(f"run/stages/{name}-*/model")) for name in ("sft", "expert"))
    assert any(not torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize(("family", "name"), [("gpt2", "transformer.h.0.mlp.c_fc.weight"), ("gpt_oss", "down_proj")])
def test_a_transposed_weight_is_quantised_along_its_inputs(family, name):
    policy, masters = make_policy(family), random_weights(model_config(family))
    name = next(key for key in masters if key.endswith(name))
    assert torch.equal(policy.parameters[name].mT.float(), fake_quantize(masters[name].mT.contiguous(), "mxfp4"))
    assert all(torch.equal(policy.parameters[key].float(), masters[key]) for key in masters if key.endswith("bias"))


@pytest.mark.parametrize("family", ["t5", "bart", "bert"])
def test_a_model_with_an_encoder_is_refused(family, tmp_path):
    sizes = {
        "hidden_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 16,
        "vocab_size": 64,
        "decoder_layers": 1,
    }
    model = saved(tmp_path, AutoModel.from_config(AutoConfig.for_model(family, **sizes)), template=False)
    with pytest.raises(ninefold.InputError, match=f"model: {family} is not a decoder-only"):
        ninefold.check("experiment=smoke", *ONE_CELL, model)


def test_a_teacher_whose_turns_end_in_another_token_is_refused(tmp_path):
    student = pretrained(tmp_path / "student")
    teacher = pretrained(tmp_path / "teacher")
    words = ["experiment=smoke", *ONE_CELL, student, f"domains.general.experts.max.{teacher}"]
    swapped = "</s>".join(part.replace("</s>", "<s>") for part in TEMPLATE.split("<s>"))
    (tmp_path / "teacher/chat_template.jinja").write_text(swapped)
    with pytest.raises(ninefold.InputError, match=r"experts\.max\.model: its turns end in <s>, and .* in </s>"):
        ninefold.check(*words)


def test_a_teacher_of_another_shape_is_refused(tmp_path):
    student, teacher = (
        saved(tmp_path / str(n), AutoModelForCausalLM.from_config(model_config("llama", 4096, num_hidden_layers=n)))
        for n in (1, 2)
    )
    with pytest.raises(ninefold.InputError, match=r"experts\.max\.model: its architecture differs"):
        ninefold.check("experiment=smoke", *ONE_CELL, student, f"domains.general.experts.max.{teacher}")


def spec_for(config, *overrides):
    return policy_spec(compose(*overrides), StartingModel(config, renderer(), dict), "cpu")


def test_a_sliding_window_rules_out_no_token_tree_and_what_does_is_named(caplog):
    config = model_config("mistral", sliding_window=512)
    assert spec_for(config, "max_context=513").tier == "general"
    assert spec_for(config, "max_context=513", "fast_path=false").tier == "plain"
    with caplog.at_level(logging.WARNING, "ninefold"):
        spec = spec_for(model_config("gemma2"), "max_context=513")
    assert (spec.tier, spec.fast_path) == ("plain", False)
    assert "its attention uses soft-capping" in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        "learner.ranks=2",
        "learner.recompute=true",
        "rl.optim.qk_clip=100",
        "rl.optim.balance=true",
        "rollout.routing_replay=true",
    ],
)
def test_the_general_tier_refuses_what_needs_the_fused_decoder(setting):
    with pytest.raises(ninefold.InputError, match=f"^{setting.partition('=')[0]}: needs .*fused decoder"):
        spec_for(model_config("glm4_moe"), setting)


@pytest.mark.parametrize(("family", "option"), [("qwen3_moe", "lora.rank=0"), ("llama", "lora.rank=2"), ("gpt2", "")])
def test_a_small_first_update_leaves_a_bf16_checkpoint_rounded_as_it_was(family, option, tmp_path):
    model = AutoModelForCausalLM.from_config(model_config(family, renderer().vocabulary_size)).bfloat16()
    plan = prepare(compose(*ONE_CELL, saved(tmp_path, model), "precision=fp32", *option.split()))
    as_stored = Policy(plan.spec)
    as_stored.load(replace(plan.base, off_ties=False).load())
    learner = LocalBackend(plan.models).learner(None, plan.spec, OptimConfig("adamw", lr=1e-7), 1)
    assert all(torch.equal(learner.policy.parameters[name], own) for name, own in as_stored.parameters.items())

    assert learner.step(grouped_rows(), sft_loss)["grad_norm"] > 0
    quantized = list(filter(as_stored.is_quantized, as_stored.parameters))
    assert quantized
    assert all(torch.equal(learner.policy.parameters[name], as_stored.parameters[name]) for name in quantized)


def test_a_given_expert_is_moved_off_ties_only_if_the_next_effort_is_trained_from_it(tmp_path):
    model = AutoModelForCausalLM.from_config(model_config("llama", renderer().vocabulary_size)).bfloat16()
    given = saved(tmp_path, model)
    words = [given, f"domains.general.experts.max.{given}", f"domains.general.experts.low.{given}"]
    plan = prepare(compose("grid.domains=[general]", *words))
    name = "model.layers.0.mlp.up_proj.weight"
    stored = model.state_dict()[name].float()
    trained_from = plan.given["general", "max"].load()[name]
    assert torch.equal(fake_quantize(trained_from * (1 + 1e-5), "mxfp4"), fake_quantize(stored, "mxfp4"))
    assert torch.equal(plan.given["general", "low"].load()[name], stored)
