"""Stopping after an expert, so that a person can look at it and choose the next tau."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

from ninefold.evaluation.results import ResultRow
from ninefold.pipeline.cache.folders import Artifact
from ninefold.pipeline.graph import Stage
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.recipe import Recipe
from ninefold.rl.algorithms.metrics import LENGTH_PERCENTILES
from ninefold.rl.algorithms.stalls import WINDOW
from ninefold.rl.rollout.prompts import Cell
from ninefold.rl.training.tracking import read_steps

_SUGGESTED_PERCENTILE = 50


class StoppedForReview(Exception):
    """The run has stopped as it was asked to. The message is the advice on how to go on."""

    def __init__(self, advice: str, rows: list[ResultRow]) -> None:
        super().__init__(advice)
        self.rows = rows
        """The results so far."""


def stop_for_review(
    plan: Plan, recipe: Recipe, stage: Stage, finished: Mapping[str, Artifact], rows: Callable[[], list[ResultRow]]
) -> None:
    """Raise StoppedForReview if the stage that was just built scores a trained expert, and training is not over."""
    cells = {f"eval-{expert.name}": cell for cell, expert in recipe.experts.items() if cell not in plan.given}
    left = [each for each in recipe.graph if each.name not in finished]
    if stage.name not in cells or all(each.name.startswith(("eval-", "export")) for each in left):
        return
    cell = cells[stage.name]
    expert = finished[recipe.experts[cell].name]
    lines = [f"Stopped after {expert.name}.", *_advice(plan, cell, expert.path), "The same command goes on."]
    raise StoppedForReview("\n".join(lines), rows())


def _advice(plan: Plan, cell: Cell, stage: Path) -> list[str]:
    """Say how long the expert's passing rollouts were, and what tau would halve those that fit."""
    domain, effort = cell
    lengths = _lengths(stage)
    if not lengths:
        return ["It passed no task under a budget in its last steps, so no tau is suggested."]
    experts = plan.config.domains[domain].experts
    listed = ", ".join(f"{percent}% within {length:.2f}" for percent, length in lengths.items())
    lines = [f"Under tau={experts[effort].tau:g}, its passing rollouts took, as multiples of b0: {listed}."]
    following = dict(itertools.pairwise(experts)).get(effort)
    if following:
        # A tau of 0 is not allowed, and one who passes with no tokens cannot get shorter.
        suggested = max(lengths[_SUGGESTED_PERCENTILE], 0.01)
        key = f"domains.{domain}.experts.{following}.tau"
        lines.append(
            f"Suggested: {key}={suggested:.2f}, which half of them meet. It is now {experts[following].tau:g}."
        )
    return lines


def _lengths(stage: Path) -> dict[int, float]:
    """Return each percentile of the lengths, as its mean over the stage's last steps."""
    last = [step for step in read_steps(stage) if "tau" in step][-WINDOW:]
    measured = [step for step in last if LENGTH_PERCENTILES.keys() <= step.keys()]
    if not measured:
        return {}
    return {percent: fmean(step[name] for step in measured) for name, percent in LENGTH_PERCENTILES.items()}
