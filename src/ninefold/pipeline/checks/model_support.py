"""Choosing how a model runs, and refusing the settings that it cannot support."""

import logging

from ninefold.core.errors import InputError
from ninefold.core.settings import known
from ninefold.pipeline.checks import sizing
from ninefold.pipeline.config import Config
from ninefold.rl.models.base import StartingModel
from ninefold.rl.models.forward.decoder import has_experts, why_not_covered
from ninefold.rl.models.hardware import choose_precision
from ninefold.rl.models.policy import PolicySpec, check_supported, meta_model, saved_tensors

_log = logging.getLogger(__name__)


def policy_spec(config: Config, base: StartingModel, device: str) -> PolicySpec:
    check_supported(base.config, config.quant != "none")
    if reason := why_not_covered(base.config):
        _log.warning(
            "%s trains on the plain path, which is several times slower. Of the fast one, %s.", config.model, reason
        )
    spec = PolicySpec(
        base.config,
        base.renderer.vocabulary_size,
        config.quant == "mxfp4",
        choose_precision(config.precision, device),
        device,
        config.micro_batch_tokens,
        config.fast_path and not reason,
        config.share_prefixes,
        config.learner.recompute,
    )
    biased = any(name.endswith("e_score_correction_bias") for name in saved_tensors(meta_model(base.config)))
    needs = {"learner.ranks": config.learner.ranks > 1, "learner.recompute": config.learner.recompute}
    for stage in ("sft", "rl", "warmup", "mopd", *["pretrain"] * bool(config.data.text)):
        optim = getattr(config, stage).optim
        # A model with no biases to balance loses nothing by the setting.
        own = {"qk_clip": bool(optim.qk_clip), "balance": optim.balance and biased}
        if config.lora.rank and optim.per_head:
            raise InputError(f"{stage}.optim.per_head: is for whole weights, and not for LoRA's factors")
        if config.lora.rank and (key := next((key for key in own if own[key]), None)):
            raise InputError(f"{stage}.optim.{key}: changes the base weights, which LoRA keeps fixed")
        needs |= {f"{stage}.optim.{key}": wanted for key, wanted in own.items()}
    for key, wanted in needs.items():
        if wanted and not spec.fast_path:
            raise InputError(f"{key}: needs a model on the fast path")
    if config.rollout.routing_replay and not (spec.fast_path and has_experts(base.config)):
        raise InputError("rollout.routing_replay: needs a model with experts, on the fast path")
    return spec


def check_cache(config: Config, spec: PolicySpec) -> None:
    if not spec.fast_path:
        return
    tokens, states = sizing.cache_size(spec, known(config.rollout.cache_megabytes))
    if not states:
        raise InputError("rollout.cache_megabytes: half of it must hold at least one KDA state")
    if tokens < known(config.max_context):
        raise InputError(f"rollout.cache_megabytes: holds {tokens} tokens, and max_context is {config.max_context}")
