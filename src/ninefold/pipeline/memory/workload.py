"""How many episodes each kind of stage samples and trains on, and how long they are."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from ninefold.core.settings import not_none
from ninefold.distill.mopd import MopdConfig
from ninefold.envs.sources import ListedSource, MixedSource
from ninefold.pipeline.checks.dry_run import Measurements, Size
from ninefold.pipeline.config import Config, EvaluateConfig
from ninefold.pipeline.datasets import Sources
from ninefold.rl.algorithms.policy_gradient import RlConfig
from ninefold.rl.training.learners.teacher_cache import working_copies
from ninefold.rl.training.optim.optimizers import OptimConfig

_SHORTEST_REPLY = 128
"""A model that has yet to learn a task says more than the bare answer that a file may give."""


class Episodes(NamedTuple):
    """The lengths of a batch's episodes, in tokens."""

    prompt: int
    """The mean of what a group's members share."""
    reply: int
    """The mean of what each adds."""
    longest: int
    """The longest context."""
    longest_prompt: int = 0


class Batch(NamedTuple):
    """Episodes that are sampled, or trained on, together."""

    groups: int = 0
    samples: int = 1
    """In each group."""

    def share(self, workers: int) -> "Batch":
        """Return the part of the busiest of some actors or ranks."""
        return Batch(math.ceil(self.groups / workers), self.samples)

    def tokens(self, episodes: Episodes, share_prefixes: bool) -> int:
        """Count the tokens that are computed."""
        prompts = 1 if share_prefixes else self.samples
        return self.groups * (prompts * episodes.prompt + self.samples * episodes.reply)


@dataclass(frozen=True)
class DataSizes:
    """What the memory plan needs to know of a run's data."""

    usual: Episodes
    """If the model's episodes are like the data's solutions."""
    at_limits: Episodes
    """If every episode runs to its `max_tokens`, and every one with tools to `max_context`."""
    held_out: int | None = None
    """The most held-out tasks that a domain has, or None if they are generated."""


@dataclass(frozen=True)
class StageWork:
    """What one kind of stage does."""

    kind: str
    sampled: Batch = Batch()
    """The largest batch that the actors get."""
    trained: Batch = Batch()
    """A step's batch."""
    optim: OptimConfig | None = None
    teachers: int = 0
    resident_teachers: int = 0
    """How many of them have a working copy at once."""
    overlaps: bool = False
    """Whether it samples while it learns."""
    episodes: Episodes | None = None
    """The lengths that it trains on, if they are not those of the run's tasks."""
    uses_outside_teacher: bool = False
    needs_distributions: bool = False
    """Whether its loss takes the log-probabilities of the whole vocabulary."""


def data_sizes(
    config: Config, measured: Measurements, with_tools: Collection[str], sources: Mapping[str, Sources]
) -> DataSizes:
    """Summarise a run's data. The config's limits must have been worked out."""
    context = not_none(config.max_context)
    caps = []
    longest = measured.conversation
    for (domain, env), size in measured.tasks.items():
        caps.append(not_none(config.domains[domain].caps(env)[0]))
        longest = max(longest, context if env in with_tools else size.read + caps[-1])
    longest = min(longest, context)

    seen = measured.episodes or [Size()]
    prompt = min(round(fmean(size.read for size in seen)), longest)
    reply = min(max(round(fmean(size.written for size in seen)), _SHORTEST_REPLY), max(caps), longest - prompt)
    longest_seen = max(measured.conversation, *(size.read + max(size.written, reply) for size in seen))
    usual = Episodes(prompt, reply, min(longest_seen, longest), prompt)
    most_added = longest - prompt if with_tools else min(max(caps), longest - prompt)

    counts = [_held_out(own.tasks) for own in sources.values()]
    held_out = None if None in counts else max(filter(None, counts), default=0)
    return DataSizes(usual, Episodes(prompt, most_added, longest, max(size.read for size in seen)), held_out)


def _held_out(source: MixedSource) -> int | None:
    listed = [part for part in source.sources if isinstance(part, ListedSource)]
    return sum(len(part.held_out) for part in listed) if len(listed) == len(source.sources) else None


