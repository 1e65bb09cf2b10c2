"""Working out the settings that were left unset, from the model, the data and the machine."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ninefold.core.machine import local_cpus
from ninefold.core.settings import not_none
from ninefold.envs.sources import ListedSource, MixedSource
from ninefold.pipeline.checks.dry_run import SHORT_BYTES, Measurements, Size
from ninefold.pipeline.config import Config
from ninefold.pipeline.datasets import Sources
from ninefold.rl.models.policy import meta_model
from ninefold.rl.models.scratch import SCRATCH_MODELS
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.rollout.domains import DomainConfig

_SCRATCH_CONTEXT = 4096
_UNSTATED_CONTEXT = 32768
_HEADROOM = 2
"""A policy may take this many times the tokens of the data's longest solution."""
_UNSOLVED_TOOL_TOKENS = 4096
_THINKING_TOKENS = 8192
_TOOL_CONTEXT = 4096
_OUTSIDE_AGENT_CONTEXT = 16384
_GENERATED_ROWS = (256, 2048)
"""Generated tasks count for as many rows as the largest file has, within these bounds."""
_MOST_TRAJECTORIES = 2048
_SFT_EPOCHS = 2
# The rates suit a model of this size. The power takes RL's to 1e-6 at 7B parameters, which is usual there.
_RATES = {"pretrain": 2e-4, "sft": 2e-4, "rl": 2e-5, "warmup": 1e-4, "mopd": 2e-5}
_RATES_PARAMETERS = 135e6
_RATES_POWER = 0.75
_LORA_RATE_FACTOR = 10


