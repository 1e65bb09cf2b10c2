"""Expert trajectories, and the SFT on them that teaches the student what an effort message means.

Without it, on-policy distillation stops exploring long answers before the student has learnt to read the effort.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ninefold import seeds
from ninefold.rl.learner.optim import OptimConfig
from ninefold.rl.rewards import judged, reward
from ninefold.rl.rollout.records import read_rollouts, write_lines
from ninefold.rl.stages.sft import Imitation, Stream, epochs
from ninefold.rl.stages.workbench import Cell, Workbench
from ninefold.settings import setting

_FILE = "trajectories.jsonl"
_log = logging.getLogger(__name__)


@dataclass
class TrajectoriesConfig:
    per_expert: int = setting(1024, least=1)
    keep: str = setting("all", among=("passed", "all"))


@dataclass
class WarmupConfig:
    steps: int = setting(100, least=1)
    batch_per_expert: int = setting(4, least=1)
    optim: OptimConfig = field(default_factory=OptimConfig)


def run_trajectories(bench: Workbench, config: TrajectoriesConfig, cell: Cell, expert: Path, folder: Path) -> None:
    bench.policy.load(bench.weights(expert))
    # Every effort of a domain meets the same tasks and harnesses.
    rng = seeds.stream(bench.seed, "trajectories", cell[0])
    tasks = bench.domains[cell[0]].source.draw(rng, "train")
    rollouts = [
        bench.rollout(cell, next(tasks), bench.rotation.draw(rng), group, rng.getrandbits(63))
        for group in range(config.per_expert)
    ]
    kept = [
        rollout
        for rollout in judged(bench.saving(folder).sample(rollouts))
        if config.keep == "all" or reward(rollout) >= 1
    ]
    if not kept:
        _log.warning("The %s %s expert passed no task, so the warm-up has nothing from it.", *cell)
    write_lines(folder / _FILE, (rollout.to_dict() for rollout in kept))


def run_warmup(bench: Workbench, config: WarmupConfig, start: Path, trajectories: Sequence[Path], folder: Path) -> None:
    streams = []
    for source in trajectories:
        episodes = [rollout.segments for rollout in read_rollouts(source / _FILE)]
        # Shuffled alike, a batch shows one task at each effort, so the effort is all that explains the difference.
        streams.append(Stream(epochs(episodes, seeds.stream(bench.seed, "warmup")), config.batch_per_expert))
    learner = bench.learner(bench.weights(start), config.optim, config.steps)
    bench.train("warmup", learner, Imitation(streams), bench.cells, folder)
