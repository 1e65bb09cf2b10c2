import pytest
import torch

from ninefold.rl.learner.optim import Muon, OptimConfig, build_optimizers, learning_rate
from support import model_config, random_weights


def updates(make_optimizer, gradients):
    weight = torch.zeros_like(gradients[0])
    optimizer = make_optimizer([weight])
    for weight.grad in gradients:
        optimizer.step()
    return weight


def own(weights):
    return Muon(weights, lr=0.1, momentum=0.9, weight_decay=0.1)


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


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_muon_gets_attention_and_experts_and_adamw_the_rest(family):
    masters = random_weights(model_config(family))
    _, muon = build_optimizers(OptimConfig(), masters)
    names = {name for name, weight in masters.items() if any(weight is w for w in muon.param_groups[0]["params"])}
    assert names == {name for name in masters if "_proj" in name}
    assert len(build_optimizers(OptimConfig(kind="adamw"), masters)) == 1


def test_the_rate_rises_holds_and_falls():
    config = OptimConfig(lr=1.0, warmup_steps=1, decay_share=0.5)
    assert [learning_rate(config, step, 8) for step in range(8)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
