import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ninefold.core.errors import InputError
from ninefold.harnesses.messages import Opening
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.qat import quantize_activations
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.checkpoint import save_checkpoint
from ninefold.rl.models.storage.export import export
from support.models import FUSED_SIZES, model_config, random_weights
from support.runs import renderer

OPENING = Opening("Be as brief as you can.", "Work modulo 10. Let a = 3, b = a + 4. What is b?")
# AutoTokenizer would replace the test tokenizer with Qwen2's own class.
FAMILIES = [family for family in FUSED_SIZES if family != "qwen2"] + ["mixtral"]
CASES = [(family, packed) for family in FAMILIES for packed in (True, False)]
STOCK_LOADER = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
messages = [{"role": "system", "content": sys.argv[1]}, {"role": "user", "content": sys.argv[2]}]
for folder in sys.argv[3:]:
    code = {"trust_remote_code": "k3_mini" in folder}
    inputs = AutoTokenizer.from_pretrained(folder, **code).apply_chat_template(messages, add_generation_prompt=True)
    logits = AutoModelForCausalLM.from_pretrained(folder, **code)(torch.tensor([inputs["input_ids"]])).logits
    torch.save((inputs["input_ids"], logits), folder + ".pt")
assert "ninefold" not in sys.modules
"""


def student(family):
    """The working copy that training used: bf16, with MXFP4 weights."""
    config = model_config(family, renderer().vocabulary_size, tie_word_embeddings=family != "qwen3")
    masters, policy = (
        random_weights(config),
        Policy(PolicySpec(config, config.vocab_size, True, "bf16", fast_path=False)),
    )
    policy.load(masters)
    return config, masters, policy


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for family, packed in CASES:
        config, masters, _ = student(family)
        save_checkpoint(root / family, config, masters, renderer())
        export(root / family, root / f"{family}-{packed}", quantized=True, packed=packed)
    folders = [f"{family}-{packed}" for family, packed in CASES]
    subprocess.run([sys.executable, "-c", STOCK_LOADER, OPENING.system, OPENING.user, *folders], cwd=root, check=True)
    return root


@pytest.mark.parametrize(("family", "packed"), CASES)
def test_plain_from_pretrained_gives_the_weight_quantised_students_logits(exports, family, packed):
    tokens, logits = torch.load(exports / f"{family}-{packed}.pt")
    assert tokens == renderer().opening(OPENING)
    config, masters, policy = student(family)
    reference = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    reference.load_state_dict(policy.parameters, strict=False)
    if packed and family in ("llama", "qwen3"):
        # compressed-tensors rounds a linear layer's declared activations, and passes over fused experts'.
        quantize_activations(reference)
    assert logits.dtype == torch.bfloat16
    assert (logits - reference(torch.tensor([tokens])).logits).abs().max() <= 0.001
    reference.load_state_dict(masters, strict=False)
    assert (logits - reference(torch.tensor([tokens])).logits).abs().max() > 0.02


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_the_packed_export_holds_four_bit_weights(exports, family):
    config = json.loads((exports / f"{family}-True" / "config.json").read_text())
    assert config["quantization_config"]["format"] == "mxfp4-pack-quantized"
    tensors = load_file(exports / f"{family}-True" / "model.safetensors")
    stored = sum(tensor.numel() for name, tensor in tensors.items() if name.endswith("weight_packed"))
    marker = ".experts." if "moe" in family else ".mlp."
    assert 2 * stored == sum(weight.numel() for name, weight in student(family)[1].items() if marker in name)


@pytest.mark.parametrize(("family", "bits"), [("llama", None), ("qwen3_moe", 8)])
def test_packed_weights_alone_declare_activations_only_for_experts(exports, family, bits, tmp_path):
    export(exports / family, tmp_path / "export", quantized=True, packed=True, weights_only=True)
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert config["ninefold_quantization"] == {"weights": "mxfp4", "activations": "none"}
    declared = config["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    assert (declared and declared["num_bits"]) == bits


@pytest.mark.parametrize(("family", "packed"), CASES)
def test_an_export_can_start_a_run(exports, family, packed):
    weights = from_pretrained(str(exports / f"{family}-{packed}")).weights()
    for name, parameter in student(family)[2].parameters.items():
        assert torch.equal(weights[name], parameter.float()), name


@pytest.mark.parametrize("packed", [True, False])
def test_only_a_quantised_export_says_that_it_is(exports, packed, tmp_path):
    base = from_pretrained(str(exports / f"llama-{packed}"))
    assert base.config.ninefold_quantization == {"weights": "mxfp4", "activations": "mxfp8"}
    save_checkpoint(tmp_path / "trained", base.config, base.weights(), base.renderer)
    export(tmp_path / "trained", tmp_path / "export", quantized=False, packed=False)
    for name in ("trained", "export"):
        assert "quantization" not in (tmp_path / name / "config.json").read_text()


def test_a_missing_weight_is_refused_rather_than_left_random(exports, tmp_path):
    folder = shutil.copytree(exports / "llama-False", tmp_path / "model")
    tensors = load_file(exports / "llama-False" / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(InputError, match=r"no weights for model\.layers\.1\.mlp\.up_proj"):
        from_pretrained(str(folder)).weights()