def with_first_sizes(config: Config) -> Config:
    """Return the config with what is needed before any data is read: the actors' cores, and a new model's context."""
    cores = config.hardware.cpus if config.hardware.is_described else local_cpus()
    cpus = config.rollout.cpus_per_actor or max(1, cores // config.rollout.actors)
    context = config.max_context or (_SCRATCH_CONTEXT if config.model in SCRATCH_MODELS else None)
    return replace(config, max_context=context, rollout=replace(config.rollout, cpus_per_actor=cpus))


def model_context(model: Any) -> int | None:
    """Return the most tokens that a model takes, if its transformers config says."""
    return getattr(model, "max_position_embeddings", None)


def widest_context(config: Config, base: StartingModel) -> int:
    """Return the context that the data must fit in."""
    return config.max_context or model_context(base.config) or _UNSTATED_CONTEXT


def with_lengths(config: Config, base: StartingModel, measured: Measurements, with_tools: Collection[str]) -> Config:
    """Return the config with each domain's `max_tokens`, and a `max_context` that has room for them."""
    window = widest_context(config, base)
    domains = {}
    needs = [measured.conversation, _OUTSIDE_AGENT_CONTEXT if measured.outside_agents else 0]
    for name, domain in config.domains.items():
        sizes = {env: size for (owner, env), size in measured.tasks.items() if owner == name}
        wanted = max(_token_cap(size, env in with_tools, base.renderer.thinks) for env, size in sizes.items())
        if measured.outside_agents.intersection(sizes):
            wanted = max(wanted, _UNSOLVED_TOOL_TOKENS)
        domains[name] = replace(domain, max_tokens=domain.max_tokens or min(wanted, window))
        for env, size in sizes.items():
            cap = not_none(domains[name].caps(env)[0])
            if env in with_tools:
                # A policy may look at more than the solver does.
                needs.append(max(_TOOL_CONTEXT, 4 * size.read + cap))
            else:
                needs.append(size.read + cap)
    context = config.max_context or min(window, _round_up(max(needs)))
    return replace(config, domains=domains, max_context=context)


def sft_context(config: Config, base: StartingModel, measured: Measurements, with_tools: Collection[str]) -> int:
    """Return the window that demonstrations are written for. Unless `max_context` is set, it follows the data alone.

    So raising a cap on sampling does not redo the cold start.
    """
    domains = {name: replace(domain, max_tokens=None, mix={}) for name, domain in config.domains.items()}
    return not_none(with_lengths(replace(config, domains=domains), base, measured, with_tools).max_context)


def _token_cap(size: Size, has_tools: bool, thinks: bool) -> int:
    """Return the most tokens that an episode of one environment may sample."""
    least = SHORT_BYTES
    if thinks:
        least = _THINKING_TOKENS
    elif has_tools and not size.written:
        least = _UNSOLVED_TOOL_TOKENS
    return max(least, _round_up(_HEADROOM * size.written))


def _round_up(tokens: int) -> int:
    """Round up, so that a small change to the data seldom changes a limit."""
    return 256 * math.ceil(tokens / 256)


def with_steps(config: Config, sources: Mapping[str, Sources], conversations: int) -> Config:
    """Return the config with each stage's length, in passes over the data."""
    in_files = max(_file_rows(own.tasks) for own in sources.values()) or _GENERATED_ROWS[1]
    generated = min(max(in_files, _GENERATED_ROWS[0]), _GENERATED_ROWS[1])
    rows = {name: _rows(own.tasks, generated) for name, own in sources.items()}
    sft_passes = [conversations / config.sft.file_batch]
    for name, domain in config.domains.items():
        if domain.sft_batch:
            sft_passes.append(_rows(sources[name].shown, generated) / domain.sft_batch)
    # A teacher's episodes may be all that the cold start has.
    sft_pass = max(sft_passes) or config.teacher.episodes / config.teacher.batch
    trajectories = config.trajectories.per_expert or min(max(rows.values()), _MOST_TRAJECTORIES)
    distilled = sum(min(count, _MOST_TRAJECTORIES) for count in rows.values()) * len(config.efforts)
    return replace(
        config,
        domains={name: _with_expert_steps(config, domain, rows[name]) for name, domain in config.domains.items()},
        sft=_with_steps(config.sft, _SFT_EPOCHS * sft_pass),
        trajectories=replace(config.trajectories, per_expert=trajectories),
        warmup=_with_steps(config.warmup, trajectories / config.warmup.batch_per_expert),
        mopd=_with_steps(config.mopd, distilled / config.mopd.prompts),
    )


def _with_expert_steps(config: Config, domain: DomainConfig, rows: int) -> DomainConfig:
    """Set each expert's steps. The first makes one pass over the rows, and each later one half a pass."""
    experts = {}
    for position, (effort, expert) in enumerate(domain.experts.items()):
        passes = 0.5 if position else 1
        expert = replace(expert, steps=config.rl.steps or expert.steps)
        experts[effort] = _with_steps(expert, passes * rows / config.rl.prompts)
    return replace(domain, experts=experts)


def _with_steps(section: Any, steps: float) -> Any:
    return replace(section, steps=section.steps or math.ceil(steps))


def _file_rows(source: MixedSource) -> int:
    return sum(len(part.train) for part in source.sources if isinstance(part, ListedSource))


def _rows(source: MixedSource, generated: int) -> int:
    """Return how many draws it takes to go through every part of a mix. A generator counts for `generated` rows."""
    rows = [len(part.train) if isinstance(part, ListedSource) else generated for part in source.sources]
    total = sum(source.weights)
    return max(math.ceil(count * total / weight) for count, weight in zip(rows, source.weights, strict=True))


def with_rates(config: Config, base: StartingModel) -> Config:
    """Return the config with each stage's learning rate. A larger model takes a lower one."""
    parameters = sum(weight.numel() for weight in meta_model(base.config).parameters())
    factor = min(1.0, (_RATES_PARAMETERS / parameters) ** _RATES_POWER)
    if config.lora.rank:
        factor *= _LORA_RATE_FACTOR
    stages = {}
    for name, rate in _RATES.items():
        stage = getattr(config, name)
        lr = stage.optim.lr or float(f"{rate * factor:.1e}")
        stages[name] = replace(stage, optim=replace(stage.optim, lr=lr))
    return replace(config, **stages)
