"""Opening a model to serve it: its quantisation, its precision, its cache and its sampling defaults."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import psutil
import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError

from ninefold.core.errors import InputError, first_line
from ninefold.core.settings import not_none, setting
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.inference.engines import CacheSize, cache_size
from ninefold.rl.models.hardware import PRECISIONS, choose_device, choose_precision
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.declarations import QUANTIZATION, declares_weights_only, mx_formats
from ninefold.rl.models.storage.text_config import read_config

_log = logging.getLogger(__name__)
_CONTEXT_IF_UNDECLARED = 8192
_CACHED_CONTEXTS = 32
_SHARE_OF_FREE_MEMORY = 0.25
_PREFILL_TOKENS = 1024
"""No further request joins a step that reads this many tokens, so that a burst does not stall the running ones."""
_EFFORTS = TypeAdapter(dict[str, str])
_UNUSED_DEFAULTS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_p": 0, "typical_p": 1, "num_beams": 1}


@dataclass
class ServedModelConfig:
    """The keys that `ninefold serve` and `ninefold chat` share."""

    model: str | None = None
    """An export, a stage's checkpoint, or any transformers model: a folder or a hub name. It is required."""
    effort: str | None = None
    """The reasoning effort of a request that names none. With null, an export takes its highest."""
    temperature: float | None = setting(None, at_least=0, at_most=2)
    """The temperature of a request that names none. With null, that of the model's generation_config.json."""
    max_tokens: int | None = setting(None, at_least=1)
    """The most tokens in a reply whose request sets no limit. With null, the model's own limit, or its context."""
    quant: str | None = setting(None, choices=("mxfp4", "none"))
    """`mxfp4` runs MXFP4 weights. With null, a model runs as its config says it was trained."""
    quant_activations: str | None = setting(None, choices=("mxfp8", "none"))
    """What the inputs of those weights are rounded to. With null, `mxfp8`, unless the model was trained with `none`."""
    device: str = setting("auto", choices=("auto", "cpu", "cuda"))
    """Where the model runs. `auto` takes CUDA if PyTorch sees a GPU."""
    precision: str = setting("auto", choices=("auto", *PRECISIONS))
    """The dtype of matmuls. `auto` takes fp32 on a CPU, and bf16 on a GPU that has it."""
    max_context: int | None = setting(None, at_least=2)
    """The most tokens in a prompt and its reply. With null, the model's own limit, or as many as the cache holds."""
    cache_megabytes: float | None = setting(None, above=0)
    """The KV cache, which limits how many requests run at once. With null, 32 whole contexts or a quarter of the free
    memory, whichever is less."""
    cuda_graphs: bool = True
    """Whether to decode under CUDA graphs on a GPU. Turn it off if capturing one fails."""


class Sampling(NamedTuple):
    """How to sample for a request that does not say."""

    temperature: float
    top_p: float
    top_k: int
    max_tokens: int | None


def is_quantized(config: Any) -> bool:
    """Whether a model was trained with MXFP4 weights, to judge by its config."""
    recorded = getattr(config, QUANTIZATION, None)
    if recorded and recorded != mx_formats(weights_only=declares_weights_only(config)):
        raise InputError(f"model: its {QUANTIZATION} is {recorded}, which this version cannot run; set quant")
    # An earlier export says so only by being packed. Other packings are other people's formats.
    packing = getattr(config, "quantization_config", None) or {}
    return bool(recorded) or packing.get("format") == "mxfp4-pack-quantized"


def serving_renderer(base: StartingModel) -> Renderer:
    """Return the model's renderer. An earlier export has its efforts in efforts.json, and not in its template."""
    renderer = base.renderer
    path = not_none(base.folder) / "efforts.json"
    if renderer.chat.template.efforts or not path.is_file():
        return renderer
    try:
        efforts = _EFFORTS.validate_python(json.loads(path.read_bytes())["messages"])
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"model: cannot read each effort's message from {path}") from None
    return renderer.with_template(replace(renderer.chat.template, efforts=efforts))


def default_sampling(stored: Mapping[str, Any], config: ServedModelConfig) -> Sampling:
    """Read generation_config.json. As in transformers, a model that does not ask for sampling is greedy."""
    unused = [key for key, neutral in _UNUSED_DEFAULTS.items() if stored.get(key, neutral) != neutral]
    if unused:
        _log.warning("generation_config.json sets %s, which is not applied.", ", ".join(unused))
    samples = stored.get("do_sample", "temperature" in stored)
    temperature = stored.get("temperature", 1.0) if samples else 0.0
    return Sampling(
        temperature=temperature if config.temperature is None else config.temperature,
        top_p=stored.get("top_p", 1.0),
        top_k=max(stored.get("top_k", 0), 0),
        max_tokens=config.max_tokens or stored.get("max_new_tokens"),
    )


def load_policy(base: StartingModel, config: ServedModelConfig) -> Policy:
    """Build the policy that training would, and read its weights."""
    device = choose_device(config.device)
    precision = "fp32" if (config.precision, device) == ("auto", "cpu") else choose_precision(config.precision, device)
    declared = getattr(base.config, "max_position_embeddings", None)
    if declared and config.max_context and config.max_context > declared:
        raise InputError(f"max_context: must be at most the model's own {declared}, not {config.max_context}")
    activations = config.quant_activations
    spec = PolicySpec(
        config=base.config,
        vocabulary_size=base.renderer.vocabulary_size,
        # `base.config` no longer says how the weights were packed.
        quantize=config.quant == "mxfp4" if config.quant else is_quantized(read_config(not_none(base.folder))),
        precision=precision,
        device=device,
        micro_batch_tokens=_PREFILL_TOKENS,
        max_context=config.max_context or declared or _CONTEXT_IF_UNDECLARED,
        weights_only=activations == "none" if activations else declares_weights_only(base.config),
    )
    policy = Policy(spec)
    try:
        policy.load(base.weights())
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"model: cannot load the weights of {config.model}: {first_line(error)}") from error
    return policy


def choose_cache(spec: PolicySpec, config: ServedModelConfig) -> CacheSize:
    """Return the size of the engine's cache."""
    context = not_none(spec.max_context)
    wanted = CacheSize(_CACHED_CONTEXTS * context, 4 * _CACHED_CONTEXTS)
    if spec.tier == "plain":
        # transformers sizes its own cache.
        return wanted
    free = torch.cuda.mem_get_info()[0] if spec.device == "cuda" else psutil.virtual_memory().available
    size = cache_size(spec, config.cache_megabytes or _SHARE_OF_FREE_MEMORY * free / 2**20)
    needed = config.max_context or 2
    if size.tokens < needed or not size.states:
        raise InputError(f"cache_megabytes: the cache is too small for a context of {needed} tokens")
    return size if config.cache_megabytes else CacheSize(*map(min, size, wanted))
