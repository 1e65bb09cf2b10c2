"""Small random models, and what runs them."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ninefold.rl.inference.engines import CacheSize, build_engine
from ninefold.rl.models.lora import Lora, LoraConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import weights_of
from support.runs import renderer

_HYBRID = {"kv_lora_rank": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# The families of the fused tier. The next two tables have those of the general tier and of the plain path.
FUSED_SIZES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "k3_mini": {
        **{"num_hidden_layers": 3, "layers_per_block": 2, "head_dim": 16, "moe_latent_size": 32},
        **{"q_lora_rank": 24, "qk_rope_head_dim": 8, **_HYBRID},
    },
    "kimi_linear": {
        **{"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 16, "linear_num_heads": 2},
        **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_key_value_heads": 4},
        **{"pad_token_id": None, **_HYBRID},
    },
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GENERAL_SIZES = {
    "cohere": {},
    "gemma": {"head_dim": 16},
    "gemma3_text": {
        **{"head_dim": 16, "final_logit_softcapping": 2.0, "max_position_embeddings": 4096},
        **{"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    },
    "glm4": {"head_dim": 16},
    "gpt2": {"n_inner": 64, "num_key_value_heads": 4, "n_positions": 4096},
    "gpt_neox": {"num_key_value_heads": 4},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1},
    "mistral": {"sliding_window": 9},
    "olmo2": {},
    "phi3": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "glm4_moe": {"head_dim": 16, "n_routed_experts": 8, **_EXPERTS},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 32, **_EXPERTS},
}
PLAIN_SIZES = {
    "gemma2": {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "qwen3_5_text": {
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    },
}


def model_sizes(family, **changes):
    """The settings of a tiny model of a family."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    if family not in FUSED_SIZES:
        sizes["pad_token_id"] = None
    return sizes | (FUSED_SIZES | GENERAL_SIZES | PLAIN_SIZES).get(family, {}) | changes


def model_config(family="llama", vocabulary=32, **changes):
    return AutoConfig.for_model(family, vocab_size=vocabulary, **model_sizes(family, **changes))


def random_weights(config, seed=0):
    torch.manual_seed(seed)
    return weights_of(AutoModelForCausalLM.from_config(config))


def make_policy(family="llama", vocabulary=32, seed=0, precision="fp64", quantize=True, head_rows=None, **spec):
    config = model_config(family, head_rows or vocabulary)
    policy = Policy(PolicySpec(config, vocabulary, quantize, precision, **spec))
    policy.load(random_weights(config, seed))
    return policy


def make_lora(config):
    base = StartingModel(config, renderer(), lambda: random_weights(config))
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


def random_samples(rng, count, longest):
    """Samples that make a random token tree: each starts afresh, or forks from an earlier one, or repeats it."""
    rows = []
    for _ in range(count):
        earlier = rng.choice(rows) if rows and rng.random() < 0.85 else []
        start = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        length = rng.randint(max(len(start), 2), longest)
        rows.append(start + rng.choices(range(32), k=rng.choice([length, max(len(start), 2)]) - len(start)))
    return [TrainingSample(row, range(1, len(row))) for row in rows]


def fixed_policy(logits, vocabulary=None):
    """A policy whose head gives these logits whatever it has read."""
    policy = make_policy(vocabulary=vocabulary or len(logits), head_rows=len(logits))
    row = torch.tensor(logits, dtype=torch.float64)
    policy.network.logits = lambda features: row.expand(len(features), -1)
    return policy


def make_engine(policy, stop_ids=(), cache_tokens=10_000, record_routes=False, states=64):
    return build_engine(policy, stop_ids, CacheSize(cache_tokens, states), record_routes)


def complete(engine, *requests):
    """Run requests to their ends, and return their completions in order of id."""
    for request in requests:
        engine.submit(request)
    done = []
    while len(done) < len(requests):
        done += engine.step()
    return sorted(done, key=lambda completion: completion.id)
