"""Memory plans for models of real sizes, with no data, tokenizer or weights."""

import functools

import yaml
from transformers import AutoConfig

from ninefold.pipeline.checks.grid import select_grid
from ninefold.pipeline.checks.sizing import with_first_sizes
from ninefold.pipeline.memory.fitting import with_value
from ninefold.pipeline.memory.model import model_sizes
from ninefold.pipeline.memory.plan import Setup
from ninefold.pipeline.memory.workload import DataSizes, Episodes
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.training.nodes import device_of
from ninefold.rl.training.placement import place
from support.runs import compose

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 40960}
_DENSE = {"model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8}
_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
REAL_SIZES = {
    "Qwen/Qwen3-4B": _DENSE | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "Qwen/Qwen3-8B": _DENSE | {"hidden_size": 4096, "intermediate_size": 12288},
    "Qwen/Qwen3-30B-A3B": {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48}
    | {"num_key_value_heads": 4, **_EXPERTS},
}
_PROMPT = 1024


def real_config(name, **changes):
    return AutoConfig.for_model(**_QWEN3 | REAL_SIZES[name] | changes)


@functools.cache
def _sizes(name):
    return model_sizes(real_config(name))


# Hydra is slow, so each experiment is composed once.
_experiment = functools.cache(lambda name: compose("rollout.vllm.urls=[]", experiment=name))


def described(*words, experiment="gpu"):
    """Return the setup of an experiment on the hardware that `words` describe, with tasks that may fill a context."""
    config = _experiment(experiment)
    for word in words:
        key, _, value = word.partition("=")
        config = with_value(config, key, yaml.safe_load(value))
    config = with_first_sizes(select_grid(config))
    nodes = config.hardware.described_nodes()
    placement = place(config.placement, config.rollout, config.learner, nodes, device_of(nodes, config.device))
    model = real_config(config.model)
    spec = PolicySpec(
        model,
        model.vocab_size,
        quantize=config.quant == "mxfp4",
        precision=placement.precision(config.precision),
        device=placement.device,
        micro_batch_tokens=config.micro_batch_tokens,
        recompute=config.learner.recompute,
    )
    context = config.max_context
    usual = Episodes(_PROMPT // 4, _PROMPT // 4, _PROMPT, _PROMPT // 4)
    data = DataSizes(usual, Episodes(_PROMPT, context - _PROMPT, context, _PROMPT))
    return Setup(config, spec, placement, _sizes(config.model), data)
