"""Choosing how a model runs, and refusing the settings that it cannot support."""

import logging
from dataclasses import replace

from ninefold.core.errors import InputError
from ninefold.core.settings import not_none
from ninefold.pipeline.checks.pictures import is_encoder_frozen
from ninefold.pipeline.config import Config
from ninefold.rl.inference.engines import cache_size
from ninefold.rl.models.families.registry import family_of, why_not_fused
from ninefold.rl.models.forward.experts import expert_count
from ninefold.rl.models.hardware import choose_precision
from ninefold.rl.models.policy import PolicySpec, check_supported, meta_model, saved_tensors
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.declarations import declares_weights_only

_log = logging.getLogger(__name__)


def policy_spec(config: Config, base: StartingModel, device: str) -> PolicySpec:
    """Return how the run builds its policies. Raises InputError for a setting that the model cannot support."""
    check_supported(base.config, config.quant != "none")
    spec = PolicySpec(
        config=base.config,
        vocabulary_size=base.renderer.vocabulary_size,
        quantize=config.quant == "mxfp4",
        precision=choose_precision(config.precision, device),
        device=device,
        micro_batch_tokens=config.micro_batch_tokens,
        fast_path=config.fast_path,
        share_prefixes=config.share_prefixes,
        recompute=config.learner.recompute,
        max_context=config.max_context,
        weights_only=_is_weights_only(config, base),
        frozen_encoder=is_encoder_frozen(config, base),
    )
    if spec.fast_path and spec.tier == "plain":
        _log.warning("%s trains on the plain path, which is several times slower: %s.", config.model, spec.why_plain())
        spec = replace(spec, fast_path=False)
    elif spec.tier == "general":
        _log.info("%s runs transformers' own layers over token trees.", config.model)

    for key in _keys_that_need_fusing(config, base):
        if spec.tier == "plain":
            raise InputError(f"{key}: needs a model on the fast path, with the fused decoder")
        if spec.tier == "general":
            raise InputError(f"{key}: needs the fused decoder, and {why_not_fused(base.config)}")
    if config.rollout.routing_replay and not (spec.tier == "fused" and family_of(base.config).router):
        raise InputError("rollout.routing_replay: needs a model with experts, on the fast path's fused decoder")
    _check_expert_parallel(config, base)
    return spec


def _check_expert_parallel(config: Config, base: StartingModel) -> None:
    ranks = config.learner.ranks
    size = config.learner.expert_parallel
    if size == 1:
        return
    if ranks % size:
        raise InputError(f"learner.expert_parallel: must divide learner.ranks, and {size} does not divide {ranks}")
    count = expert_count(saved_tensors(meta_model(base.config)))
    if not count:
        raise InputError(f"learner.expert_parallel: {config.model} has no routed experts")
    if count % ranks:
        raise InputError(
            f"learner.expert_parallel: {count} experts do not divide evenly among {ranks} learner.ranks; "
            "change the ranks, or set learner.expert_parallel=1"
        )


def _is_weights_only(config: Config, base: StartingModel) -> bool:
    """Decide whether quantisation leaves activations unrounded, and log why if the config did not say."""
    if config.quant == "none":
        return False
    uses_vllm = bool(config.rollout.vllm.urls)
    if uses_vllm and config.quant_activations == "mxfp8":
        _log.warning("quant_activations=mxfp8: vLLM does not round activations, so it samples from another policy.")
    if config.quant_activations:
        return config.quant_activations == "none"
    if uses_vllm:
        _log.info("vLLM does not round activations, so nothing in this run does: quant_activations=none.")
        return True
    if declares_weights_only(base.config):
        _log.info("%s was trained with unrounded activations, and runs so: quant_activations=none.", config.model)
        return True
    return False


def _keys_that_need_fusing(config: Config, base: StartingModel) -> list[str]:
    """Return the keys that are set and work only with the fused decoder. Also refuses those that LoRA rules out."""
    keys = []
    if config.learner.ranks > 1:
        keys.append("learner.ranks")
    if config.learner.recompute:
        keys.append("learner.recompute")
    has_biases = any(name.endswith("e_score_correction_bias") for name in saved_tensors(meta_model(base.config)))
    stages = ["sft", "rl", "warmup", "mopd"]
    if config.pretrains:
        stages.append("pretrain")
    for stage in stages:
        optim = getattr(config, stage).optim
        if config.lora.rank and optim.per_head:
            raise InputError(f"{stage}.optim.per_head: is for whole weights, and not for LoRA's factors")
        corrections = []
        if optim.qk_clip:
            corrections.append(f"{stage}.optim.qk_clip")
        # A model with no router biases to balance loses nothing by the setting.
        if optim.balance and has_biases:
            corrections.append(f"{stage}.optim.balance")
        if config.lora.rank and corrections:
            raise InputError(f"{corrections[0]}: changes the base weights, which LoRA keeps fixed")
        keys += corrections
    return keys


def within_cache(config: Config, spec: PolicySpec) -> PolicySpec:
    """Return the spec if the engine's KV cache holds one context. If not, the general tier gives way to the plain path.

    Raises InputError for the fused tier.
    """
    if spec.tier == "plain" or config.rollout.vllm.urls:
        return spec
    tokens, states = cache_size(spec, not_none(config.rollout.cache_megabytes))
    if not states:
        raise InputError("rollout.cache_megabytes: half of it must hold at least one KDA state")
    if tokens >= not_none(config.max_context):
        return spec
    shortfall = f"holds {tokens} tokens, and max_context is {config.max_context}"
    if spec.tier == "fused":
        raise InputError(f"rollout.cache_megabytes: {shortfall}")
    _log.warning("%s trains on the slower plain path, since rollout.cache_megabytes %s.", config.model, shortfall)
    return replace(spec, fast_path=False)
