import pytest
import torch

from ninefold.rl.training.optim.optimizers import Muon, OptimConfig, build_optimizers, learning_rate
from support.models import model_config, random_weights


def updates(make_optimizer, gradients):
    weight = torch.zeros_like(gradients[0])
    optimizer = make_optimizer([weight])
    for weight.grad in gradients:
        optimizer.step()
    return weight


def own(weights):
    return Muon(dict.fromkeys(weights), lr=0.1, momentum=0.9, weight_decay=0.1)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_follows_torchs_on_a_matrix(shape):
    gradients = list(torch.randn(3, *shape, generator=torch.manual_seed(0)))
    theirs = updates(lambda w: torch.optim.Muon(w, lr=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"), gradients)
    # Torch's Newton-Schulz steps run in bf16.
    assert (updates(own, gradients) - theirs).norm() < 0.05 * theirs.norm()


def test_muon_takes_fused_experts_one_at_a_time():
    gradients = torch.randn(2, 3, 16, 32, generator=torch.manual_seed(0)) * torch.tensor([1, 100, 0.01])[:, None, None]
    apart = torch.stack([updates(own, list(gradients[:, expert])) for expert in range(3)])
    assert (updates(own, list(gradients)) - apart).norm() < 0.03 * apart.norm()


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "k3_mini", "kimi_linear"])
def test_muon_gets_attention_and_experts_and_adamw_the_rest(family):
    masters = random_weights(model_config(family))
    _, muon = build_optimizers(OptimConfig(), None, masters)
    names = {name for name, weight in masters.items() if any(weight is w for w in muon.param_groups[0]["params"])}
    assert names == {name for name in masters if "_proj" in name or "_latent.w" in name}
    assert len(build_optimizers(OptimConfig(kind="adamw"), None, masters)) == 1


def test_the_rate_rises_holds_and_falls():
    config = OptimConfig(lr=1.0, warmup_steps=1, decay_share=0.5)
    assert [learning_rate(config, step, 8) for step in range(8)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    config = OptimConfig(lr=1.0, decay_share=1.0, decay="cosine")
    assert [learning_rate(config, step, 3) for step in range(3)] == pytest.approx([1, 0.75, 0.25])


@pytest.mark.parametrize(
    ("family", "name", "rows"),
    [
        ("llama", "0.self_attn.k_proj", 16),
        ("llama", "0.self_attn.o_proj", 64),
        ("k3_mini", "0.self_attn.v_proj", 16),
        ("k3_mini", "2.self_attn.kv_b_proj", 16),
        ("kimi_linear", "1.self_attn.q_proj", 24),
    ],
)
def test_per_head_muon_takes_each_heads_block_alone(family, name, rows):
    config, name = model_config(family), f"model.layers.{name}.weight"
    gradient = random_weights(config)[name].double()
    gradient[:16] *= 100
    settings = OptimConfig(lr=0.1, weight_decay=0.1, per_head=True)
    together = updates(lambda w: build_optimizers(settings, config, {name: w[0]})[1], [gradient])
    assert torch.allclose(together, torch.cat([updates(own, [block]) for block in gradient.split(rows)]))
