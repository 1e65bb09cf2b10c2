"""Models with random weights."""

import pytest
import torch

from ninefold.rl.models.scratch import SCRATCH_MODELS, ScratchConfig, from_scratch
from support.runs import smoke_plan


@pytest.mark.parametrize("name", SCRATCH_MODELS)
def test_the_scales_change_only_the_embeddings_and_each_blocks_last_matrix(name):
    tokenizer = smoke_plan().base.renderer.tokenizer
    plain = from_scratch(name, ScratchConfig(), tokenizer, 64, seed=0).weights()
    scaled = from_scratch(name, ScratchConfig(embedding_scale=4, output_scale=0.5), tokenizer, 64, seed=0).weights()
    changed = {key for key in plain if not torch.equal(plain[key], scaled[key])}
    ratios = {key.removesuffix(".weight").rpartition(".")[2]: scaled[key].norm() / plain[key].norm() for key in changed}
    after_the_latent_norm = {"from_latent": 0.5} if name == "k3_mini" else {}
    assert ratios == {"embed_tokens": 4, "o_proj": 0.5, "down_proj": 0.5} | after_the_latent_norm
