"""Small random models, and what runs them."""

import random
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ninefold.rl.inference.hf_engine import HFEngine
from ninefold.rl.inference.hybrid_cache import HybridCache
from ninefold.rl.inference.kv_cache import TreeCache
from ninefold.rl.inference.tree_engine import TreeEngine
from ninefold.rl.models.checkpoint import weights_of
from ninefold.rl.models.forward.decoder import is_hybrid
from ninefold.rl.models.lora import Lora, LoraConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from support.runs import renderer

_HYBRID = {"kv_lora_rank": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODEL_SIZES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "k3_mini": {"num_hidden_layers": 3, "layers_per_block": 2, "head_dim": 16, "moe_latent_size": 32, **_HYBRID},
    "kimi_linear": {
        **{"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 16, "linear_num_heads": 2},
        **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_key_value_heads": 4},
        **{"pad_token_id": None, **_HYBRID},
    },
}
PLAIN_SIZES = {
    "gemma2": {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0, "pad_token_id": None},
    "gpt2": {"n_inner": 64},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "phi3": {"pad_token_id": None},
}


def model_config(family="llama", vocabulary=32, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    return AutoConfig.for_model(family, vocab_size=vocabulary, **sizes | (MODEL_SIZES | PLAIN_SIZES)[family] | changes)


def random_weights(config, seed=0):
    torch.manual_seed(seed)
    return weights_of(AutoModelForCausalLM.from_config(config))


def make_policy(family="llama", vocabulary=32, seed=0, precision="fp64", quantize=True, head_rows=None, **spec):
    config = model_config(family, head_rows or vocabulary)
    spec = {"fast_path": family in MODEL_SIZES} | spec
    policy = Policy(PolicySpec(config, vocabulary, quantize, precision, **spec))
    policy.load(random_weights(config, seed))
    return policy


def make_lora(config):
    base = SimpleNamespace(config=config, renderer=renderer(), weights=lambda: random_weights(config))
    return Lora(LoraConfig(rank=2, alpha=4), base, "base", 0)


def grouped_rows():
    """Two groups with long prompts, whose members also share starts, repeat each other and skip observations."""
    rng, rows = random.Random(0), []
    for _ in range(2):
        prompt = rng.choices(range(32), k=40)
        replies = [rng.choices(range(2), k=rng.randint(1, 12)) for _ in range(5)]
        for reply in [*replies, replies[0]]:
            trained = [40 + index for index in range(len(reply)) if index % 5 < 3]
            rows.append(TrainingSample(prompt + reply, trained, [rng.gauss() for _ in trained], [-3.5] * len(trained)))
    return rng.sample(rows, len(rows))


def fixed_policy(logits, vocabulary=None):
    """A policy whose head gives these logits whatever it has read."""
    policy = make_policy(vocabulary=vocabulary or len(logits), head_rows=len(logits))
    row = torch.tensor(logits, dtype=torch.float64)
    policy.network.logits = lambda features: row.expand(len(features), -1)
    return policy


def make_engine(policy, stop_ids=(), cache_tokens=10_000, record_routes=False, states=64):
    if not policy.spec.fast_path:
        return HFEngine(policy, stop_ids)
    spec = policy.spec
    cache = HybridCache(spec, cache_tokens, states) if is_hybrid(spec.config) else TreeCache(spec, cache_tokens)
    return TreeEngine(policy, stop_ids, cache, record_routes)
