"""Models with random weights, sized by config."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.k3.configuration import K3MiniConfig
from ninefold.rl.models.policy import Weights
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import weights_of
from ninefold.rl.models.vision.config import VisionConfig
from ninefold.rl.models.vision.moonvit import MoonViTFormat, moonvit_sizes

SCRATCH_MODELS = ("tiny_moe", "k3_mini")


@dataclass
class ScratchConfig:
    """The sizes of a model that starts from random weights: `model=tiny_moe` or `model=k3_mini`."""

    width: int = setting(128, at_least=32)
    """The hidden size."""
    layers: int = setting(3, at_least=1)
    """The number of layers."""
    heads: int = setting(4, at_least=1)
    """Attention heads in each layer."""
    head_width: int = setting(32, at_least=2)
    """The size of one attention head."""
    experts: int = setting(4, at_least=1)
    """Routed experts in each MoE layer."""
    experts_per_token: int = setting(2, at_least=1)
    """How many of the routed experts each token uses."""
    expert_width: int = setting(64, at_least=1)
    """The intermediate size of one expert."""
    embedding_scale: float = setting(1.0, above=0)
    """Multiplies the embeddings' starting weights."""
    output_scale: float = setting(1.0, above=0)
    """Multiplies the starting weights of each attention's and MLP's last matrix. With these small and the embeddings
    large, each layer sees the tokens clearly from the first step."""
    max_vocabulary: int = setting(2048, at_least=256)
    """The most tokens in the tokenizer that is trained for the model."""
    layers_per_block: int = setting(2, at_least=1)
    """For `k3_mini` only: layers in each block of attention residuals."""
    attention_latent: int = setting(32, at_least=1)
    """For `k3_mini` only: the size of the latent that MLA caches for each token."""
    query_latent: int = setting(64, at_least=1)
    """For `k3_mini` only: the rank that MLA's queries pass through."""
    shared_key_width: int = setting(32, at_least=0)
    """For `k3_mini` only: MLA's extra query and key channels in each head. All heads share the key's. A CPU samples
    fastest if this and `attention_latent` add up to 16, 32, 64 or 128."""
    expert_latent: int = setting(64, at_least=1)
    """For `k3_mini` only: the size of the latent space that the routed experts work in."""
    shared_experts: int = setting(1, at_least=1)
    """For `k3_mini` only: experts that every token uses, beside the routed ones."""
    dense_width: int = setting(128, at_least=1)
    """For `k3_mini` only: the intermediate size of the first layer's MLP, which has no experts."""


def from_scratch(
    name: str, sizes: ScratchConfig, tokenizer: Any, max_context: int, seed: int, vision: VisionConfig | None = None
) -> StartingModel:
    """Return a new model of a kind in `SCRATCH_MODELS`. Its weights are drawn from `seed` when they are asked for.

    With `vision`, it is a `k3_mini` that has an encoder of those sizes.
    """
    if sizes.experts_per_token > sizes.experts:
        raise InputError("scratch.experts_per_token: must not be more than scratch.experts")
    renderer = Renderer(tokenizer, pictures=MoonViTFormat(vision.patch) if vision else None)
    settings: dict[str, Any] = {
        "vocab_size": -(-renderer.vocabulary_size // 64) * 64,
        "hidden_size": sizes.width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "head_dim": sizes.head_width,
        "num_experts": sizes.experts,
        "num_experts_per_tok": sizes.experts_per_token,
        "moe_intermediate_size": sizes.expert_width,
        "tie_word_embeddings": True,
        "initializer_range": 0.5 * sizes.width**-0.5,
        "max_position_embeddings": max_context,
        "eos_token_id": renderer.end_of_turn,
    }
    if vision:
        settings["vision"] = moonvit_sizes(vision)
        settings["image_token_id"] = tokenizer.convert_tokens_to_ids(MoonViTFormat.placeholder)
    make_config = _k3_mini if name == K3MiniConfig.model_type else _qwen3_moe
    config = make_config(sizes, settings)

    def weights() -> Weights:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = AutoModelForCausalLM.from_config(config)
        _rescale(model, sizes)
        return weights_of(model)

    return StartingModel(config, renderer, weights)


@torch.no_grad()
def _rescale(model: Any, sizes: ScratchConfig) -> None:
    # A norm follows a latent MoE's experts, so the last matrix there is the one that leaves the latent space.
    experts_last = ".from_latent" if isinstance(model.config, K3MiniConfig) else ".experts.down_proj"
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            weight.mul_(sizes.embedding_scale)
        elif name.endswith((".o_proj.weight", ".down_proj.weight")) or experts_last in name:
            weight.mul_(sizes.output_scale)
        elif name == "vision.projector.norm.weight":
            # So that a picture's embeddings start as large as a word's.
            weight.mul_(sizes.embedding_scale * model.config.initializer_range)


def _qwen3_moe(sizes: ScratchConfig, settings: dict[str, Any]) -> Any:
    if sizes.head_width % 2:
        raise InputError("scratch.head_width: must be even")
    return Qwen3MoeConfig(num_key_value_heads=sizes.heads, norm_topk_prob=True, **settings)


def _k3_mini(sizes: ScratchConfig, settings: dict[str, Any]) -> Any:
    if sizes.layers < 2:
        raise InputError("scratch.layers: k3_mini needs at least 2, since its first has no experts")
    return K3MiniConfig(
        layers_per_block=sizes.layers_per_block,
        kv_lora_rank=sizes.attention_latent,
        q_lora_rank=sizes.query_latent,
        qk_rope_head_dim=sizes.shared_key_width,
        moe_latent_size=sizes.expert_latent,
        num_shared_experts=sizes.shared_experts,
        intermediate_size=sizes.dense_width,
        **settings,
    )