def stage_work(config: Config, data: DataSizes) -> list[StageWork]:
    """Return the kinds of stage that a run has, in their order."""
    domains = config.domains.values()
    wanted = set() if isinstance(config, EvaluateConfig) else set(config.stages)
    outside = bool(wanted and config.mopd.teacher)
    experts = 0 if outside else len(domains) * len(config.efforts)

    def held_out(tasks: int) -> int:
        return tasks if data.held_out is None else min(tasks, data.held_out)

    def saved_in_batches(groups: int, samples: int) -> Batch:
        return Batch(min(groups, math.ceil(config.checkpoint.rollouts / samples)), samples)

    def probed(domain_count: int) -> Batch:
        return Batch(held_out(config.probe.tasks) * domain_count if config.probe.times else 0)

    def on_policy(kind: str, step: Batch, section: RlConfig | MopdConfig) -> StageWork:
        probe = probed(1 if kind == "expert" else len(domains))
        sampled = max(step, probe, key=lambda batch: batch.tokens(data.usual, config.share_prefixes))
        # A reference is kept as a teacher is.
        references = int(section.loss.needs_reference)
        work = StageWork(kind, sampled, step, section.optim, teachers=references, resident_teachers=references)
        overlaps = section.partial.allowed_lag(config.lag) > 0
        return replace(work, overlaps=overlaps, needs_distributions=section.loss.entropy > 0)

    stages = []
    if config.pretrains:
        longest = max(config.pretrain.contexts)
        windows = Batch(max(1, config.pretrain.batch_tokens // longest))
        stages.append(
            StageWork("pretrain", Batch(), windows, config.pretrain.optim, episodes=Episodes(0, longest, longest))
        )
    if "sft" in wanted:
        shown = sum(domain.sft_batch for domain in domains)
        shown += config.sft.file_batch if config.data.sft else 0
        shown += config.teacher.batch if config.teacher.model else 0
        stages.append(StageWork("sft", probed(len(domains)), Batch(shown), config.sft.optim))
    else:
        stages.append(StageWork("base"))

    rl = config.rl
    if wanted & {"experts", "joint"} and rl.budgets is not False:
        steps = max(expert.steps or 0 for domain in domains for expert in domain.experts.values())
        problems = config.budget.tasks or steps * rl.prompts or config.checkpoint.rollouts
        stages.append(StageWork("budgets", saved_in_batches(problems, config.budget.samples)))
    for name, kind in (("experts", "expert"), ("joint", "joint")):
        if name in wanted:
            stages.append(on_policy(kind, Batch(rl.prompts, rl.samples), rl))

    if "average" in wanted:
        stages.append(StageWork("average"))
    if "warmup" in wanted:
        weights = [domain.distill_weight for domain in domains]
        trajectories = (config.trajectories.per_expert or config.checkpoint.rollouts) * max(weights)
        stages.append(StageWork("trajectories", saved_in_batches(trajectories, 1)))
        imitated = Batch(config.warmup.batch_per_expert * sum(weights) * len(config.efforts))
        stages.append(StageWork("warmup", probed(len(domains)), imitated, config.warmup.optim))
    if "mopd" in wanted:
        mopd = config.mopd
        work = on_policy("mopd", Batch(mopd.prompts, mopd.samples), mopd)
        teachers = work.teachers + experts
        resident = working_copies(config.resident_teachers, config.learner.ranks, bool(config.lora.rank)) or teachers
        work = replace(work, teachers=teachers, resident_teachers=min(resident, teachers), uses_outside_teacher=outside)
        stages.append(replace(work, needs_distributions=work.needs_distributions or mopd.top_k != 0))

    stages.append(StageWork("export"))
    samples = max(len(config.efforts) * config.eval.samples, config.eval.frontier_samples)
    scored = saved_in_batches(held_out(config.eval.tasks), samples)
    is_taught = bool(wanted & {"average", "warmup", "mopd"}) or {"experts", "joint"} <= wanted
    teachers = experts if is_taught else 0
    evaluation = StageWork("eval", scored, teachers=teachers, resident_teachers=min(teachers, 1))
    return [*stages, replace(evaluation, uses_outside_teacher=outside)]
