import json
import re

import pytest
from compressed_tensors.quantization import QuantizationConfig
from transformers import AutoConfig

from ninefold.rl.models.families.registry import MODEL_FAMILIES
from ninefold.rl.models.storage.declarations import compressed_tensors_config, older_keys
from support.models import FUSED_SIZES, GENERAL_SIZES, PLAIN_SIZES, model_config

LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SCALED = {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}
GEMMA = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 3e4},
}
ROPES = [("llama", SCALED), ("gemma3_text", GEMMA), ("qwen3", {"rope_type": "default", "rope_theta": 1e6})]
ROPES += [("gpt_neox", {"rope_type": "default", "rope_theta": 2e4, "partial_rotary_factor": 0.5})]


def stored(family, rope=None):
    return json.loads(model_config(family, **({"rope_parameters": rope} if rope else {})).to_json_string())


def read_rope(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return getattr(AutoConfig.from_pretrained(folder), "rope_parameters", None)


@pytest.mark.parametrize(("family", "rope"), ROPES)
def test_the_older_keys_alone_say_all_of_a_models_rope(family, rope, tmp_path):
    config = stored(family, rope)
    config |= older_keys(config)
    assert read_rope(config, tmp_path) == rope
    del config["rope_parameters"]
    assert read_rope(config, tmp_path) == rope


def test_the_older_keys_change_no_familys_rope(tmp_path):
    for family in FUSED_SIZES | GENERAL_SIZES | PLAIN_SIZES | {"olmo3": {}}:
        config = stored(family)
        assert read_rope(config | older_keys(config), tmp_path) == config.get("rope_parameters"), family


def test_transformers_4_is_told_how_many_experts_there_are():
    assert older_keys(stored("qwen3_moe"))["num_experts"] == FUSED_SIZES["qwen3_moe"]["num_experts"]


def test_packed_weights_declare_dynamic_mxfp8_activations():
    config = compressed_tensors_config(MODEL_FAMILIES["qwen3_moe"].packed_modules, weights_only=False)
    declared = QuantizationConfig.model_validate(config)
    inputs = declared.config_groups["group_0"].input_activations
    assert (inputs.num_bits, inputs.type, inputs.dynamic, inputs.group_size) == (8, "float", True, 32)


def listed(family, module):
    """Return where a layer is listed. SGLang refuses a model with a layer that is in neither list."""
    config = compressed_tensors_config(MODEL_FAMILIES[family].packed_modules, weights_only=False)
    lists = {"targets": config["config_groups"]["group_0"]["targets"], "ignore": config["ignore"]}
    name = f"model.layers.0.{module}"
    return [key for key, entries in lists.items() if any(re.match(each.removeprefix("re:"), name) for each in entries)]


def test_a_dense_model_lists_fused_layers_for_sglang_and_a_moe_does_not():
    for family in ("llama", "qwen2", "qwen3"):
        assert listed(family, "mlp.gate_up_proj") == listed(family, "mlp.down_proj") == ["targets"]
        assert listed(family, "self_attn.qkv_proj") == listed(family, "self_attn.o_proj") == ["ignore"]
    assert listed("qwen3_moe", "self_attn.qkv_proj") == []
