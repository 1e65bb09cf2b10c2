"""b0: each problem's token budget, estimated once from the cold-start model's correct samples."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean, median

import numpy as np

from ninefold.core import formats
from ninefold.core.settings import setting
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.rl.rollout.types import Rollout, Stop


@dataclass
class BudgetConfig:
    """How b0, each problem's base token budget, is measured on the cold-start model."""

    tasks: int | None = setting(None, at_least=1)
    """Limits a domain with no file to a pool of this many problems. With null, each group gets a new one."""
    samples: int = setting(8, at_least=1)
    """Rollouts of each problem."""
    percentile: float = setting(100.0, at_least=0, at_most=100)
    """b0 is this percentile of the lengths of a problem's correct rollouts."""
    floor: int = setting(2, at_least=1)
    """The smallest b0, in tokens."""


@dataclass(frozen=True)
class Budgets:
    """b0 for each of a domain's problems. A rollout's budget is tau * b0, scaled for its harness's style."""

    base: dict[str, float]
    """By task key, for a harness style of average length."""
    style_factors: dict[str, float]
    """How long episodes are under each harness style, against the average."""
    fallbacks: int = 0
    """How many problems had no correct sample."""
    lengths: dict[str, float] = field(default_factory=dict)
    """l0, by task key: the median tokens in a reply, from which the judge's limit on length is reckoned."""
    programs: dict[str, dict[str, float]] = field(default_factory=dict)
    """b0 under each outside program, by its style and then by task key. Its prompts and tools are all its own."""

    def limit(self, key: str, style: str, tau: float) -> int:
        """Return the most tokens that are within tau * b0."""
        # 0.7 * 10 must come to 7, however the product rounds.
        return math.floor(tau * self.b0(key, style) + 1e-9)

    def b0(self, key: str, style: str) -> float:
        """Return a problem's b0 under a harness style."""
        return self.programs.get(style, {}).get(key, self.base[key]) * self.style_factors.get(style, 1.0)

    def extended(self, more: "Budgets") -> "Budgets":
        """Return these budgets with those of further problems."""
        fallbacks = self.fallbacks + more.fallbacks
        styles = self.programs | more.programs
        programs = {style: self.programs.get(style, {}) | more.programs.get(style, {}) for style in styles}
        return Budgets(self.base | more.base, self.style_factors, fallbacks, self.lengths | more.lengths, programs)

    def save(self, folder: Path) -> None:
        (folder / "budgets.json").write_text(json.dumps(formats.BUDGETS.stamped(asdict(self))))

    @classmethod
    def load(cls, folder: Path) -> "Budgets":
        saved = json.loads((folder / "budgets.json").read_text())
        formats.BUDGETS.check(saved, folder)
        return cls(
            saved["base"], saved["style_factors"], saved["fallbacks"], saved["lengths"], saved.get("programs", {})
        )


def estimate(rollouts: Sequence[Rollout], config: BudgetConfig, earlier: Budgets | None = None) -> Budgets:
    """Work out b0 from the cold-start model's rollouts.

    A problem with no correct sample takes the median b0 of its environment and level, or else its own lengths.
    `earlier` supplies the style factors, so that held-out problems are measured with training's.
    """
    by_program: dict[str, list[Rollout]] = defaultdict(list)
    for rollout in rollouts:
        if rollout.harness.program:
            by_program[rollout.harness.style].append(rollout)
    # A problem that has been tried only under programs has no other lengths to go by.
    simulated = {rollout.task.key for rollout in rollouts if not rollout.harness.program}
    shared = [rollout for rollout in rollouts if not (rollout.harness.program and rollout.task.key in simulated)]
    budgets = _estimate(shared, config, earlier)
    programs = {}
    for style, own in by_program.items():
        solved = {rollout.task.key for rollout in own if _is_correct(rollout)}
        # Failures may be short, and a budget of their length would punish every solution.
        programs[style] = {
            key: b0 if key in solved else max(b0, budgets.base[key])
            for key, b0 in _estimate(own, config, earlier).base.items()
        }
    return replace(budgets, programs=programs)


def _estimate(rollouts: Sequence[Rollout], config: BudgetConfig, earlier: Budgets | None) -> Budgets:
    by_task: dict[str, list[Rollout]] = defaultdict(list)
    for rollout in rollouts:
        by_task[rollout.task.key].append(rollout)
    correct = {key: list(filter(_is_correct, group)) for key, group in by_task.items()}
    factors = earlier.style_factors if earlier else _style_factors(list(correct.values()))

    def percentile(samples: list[Rollout]) -> float:
        lengths = [rollout.spent / factors.get(rollout.harness.style, 1.0) for rollout in samples]
        return max(float(config.floor), float(np.percentile(lengths, config.percentile)))

    base = {key: percentile(samples) for key, samples in correct.items() if samples}
    by_level: dict[tuple[str, int], list[float]] = defaultdict(list)
    for key, value in base.items():
        by_level[_level(by_task[key])].append(value)
    typical = {level: median(values) for level, values in by_level.items()}
    unsolved = {key: group for key, group in by_task.items() if key not in base}
    base |= {key: typical.get(_level(group)) or percentile(group) for key, group in unsolved.items()}
    replies = {key: [rollout.count(TokenKind.ANSWER) for rollout in correct[key] or by_task[key]] for key in by_task}
    return Budgets(base, factors, len(unsolved), {key: median(counts) for key, counts in replies.items()})


def _is_correct(rollout: Rollout) -> bool:
    return rollout.stop is Stop.FINISHED and rollout.verdict is not None and rollout.verdict.passed


def _level(samples: list[Rollout]) -> tuple[str, int]:
    return samples[0].task.env, samples[0].task.level


def _style_factors(problems: list[list[Rollout]]) -> dict[str, float]:
    """Each style's length against the average, comparing only samples of one problem with as many turns."""
    ratios: dict[str, list[float]] = defaultdict(list)
    for samples in problems:
        # An episode of one turn made no call, so its length owes nothing to the style.
        for turns in {rollout.state.turns for rollout in samples} - {1}:
            lengths: dict[str, list[int]] = defaultdict(list)
            for rollout in samples:
                if rollout.state.turns == turns and not rollout.harness.program:
                    lengths[rollout.harness.style].append(rollout.spent)
            means = {name: fmean(values) for name, values in lengths.items()}
            if len(means) > 1 and min(means.values()) > 0:
                for name, mean in means.items():
                    ratios[name].append(mean / fmean(means.values()))
    return {name: median(values) for name, values in ratios.items()}
