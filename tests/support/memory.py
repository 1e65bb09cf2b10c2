"""Memory plans for models of real sizes, with no data, tokenizer or weights."""

import functools

import yaml

from benchmarks.gpu.models import model_config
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

_LIKE_4B = {"Qwen3-8B": {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}}
_PROMPT = 1024


def real_config(name, **changes):
    """The config of a model by its name on the hub."""
    shape = name.removeprefix("Qwen/")
    if shape in _LIKE_4B:
        return model_config("Qwen3-4B", dtype="bfloat16", **_LIKE_4B[shape] | changes)
    return model_config(shape, dtype="bfloat16", **changes)


@functools.cache
def _sizes(name):
    return model_sizes(real_config(name), quantize=True)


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
