"""Checking the settings of RL and distillation against one another, and loading a user's loss and advantage."""

from collections.abc import Mapping
from typing import NamedTuple

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.core.user_code.targets import Target
from ninefold.distill.mopd import MopdConfig
from ninefold.pipeline.config import SNAPSHOT_STAGES, Config
from ninefold.pipeline.datasets import RunData
from ninefold.rl.algorithms.advantages import AdvantageRule, UserAdvantage, advantage_rule
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.algorithms.sequence_losses import SequenceLoss, UserLoss, sequence_loss
from ninefold.rl.rollout.domains import Domain


class Algorithms(NamedTuple):
    """The parts of a run's algorithms that may be a user's code."""

    advantages: AdvantageRule
    rl_loss: SequenceLoss | None
    mopd_loss: SequenceLoss | None
    """None is a per-token loss."""

    @property
    def targets(self) -> list[Target]:
        """Those that are."""
        return [part.target for part in self if isinstance(part, UserLoss | UserAdvantage)]


def load_algorithms(config: Config) -> Algorithms:
    """Check the algorithms' settings, and try any loss of the user's."""
    rl = config.rl
    for key, section in (("rl.loss", rl.loss), ("mopd.loss", config.mopd.loss), ("rl.advantage", rl.advantage)):
        if section.arguments and not section._target_:
            raise InputError(f"{key}.arguments: are for {key}._target_, which is not set")
    if config.mopd.top_k != 0 and (config.mopd.loss._target_ or config.mopd.loss.kind != LossConfig.kind):
        raise InputError("mopd.top_k: is a loss of its own, so set it to 0 to choose another with mopd.loss")
    if config.mopd.top_k != 0 and config.mopd.r_max != MopdConfig.r_max:
        raise InputError("mopd.r_max: clips only the sampled token's reward, so set mopd.top_k=0 too")
    for stage in SNAPSHOT_STAGES:
        snapshots = getattr(config, stage).snapshots
        if snapshots.best and not snapshots.every:
            raise InputError(f"{stage}.snapshots.every: must be set, for {stage}.snapshots.best to have any to compare")
    advantages = advantage_rule(rl.advantage, rl.loss.preset.advantage)
    if isinstance(advantages, UserAdvantage):
        # It cannot be tried, since it may read any field of a task.
        advantages.target.check_signature("group")
    return Algorithms(advantages, _loss(rl.loss, "rl.loss"), _loss(config.mopd.loss, "mopd.loss"))


def check_tasks(config: Config, data: RunData, domains: Mapping[str, Domain]) -> None:
    """Refuse a curriculum, or a choice among snapshots, that the run's tasks leave nothing to work with."""
    kind = config.rl.curriculum.kind
    if kind == "levels" and all(len(levels) < 2 for levels in data.levels(domains).values()):
        raise InputError("rl.curriculum.kind: levels needs generated tasks with several domains.NAME.levels; try rows")
    if kind == "rows" and not (data.tables or config.budget.tasks):
        raise InputError("rl.curriculum.kind: rows needs tasks that come again, from a file or from budget.tasks")
    for name, domain in domains.items():
        if kind != "none" and any(family.uses_judge for family in domain.source.families.values()):
            raise InputError(f"rl.curriculum.kind: needs pass rates, and the judge only ranks the tasks of {name}")
        if config.has_validation and next(domain.source.draw(seeds.stream(), "validation"), None) is None:
            raise InputError(f"domains.{name}: has too few different tasks to set some aside for snapshots.best")


def _loss(config: LossConfig, key: str) -> SequenceLoss | None:
    if config.kind == "recipe" and (config.clip_low or config.clip_high):
        name = "clip_low" if config.clip_low else "clip_high"
        raise InputError(f"{key}.{name}: is not for {key}.kind=recipe, whose bounds are ratio_low and ratio_high")
    loss = sequence_loss(config, key)
    if isinstance(loss, UserLoss):
        loss.try_out(config.needs_reference)
    return loss
