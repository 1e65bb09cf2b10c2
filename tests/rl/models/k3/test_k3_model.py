import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from ninefold.rl.models import qat
from ninefold.rl.models.k3.configuration import KDA, MLA, K3MiniConfig
from ninefold.rl.models.k3.residuals import mix, through_blocks
from ninefold.rl.models.k3.routing import route
from ninefold.rl.models.k3.situ import situ_glu
from ninefold.rl.models.policy import meta_model
from ninefold.rl.models.storage.checkpoint import load_model, save_checkpoint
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
    model = meta_model(config := K3MiniConfig())
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    total, routed = sum(sizes.values()), sum(sizes[name] for name in qat.quantized_weights(model))
    active = total - routed + routed * config.num_experts_per_tok / config.num_experts
    print(f"{total / 1e12:.4f}T in all, and {active / 1e9:.1f}B active")
    kinds = [type(layer.self_attn).__name__ for layer in model.model.layers]
    assert (kinds.count("DeltaAttention"), kinds.count("LatentAttention")) == (69, 24)
    assert config.layer_types[-5:] == [KDA, KDA, KDA, MLA, MLA]
    assert (total, active) == pytest.approx((2.78e12, 104e9), rel=0.03)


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
    assert mix(sources, query, 0).tolist() == pytest.approx([2, 2.5])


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
