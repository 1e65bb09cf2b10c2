"""Expert trajectories, and the SFT on them that teaches the student what an effort message means.

Without it, on-policy distillation stops exploring long answers before the student has learnt to read the effort.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ninefold.core import seeds
from ninefold.core.cursor import epochs
from ninefold.core.errors import InputError
from ninefold.core.settings import not_none, setting
from ninefold.rl.algorithms.sft import EpisodeStream, Segments, SftData
from ninefold.rl.algorithms.snapshots import SnapshotConfig
from ninefold.rl.rollout.prompts import Cell, Prompt, PromptBuilder
from ninefold.rl.rollout.types import Rollout, passed, scored
from ninefold.rl.training.optim.optimizers import OptimConfig

_log = logging.getLogger(__name__)


@dataclass
class TrajectoriesConfig:
    """The episodes that each expert writes for the student's warm-up."""

    per_expert: int | None = setting(1024, at_least=1)
    """Episodes that each expert samples. With null, it follows the size of the data."""
    keep: str = setting("all", choices=("passed", "all"))
    """Whether the warm-up imitates only the episodes that passed their verifier, or all."""


@dataclass
class WarmupConfig:
    """SFT of the student on the experts' trajectories, before distillation."""

    steps: int | None = setting(100, at_least=1)
    """Optimiser steps. With null, it follows the number of trajectories."""
    batch_per_expert: int = setting(4, at_least=1)
    """Trajectories from each expert in each step."""
    optim: OptimConfig = field(default_factory=OptimConfig)
    snapshots: SnapshotConfig = field(default_factory=SnapshotConfig)


def trajectory_rollouts(config: TrajectoriesConfig, prompts: PromptBuilder, cell: Cell) -> list[Rollout]:
    """Make the rollouts that an expert is to sample. Every effort of a domain meets the same tasks and harnesses."""
    domain = prompts.domains[cell[0]]
    rng = seeds.stream(prompts.seed, "trajectories", cell[0])
    tasks = domain.source.draw(rng, "train")
    rollouts = []
    for group in range(not_none(config.per_expert) * domain.config.distill_weight):
        task = next(tasks)
        prompt = Prompt(cell, task, prompts.rotation.draw(rng, task.env))
        rollouts.append(prompts.rollout(prompt, group, rng.getrandbits(63)))
    return rollouts


def kept_trajectories(config: TrajectoriesConfig, cell: Cell, rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Choose which of an expert's finished rollouts the warm-up imitates."""
    kept = [rollout for rollout in scored(rollouts) if config.keep == "all" or passed(rollout)]
    if not kept:
        _log.warning("The %s %s expert passed no task, so the warm-up has nothing from it.", *cell)
    return kept


def warmup_data(
    config: WarmupConfig, prompts: PromptBuilder, trajectories: Mapping[Cell, Sequence[Rollout]]
) -> SftData:
    """Make the warm-up's data source, which has a stream for each expert."""
    if not any(trajectories.values()):
        raise InputError("trajectories.keep: no expert passed any task, so the warm-up has nothing; set it to all")
    streams = []
    for name, domain in prompts.domains.items():
        by_effort = [rollouts for cell, rollouts in trajectories.items() if cell[0] == name]
        if any(by_effort):
            per_step = config.batch_per_expert * domain.config.distill_weight
            streams += [EpisodeStream(episodes, per_step) for episodes in paired(by_effort, prompts.seed)]
    return SftData(streams)


def paired(experts: Sequence[Sequence[Rollout]], seed: int) -> list[Iterator[Segments]]:
    """Stream each expert's episodes in the same shuffled order, so that a batch shows one task at every effort.

    A task that an expert did not keep is an empty episode, so that the others stay in step.
    """
    kept = [{rollout.group: rollout.segments for rollout in rollouts} for rollouts in experts]
    tasks = sorted(set().union(*kept))
    return [epochs([own.get(task, []) for task in tasks], seeds.stream(seed, "warmup")) for own in kept]
