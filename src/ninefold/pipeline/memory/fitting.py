"""Fitting a run into its memory: sizing the KV cache, and refusing a run with the settings that would fit."""

import functools
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import psutil

from ninefold.core.errors import InputError
from ninefold.core.settings import not_none
from ninefold.pipeline.config import Config
from ninefold.pipeline.memory.holdings import Part, token_bytes
from ninefold.pipeline.memory.plan import DevicePlan, MemoryPlan, Setup, gigabytes, plan_memory
from ninefold.rl.inference.engines import cache_size
from ninefold.rl.training.placement import place

Changes = dict[str, Any]
"""New values by their dotted keys."""

_PLAIN_CACHE_MEGABYTES = 1024.0
_CACHED_CONTEXTS = 64
_HOST_CACHE_SHARE = 0.25
_USABLE_SHARE = 0.95
"""An automatic cache leaves the rest of a device free."""
_HOST_ERROR = 0.15
"""A host's plan may be too high by this share."""
_SMALLEST_MICRO_BATCH = 256
_SHORTEST_CONTEXT = 1024
_log = logging.getLogger(__name__)


def with_teachers(setup: Setup) -> Setup:
    """Return the setup with one resident teacher, if that is left open and a device has no room for them all."""
    config = setup.config
    if config.resident_teachers or config.learner.ranks == 1:
        return setup
    least_cache = {} if config.rollout.cache_megabytes else {"rollout.cache_megabytes": _least_cache(setup)}
    devices = plan_memory(_changed(setup, least_cache)).devices
    if all(own.peak.total <= _USABLE_SHARE * (own.capacity or math.inf) for own in devices):
        return setup
    return _changed(setup, {"resident_teachers": 1})


def with_cache(setup: Setup) -> Config:
    """Return the config with a KV cache for many contexts, or for as many as the plan leaves room for."""
    config = setup.config
    if config.rollout.cache_megabytes:
        return config
    megabytes = _PLAIN_CACHE_MEGABYTES
    if setup.spec.tier != "plain":
        one_context = _one_context(setup)
        megabytes = math.ceil(max(one_context, min(_CACHED_CONTEXTS * one_context, _room_for_cache(setup))))
    return with_value(config, "rollout.cache_megabytes", megabytes)


def _least_cache(setup: Setup) -> float:
    """Return the fewest megabytes that `with_cache` would choose."""
    return _PLAIN_CACHE_MEGABYTES if setup.spec.tier == "plain" else _one_context(setup)


def _one_context(setup: Setup) -> float:
    """Return the megabytes of the smallest cache that a run accepts."""
    widest = max(token_bytes(spec) for spec in setup.sampled_specs if spec is setup.spec or spec.tier != "plain")
    return (not_none(setup.config.max_context) + 1) * widest / 2**20


def _room_for_cache(setup: Setup) -> float:
    """Return the most megabytes that every actor's cache can have."""
    smallest = _one_context(setup)
    plan = plan_memory(_changed(setup, {"rollout.cache_megabytes": smallest}))
    rooms = []
    for own in plan.devices:
        actors = sum(each.role == "actor" and each.device == own.device for each in setup.placement.processes)
        cached = [moment for moment in own.moments if moment.parts[Part.KV_CACHE]]
        if own.capacity and actors and cached:
            room = _USABLE_SHARE * own.capacity - max(each.total - each.parts[Part.KV_CACHE] for each in cached)
            if not own.is_gpu:
                # Other programs need the host too.
                room = min(room, _HOST_CACHE_SHARE * own.capacity)
            rooms.append(room / actors / 2**20)
    return min(rooms, default=math.inf)


def checked_plan(setup: Setup) -> MemoryPlan:
    """Return the memory plan. Refuses a run that a GPU or a host cannot hold, and warns of one that a host may not."""
    plan = plan_memory(setup)
    over = [own for own in plan.devices if own.peak.total > _most_allowed(setup, own)]
    if over:
        own = max(over, key=lambda own: own.peak.total / not_none(own.capacity))
        peak = own.peak
        part, size = peak.parts.most_common(1)[0]
        problem = (
            f"{plan.name([own.device])} needs {gigabytes(peak.total)} GB for {peak.phase} in the {peak.stage} stage, "
            f"and has {gigabytes(not_none(own.capacity))}. The most is for {part}: {gigabytes(size)} GB."
        )
        changes = _changes_that_fit(setup, with_hosts=not all(each.is_gpu for each in over))
        if changes is None:
            raise InputError(f"model: {problem} No setting makes it fit, so take a smaller model or more memory")
        words = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
        raise InputError(f"{next(iter(changes))}: {problem} It would fit with {words}")
    for own in plan.devices:
        if own.capacity and own.at_limits > own.capacity:
            _log.warning(
                "The %s has %s GB of memory, and this run may need up to %s. Lower rollout.cache_megabytes or "
                "max_tokens, or set learner.recompute=true, or it may be killed.",
                plan.name([own.device]),
                gigabytes(own.capacity),
                gigabytes(own.at_limits),
            )
    return plan


