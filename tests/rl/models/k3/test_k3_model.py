import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ninefold.rl.models import qat
from ninefold.rl.models.k3.configuration import KDA, MLA, K3MiniConfig
from ninefold.rl.models.k3.residuals import mix, through_blocks
from ninefold.rl.models.k3.routing import route
from ninefold.rl.models.k3.situ import situ_glu
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec, meta_model
from ninefold.rl.models.storage.checkpoint import load_model, load_weights, save_checkpoint, weights_of
from ninefold.rl.models.storage.export import export
from support.models import model_config, random_weights
from support.runs import as_a_user, renderer

WITHOUT_NINEFOLD = """
import sys
sys.modules["ninefold"] = None
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True, dtype=torch.float32)
print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8).tolist())
"""


def test_at_the_published_sizes_it_has_k3s_layers_and_parameters():
    config = K3MiniConfig()
    model = meta_model(config)
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    total = sum(sizes.values())
    routed = sum(sizes[name] for name in qat.quantized_weights(model))
    # A token reads only one row of the embeddings.
    active = total - routed * (1 - config.num_experts_per_tok / config.num_experts) - sizes["model.embed_tokens.weight"]
    print(f"{total / 1e12:.4f}T in all, and {active / 1e9:.2f}B active")
    kinds = [type(layer.self_attn).__name__ for layer in model.model.layers]
    assert (kinds.count("DeltaAttention"), kinds.count("LatentAttention")) == (69, 24)
    assert config.layer_types[-5:] == [KDA, KDA, KDA, MLA, MLA]
    assert (total, active) == pytest.approx((2.78e12, 104.2e9), rel=0.002)
    mla = model.model.layers[3].self_attn
    shapes = [list(each.weight.shape) for each in (mla.q_a_proj, mla.q_b_proj, mla.kv_a_proj_with_mqa)]
    assert shapes == [[1536, 7168], [96 * 192, 1536], [512 + 64, 7168]]


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_what_the_first_release_saved_gives_the_logits_that_it_did(kind, tmp_path):
    # Commit 0d92edc wrote both folders, and computed the logits.
    with tarfile.open(Path(__file__).with_name("first_release.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    stored = load_file(tmp_path / "logits.safetensors")
    tokens = stored["tokens"]
    model = load_model(tmp_path / kind).float()
    torch.testing.assert_close(model(tokens[None]).logits[0], stored[kind], rtol=0, atol=1e-4)

    policy = Policy(PolicySpec(model.config, 32, False, "fp32"))
    policy.load(load_weights(tmp_path / kind))
    (fused,) = policy.logprobs([TrainingSample(tokens.tolist(), range(1, len(tokens)))], 1.0)
    expected = stored[kind].log_softmax(-1)[:-1].gather(1, tokens[1:, None])[:, 0]
    torch.testing.assert_close(fused, expected, rtol=0, atol=1e-4)

    model.save_pretrained(tmp_path / "again")
    assert torch.equal(load_model(tmp_path / "again").float()(tokens[None]).logits, model(tokens[None]).logits)


@pytest.mark.parametrize("index", [1, 2], ids=["within a block", "opening a block"])
def test_the_mlp_mixes_again_with_its_own_query_and_gain_and_sees_what_attention_wrote(index):
    layer = AutoModelForCausalLM.from_config(model_config("k3_mini")).double().model.layers[index]
    for vector in layer.parameters(recurse=False):
        torch.nn.init.normal_(vector)
    embedded, block = sources = torch.randn(2, 1, 5, 64).double()

    def mixed(parts, query, gain):
        scores = torch.stack([torch.nn.functional.rms_norm(part, [64], gain, 1e-5) @ query for part in parts])
        return sum(weight[..., None] * part for weight, part in zip(scores.softmax(0), parts, strict=True))

    attended = layer.self_attn(layer.input_layernorm(mixed(sources, layer.residual_query, layer.residual_gain)))
    parts = [embedded, block + attended] if index == 1 else [embedded, block, attended]
    fed = layer.mlp(layer.post_attention_layernorm(mixed(parts, layer.mlp_residual_query, layer.mlp_residual_gain)))
    torch.testing.assert_close(layer(sources, None, None), attended + fed)


@pytest.mark.parametrize("family", ["k3_mini", "kimi_linear"])
def test_the_fused_decoder_equals_the_plain_pass_with_low_rank_queries_and_learnt_mixes(family):
    config = model_config(family, q_lora_rank=24)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight) if weight.ndim == 1 else 0
    policy = Policy(PolicySpec(config, 32, False, "fp32"))
    assert policy.spec.tier == "fused"
    policy.load(weights_of(model))
    tokens = torch.randint(32, (30,))
    plain = model(tokens[None]).logits[0].log_softmax(-1)[:-1].gather(1, tokens[1:, None])[:, 0]
    (fused,) = policy.logprobs([TrainingSample(tokens.tolist(), range(1, 30))], 1.0)
    torch.testing.assert_close(fused, plain, rtol=0, atol=1e-4)


def test_situ_is_capped_at_100():
    expected = 4 * torch.tensor(0.25).tanh() * torch.tensor(1.0).sigmoid() * 25 * torch.tensor(0.08).tanh()
    assert situ_glu(torch.tensor([[1, 2], [1e4, -1e4]])).flatten().tolist() == pytest.approx([expected.item(), -100])


def test_a_layer_reads_the_embedding_the_finished_blocks_and_its_own_block_so_far():
    seen = []

    def layer(index, sources):
        seen.append(sources.tolist())
        return torch.tensor(10 ** (index + 1))

    assert through_blocks(torch.tensor(1), 3, 2, layer).tolist() == [1, 110, 1000]
    assert seen == [[1], [1, 10], [1, 110]]
    sources, query = torch.tensor([[3.0, 3.0], [-1.0, 1.0]]), torch.tensor([torch.tensor(3.0).log() / 2, 0])
    assert mix(sources, query, None, 0).tolist() == pytest.approx([2, 2.5])


def test_the_bias_chooses_experts_and_does_not_weigh_them():
    chosen, weights, _ = route(torch.tensor([[0.6, 0.5, 0.2]]).logit(), torch.tensor([0, 0, 0.35]), 2)
    assert (chosen.tolist(), weights[0].tolist()) == ([[0, 2]], pytest.approx([0.75, 0.25]))


def test_generation_with_a_cache_and_left_padding_equals_the_plain_pass():
    torch.manual_seed(0)
    model, tokens = AutoModelForCausalLM.from_config(model_config("k3_mini")).double(), torch.randint(32, (2, 20))
    real = torch.arange(20) >= torch.tensor([[0], [7]])
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    done = model.generate(tokens, attention_mask=real, **options)
    assert done.cache.layers[2].keys.shape == (2, 1, 24, 32)
    for row, start in enumerate((0, 7)):
        plain = model(done.sequences[row, None, start:]).logits[0, -6:-1]
        assert torch.allclose(torch.stack(done.logits)[:, row].double(), plain, atol=1e-5)


def test_an_export_generates_without_ninefold(tmp_path, long_trial):
    # The default run loads one in test_export.py, which starts a single process for every family.
    config = model_config("k3_mini", renderer().vocabulary_size)
    save_checkpoint(tmp_path / "model", config, random_weights(config), renderer())
    export(tmp_path / "model", tmp_path / "export", quantized=True, packed=False)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_NINEFOLD, "export"], capture_output=True, **as_a_user(tmp_path)
    )
    expected = load_model(tmp_path / "export").generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8)
    assert done.stdout.strip() == str(expected.tolist()), done.stderr
