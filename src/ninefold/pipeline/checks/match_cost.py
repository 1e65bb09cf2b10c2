"""Giving a baseline as many tokens as the run that it is compared with spent after its cold start."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ninefold.core.errors import InputError
from ninefold.core.settings import known
from ninefold.evaluation.results import read_results, tokens_by_kind
from ninefold.pipeline.config import Config
from ninefold.rl.algorithms.policy_gradient import JointConfig, joint_steps

_log = logging.getLogger(__name__)


def matched(config: Config) -> Config:
    """A step is taken to cost what it did in that run, so the match is close and not exact."""
    if not config.match_cost:
        if config.reuse and not Path(config.reuse, "stages").is_dir():
            _log.warning("reuse: %s is not a run folder, so nothing is reused.", config.reuse)
        return config
    if not config.reuse:
        raise InputError("match_cost: needs the folder of a finished run in `reuse`")
    spent = Counter(tokens_by_kind(read_results(Path(config.reuse), "reuse")))
    costs = {"experts": spent["expert"], "warmup": spent["trajectories"] + spent["warmup"], "mopd": spent["mopd"]}
    stage = next((name for name in ("mopd", "warmup", "joint", "experts") if name in config.stages), None)
    if not stage or not (unit := costs.get(stage, costs["experts"])):
        raise InputError(f"match_cost: {config.reuse} and this run have no stage after the cold start to match by")
    left = sum(cost for name, cost in costs.items() if name == stage or name not in config.stages)
    if not left:
        raise InputError("match_cost: the other `stages` already spend as much as that run")
    _log.info("To match %s, the %s stage is %.2f times as long.", config.reuse, stage, left / unit)
    return _lengthened(config, stage, left / unit)


def _lengthened(config: Config, stage: str, factor: float) -> Config:
    def more(count: int | None) -> int:
        return max(1, round(known(count) * factor))

    if stage == "mopd":
        return replace(config, mopd=replace(config.mopd, steps=more(config.mopd.steps)))
    if stage == "warmup":
        trajectories = replace(config.trajectories, per_expert=more(config.trajectories.per_expert))
        return replace(
            config, trajectories=trajectories, warmup=replace(config.warmup, steps=more(config.warmup.steps))
        )
    if stage == "joint":
        steps = joint_steps(JointConfig(), config.domains)
        return replace(config, joint=replace(config.joint, steps=more(steps)))
    domains = {
        name: replace(domain, experts={e: replace(own, steps=more(own.steps)) for e, own in domain.experts.items()})
        for name, domain in config.domains.items()
    }
    return replace(config, domains=domains)