def _most_allowed(setup: Setup, own: DevicePlan) -> float:
    """Return the peak above which a device surely fails. A host has the benefit of the doubt, and of its swap."""
    if own.capacity is None or own.is_gpu:
        return own.capacity or math.inf
    hardware = setup.config.hardware
    is_this_machine = own.device.node == 0 and not hardware.is_described and not hardware.host_gb
    return (own.capacity + (_swap(own.capacity) if is_this_machine else 0)) * (1 + _HOST_ERROR)


def _swap(memory: int) -> int:
    # macOS compresses memory, and makes swap files as it needs them.
    return memory if sys.platform == "darwin" else int(psutil.swap_memory().total)


def _changes_that_fit(setup: Setup, with_hosts: bool) -> Changes | None:
    """Return a few changes with which every device holds its peak, the least harmful first, or None if none do.

    Without `with_hosts`, it is enough that no host is refused.
    """
    excess = functools.partial(_excess, setup, with_hosts)
    chosen: Changes = {}
    least = excess(chosen)
    for options in _options(setup):
        # Each option goes further than the one before it.
        for option in options:
            left = excess(chosen | option)
            if left < least:
                chosen |= option
                least = left
            if not least:
                return _without_needless(chosen, excess)
    return None


def _without_needless(changes: Changes, excess: Callable[[Changes], float]) -> Changes:
    """Drop each change that the later ones make needless."""
    for key in list(changes):
        others = {other: value for other, value in changes.items() if other != key}
        if not excess(others):
            changes = others
    return changes


def _excess(setup: Setup, with_hosts: bool, changes: Changes) -> float:
    """Add up the bytes by which each phase overfills each device, so that a change that mends one phase counts."""
    try:
        changed = _changed(setup, changes)
    except InputError:
        return math.inf
    total = 0.0
    for own in plan_memory(changed).devices:
        limit = own.capacity if with_hosts and own.capacity else _most_allowed(setup, own)
        total += sum(max(0, moment.total - limit) for moment in own.moments)
    return total


def _options(setup: Setup) -> Iterator[list[Changes]]:
    """Yield the ways to save memory. Those that only cost time come before those that change the result."""
    config = setup.config
    spec = setup.spec
    if spec.tier != "plain":
        sizes = _halves(round(not_none(config.rollout.cache_megabytes)), math.ceil(_one_context(setup)))
        yield [{"rollout.cache_megabytes": size} for size in sizes if cache_size(spec, size).states]
    yield [{"resident_teachers": 1}]
    yield [{"placement.chains": 1}]
    if spec.tier == "fused":
        yield [{"learner.recompute": True}]
    yield [{"micro_batch_tokens": size} for size in _halves(config.micro_batch_tokens, _SMALLEST_MICRO_BATCH)]
    gpus = sum(node.gpus for node in setup.placement.nodes)
    if spec.tier == "fused" and spec.device == "cuda":
        counts = sorted({*_halves(gpus, 1), gpus - config.rollout.actors, gpus})
        more = [ranks for ranks in counts if ranks > config.learner.ranks]
        if config.learner.expert_parallel > 1:
            count = setup.model.experts
            more = [ranks for ranks in more if ranks % config.learner.expert_parallel == 0 and count % ranks == 0]
        yield [{"learner.ranks": ranks} for ranks in more]
    if not config.rollout.vllm.urls:
        yield [{"rollout.actors": actors} for actors in _halves(config.rollout.actors, 1)]
    yield [{"placement.lag": 0}]
    stages = ("pretrain", "sft", "rl", "warmup", "mopd")
    yield [{f"{stage}.optim.kind": "muon" for stage in stages if getattr(config, stage).optim.kind != "muon"}]
    if not config.lora.rank:
        yield [{"lora.rank": 16}]
    shortest = max(_SHORTEST_CONTEXT, setup.data.usual.longest)
    yield [{"max_context": size} for size in _halves(not_none(config.max_context), shortest)]


def _halves(start: int, least: int) -> list[int]:
    """Return half of `start`, and half of that, down to `least`."""
    sizes = []
    while start > least:
        start = max(start // 2, least)
        sizes.append(start)
    return sizes


def _changed(setup: Setup, changes: Mapping[str, Any]) -> Setup:
    """Return a setup with other settings. Raises InputError if its processes do not fit on the nodes."""
    config = setup.config
    for key, value in changes.items():
        config = with_value(config, key, value)
    spec = replace(setup.spec, recompute=config.learner.recompute, micro_batch_tokens=config.micro_batch_tokens)
    # The tier is cached, and finding it again may run a model.
    vars(spec)["tier"] = setup.spec.tier

    before = setup.placement
    wanted = replace(config.placement, chains=min(config.placement.chains, before.chains))
    placement = place(
        wanted, config.rollout, config.learner, before.nodes, before.device, local_llm=bool(setup.local_llms)
    )

    context = not_none(config.max_context)
    limits = setup.data.at_limits
    limits = limits._replace(reply=min(limits.reply, context - limits.prompt), longest=min(limits.longest, context))
    data = replace(setup.data, at_limits=limits)
    return replace(setup, config=config, spec=spec, placement=placement, data=data)


def with_value(section: Any, key: str, value: Any) -> Any:
    """Return a config, or a section of one, with another value at a dotted key."""
    name, _, rest = key.partition(".")
    return replace(section, **{name: with_value(getattr(section, name), rest, value) if rest else value})
