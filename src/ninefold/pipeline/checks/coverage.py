"""Saying, before a run, what share of each file it will use."""

import logging
import math
from collections.abc import Mapping

from ninefold.core.settings import not_none
from ninefold.envs.sources import ListedSource
from ninefold.pipeline.config import Config
from ninefold.pipeline.datasets import RunData
from ninefold.rl.algorithms.policy_gradient import joint_problems
from ninefold.rl.rollout.domains import Domain

_log = logging.getLogger(__name__)


def log_coverage(config: Config, data: RunData, domains: Mapping[str, Domain]) -> None:
    """Log a line for each file. A part of a mix gets its expected share of the draws."""
    sft_steps = not_none(config.sft.steps) if "sft" in config.stages else 0
    for name, domain in domains.items():
        parts = zip(data.parts[name], domain.source.sources, domain.sft_source.sources, strict=True)
        for part, tasks, shown in parts:
            if not isinstance(tasks, ListedSource) or not isinstance(shown, ListedSource):
                if data.tables:
                    _log.info("%s: has no file, so it trains on generated %s tasks.", part.key, part.family.name)
                continue
            weight = part.config.weight / sum(domain.source.weights)
            uses = []
            if sft_steps:
                draws = weight * sft_steps * domain.config.sft_batch
                uses.append(_describe_cold_start(data, tasks, shown, draws))
            rl_draws = weight * _rl_draws(config, domain)
            if rl_draws:
                uses.append(f"RL draws {_share(rl_draws, len(tasks.train))}.")
            if "mopd" in config.stages and config.mopd.teacher:
                share = domain.config.distill_weight / sum(each.config.distill_weight for each in domains.values())
                draws = weight * share * not_none(config.mopd.steps) * config.mopd.prompts / len(config.efforts)
                uses.append(f"Distillation draws {_share(draws, len(tasks.train))}.")
            held_out = len(tasks.held_out)
            # A repeated row is scored once.
            scored = min(weight * config.eval.tasks, len({task.key for task in tasks.held_out}))
            uses.append(f"Evaluation scores {_share(scored, held_out)}.")
            validation = f" {len(tasks.validation)} for validation," if tasks.validation else ""
            counts = f"{len(tasks.train)} rows to train on,{validation} {held_out} held out."
            _log.info("%s: %s %s", part.key, counts, " ".join(uses))
    if data.conversations:
        rows = sum(1 for _ in data.conversations)
        _log.info("data.sft: the cold start takes %s.", _share(sft_steps * config.sft.file_batch, rows))


def _describe_cold_start(data: RunData, tasks: ListedSource, shown: ListedSource, draws: float) -> str:
    sentence = f"The cold start takes {_share(draws, len(shown.train), len(tasks.train))}."
    bare = sum(data.withholds(tasks.families[task.env], task) for task in tasks.train)
    if bare:
        sentence += f" It passes over {bare} with no worked solution, unless data.bare_answers=true."
    return sentence


def _rl_draws(config: Config, domain: Domain) -> int:
    """Return how many of a domain's tasks RL draws: for all its experts, or for the joint baseline if more."""
    draws = 0
    if "experts" in config.stages:
        trained = [expert for expert in domain.config.experts.values() if expert.model is None]
        draws = config.rl.prompts * sum(not_none(expert.steps) for expert in trained)
    if "joint" in config.stages:
        draws = max(draws, joint_problems(config.joint, config.rl, config.domains))
    return draws


def _share(draws: float, usable: int, total: int | None = None) -> str:
    """Describe how many rows are used, as in `320 of 792 (40%)`, or `792 of 792 (100%), 2.5 times over`."""
    total = total or usable
    used = min(math.ceil(draws), usable)
    repeats = f", {draws / usable:.1f} times over" if 0 < usable < draws else ""
    return f"{used} of {total} ({used / total:.0%}){repeats}"
