"""Giving a baseline as many tokens as the run that it is compared with spent after its cold start."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ninefold.core.errors import InputError
from ninefold.core.settings import not_none
from ninefold.evaluation.results import read_results, tokens_by_kind
from ninefold.pipeline.cache.folders import runs_in
from ninefold.pipeline.config import Config
from ninefold.rl.algorithms.policy_gradient import JointConfig, joint_steps

_log = logging.getLogger(__name__)


def matched(config: Config) -> Config:
    """Return the config with its last training stage lengthened, if `match_cost` is set.

    A step is taken to cost what it did in the `reuse` run, so the match is close and not exact.
    """
    if not config.match_cost:
        if config.reuse and not runs_in(Path(config.reuse)):
            _log.warning("reuse: %s is not a run folder, and holds none, so nothing is reused.", config.reuse)
        return config
    if not config.reuse:
        raise InputError("match_cost: needs the folder of a finished run in `reuse`")
    spent = Counter(tokens_by_kind(read_results(Path(config.reuse), "reuse")))
    costs = {"experts": spent["expert"], "warmup": spent["trajectories"] + spent["warmup"], "mopd": spent["mopd"]}
    stage = next((name for name in ("mopd", "warmup", "joint", "experts") if name in config.stages), "")
    # Unless it is lengthened, joint RL takes as many steps as all the experts.
    stage_cost = costs["experts"] if stage == "joint" else costs.get(stage)
    if not stage_cost:
        raise InputError(f"match_cost: {config.reuse} and this run have no stage after the cold start to match by")
    # The stage gets its own tokens, and those of the stages that this run lacks.
    target_cost = sum(cost for name, cost in costs.items() if name == stage or name not in config.stages)
    if not target_cost:
        raise InputError("match_cost: the other `stages` already spend as much as that run")
    factor = target_cost / stage_cost
    _log.info("To match %s, the %s stage is %.2f times as long.", config.reuse, stage, factor)
    return _lengthened(config, stage, factor)


def _lengthened(config: Config, stage: str, factor: float) -> Config:
    def scaled(count: int | None) -> int:
        return max(1, round(not_none(count) * factor))

    if stage == "mopd":
        return replace(config, mopd=replace(config.mopd, steps=scaled(config.mopd.steps)))
    if stage == "warmup":
        trajectories = replace(config.trajectories, per_expert=scaled(config.trajectories.per_expert))
        warmup = replace(config.warmup, steps=scaled(config.warmup.steps))
        return replace(config, trajectories=trajectories, warmup=warmup)
    if stage == "joint":
        steps = joint_steps(JointConfig(), config.domains)
        return replace(config, joint=replace(config.joint, steps=scaled(steps)))
    domains = {}
    for name, domain in config.domains.items():
        experts = {effort: replace(expert, steps=scaled(expert.steps)) for effort, expert in domain.experts.items()}
        domains[name] = replace(domain, experts=experts)
    return replace(config, domains=domains)
