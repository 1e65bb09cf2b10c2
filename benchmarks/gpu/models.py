"""Real models' shapes with random weights, so that nothing is downloaded."""

import itertools
import random
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ninefold.harnesses.tokens.scratch_tokenizer import TEMPLATE, byte_renderer
from ninefold.rl.inference.engine import GenerationRequest, StreamingEngine
from ninefold.rl.inference.engines import CacheSize, build_engine
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, Weights, meta_model, saved_tensors

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-4B": {
        **_QWEN3,
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "Qwen3-30B-A3B": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
    },
    "toy": {
        "model_type": "qwen3",
        "vocab_size": 512,
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "tie_word_embeddings": True,
    },
}
ROLLOUTS = 32
MICRO_BATCH_TOKENS = 8192
_MOST_NEW_TOKENS = 128


def model_config(name: str, **changes: Any) -> Any:
    """Return the transformers config of one of `SHAPES`."""
    return AutoConfig.for_model(**SHAPES[name] | changes)


def random_weights(config: Any, device: str) -> Weights:
    """Return bf16 weights, drawn on the device. transformers' own initialisation would take minutes on a CPU."""
    weights = {}
    for name, like in saved_tensors(meta_model(config)).items():
        weight = torch.empty(like.shape, dtype=torch.bfloat16, device=device)
        weights[name] = weight.fill_(1) if weight.ndim == 1 else weight.normal_(std=0.02)
    return weights


def random_tokens(config: Any, count: int, seed: int) -> list[int]:
    """Return token ids that share a prefix with no other seed's, except by chance."""
    return random.Random(seed).choices(range(config.vocab_size), k=count)


def random_samples(config: Any, count: int, length: int) -> list[TrainingSample]:
    """Return sequences that share nothing, and of which every token is trained."""
    return [TrainingSample(random_tokens(config, length + 1, seed), range(1, length + 1)) for seed in range(count)]


def decoding_engine(policy: Policy, contexts: Sequence[Sequence[int]], record_routes: bool = False) -> StreamingEngine:
    """Return an engine that has finished the prefill of every context, so that its next steps only decode."""
    size = CacheSize(sum(len(context) + _MOST_NEW_TOKENS for context in contexts), states=1)
    engine = build_engine(policy, (), size, record_routes)
    for id, context in enumerate(contexts):
        engine.submit(GenerationRequest(id, context, _MOST_NEW_TOKENS, seed=id, temperature=1.0))
    while len(engine.running()) < len(contexts):
        if engine.step():
            raise RuntimeError("a rollout ended before all had started")
    return engine


def transformers_model(config: Any, device: str) -> Any:
    """Return transformers' own model, in bf16."""
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_model(config: Any, device: str, folder: Path) -> None:
    """Write a folder that a run can start from, with a tokenizer of made-up words that fills the vocabulary."""
    special = byte_renderer().tokenizer
    special_tokens = list(special.get_added_vocab())
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    vocabulary = dict(zip(tokens, range(config.vocab_size - len(special_tokens)), strict=False))
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special.eos_token, chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)
    transformers_model(config, device).save_pretrained(folder)
