"""Expert trajectories, and the SFT on them that teaches the student what an effort message means.

Without it, on-policy distillation stops exploring long answers before the student has learnt to read the effort.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.core.settings import known, setting
from ninefold.harnesses.tokens.segments import Segment
from ninefold.rl.algorithms.sft import SFT, Stream, epochs
from ninefold.rl.algorithms.workbench import Cell, Workbench
from ninefold.rl.rollout.records import read_rollouts, write_lines
from ninefold.rl.rollout.types import Rollout, passed, scored
from ninefold.rl.training.cost import Cost
from ninefold.rl.training.optim.optimizers import OptimConfig

_FILE = "trajectories.jsonl"
_log = logging.getLogger(__name__)


@dataclass
class TrajectoriesConfig:
    per_expert: int | None = setting(1024, least=1)
    keep: str = setting("all", among=("passed", "all"))


@dataclass
class WarmupConfig:
    steps: int | None = setting(100, least=1)
    batch_per_expert: int = setting(4, least=1)
    optim: OptimConfig = field(default_factory=OptimConfig)


def run_trajectories(bench: Workbench, config: TrajectoriesConfig, cell: Cell, expert: Path, folder: Path) -> None:
    bench.policy.load(bench.weights(expert))
    # Every effort of a domain meets the same tasks and harnesses.
    rng = seeds.stream(bench.seed, "trajectories", cell[0])
    tasks = bench.domains[cell[0]].source.draw(rng, "train")
    rollouts = [
        bench.rollout(cell, next(tasks), bench.rotation.draw(rng), group, rng.getrandbits(63))
        for group in range(known(config.per_expert) * bench.domains[cell[0]].config.distill_weight)
    ]
    played = bench.saving(folder).sample(rollouts)
    Cost(sampled=sum(rollout.sampled for rollout in played)).save(folder)
    kept = [rollout for rollout in scored(played) if config.keep == "all" or passed(rollout)]
    if not kept:
        _log.warning("The %s %s expert passed no task, so the warm-up has nothing from it.", *cell)
    write_lines(folder / _FILE, (rollout.to_dict() for rollout in kept))


def paired(experts: Sequence[Sequence[Rollout]], seed: int) -> list[Iterator[list[Segment]]]:
    """Each expert's episodes, shuffled alike. A batch then shows one task at each effort, and only the effort differs.

    A task that an expert did not keep is an empty episode, so that the others stay in step.
    """
    kept = [{rollout.group: rollout.segments for rollout in rollouts} for rollouts in experts]
    tasks = sorted(set().union(*kept))
    return [epochs([own.get(task, []) for task in tasks], seeds.stream(seed, "warmup")) for own in kept]


def run_warmup(
    bench: Workbench, config: WarmupConfig, start: Path, trajectories: Mapping[Cell, Path], folder: Path
) -> None:
    experts = {cell: read_rollouts(source / _FILE) for cell, source in trajectories.items()}
    if not any(experts.values()):
        raise InputError("trajectories.keep: no expert passed any task, so the warm-up has nothing; set it to all")
    streams = []
    for name, domain in bench.domains.items():
        own = [rollouts for cell, rollouts in experts.items() if cell[0] == name]
        count = config.batch_per_expert * domain.config.distill_weight
        streams += [Stream(episodes, count) for episodes in paired(own, bench.seed) if any(own)]
    learner = bench.learner(bench.weights(start), config.optim, known(config.steps))
    bench.train("warmup", learner, SFT(streams), bench.cells, folder)
