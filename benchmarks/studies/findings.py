"""Reading the study's results files, and averaging them over seeds."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from benchmarks.study import SEEDS, run_name
from ninefold.evaluation.results import ResultRow, headline_models, tokens_by_kind

# Student's t at 97.5%, by the number of seeds.
_STUDENT_T = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
Table = list[list[str]]
"""Rows of cells. The first row is the heading."""


class Estimate(NamedTuple):
    """A mean over seeds, which is formatted as `mean ± margin`."""

    mean: float
    margin: float
    """Half of the 95% interval."""

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} ± {self.margin:{spec.lstrip('+')}}"


def estimate(values: Sequence[float]) -> Estimate:
    """Return the mean of one value for each seed, with Student's interval."""
    return Estimate(fmean(values), _STUDENT_T[len(values)] * stdev(values) / len(values) ** 0.5)


def flag_if_missed(figure: str, met: bool) -> str:
    """Return a table's cell for a figure that has an aim."""
    return figure if met else f"{figure} **missed**"


class RunResults:
    """One run's results.json."""

    def __init__(self, results: dict[str, Any]) -> None:
        self.rows = results["rows"]
        self._results = results

    def select(self, model: str = "last", harness: str = "seen", **where: str) -> list[ResultRow]:
        """Return the rows with these values. The model `last` is the merged one, or the experts where there is none."""
        if model == "last":
            model = headline_models(self.rows)[-1]
        wanted = where | {"model": model, "harness": harness}
        return [row for row in self.rows if wanted.items() <= row.items()]

    def mean(self, key: str, model: str = "last", **where: str) -> float:
        """Return a column's mean over the selected rows."""
        return fmean(row[key] for row in self.select(model, **where))

    def values(self, key: str) -> list[str]:
        """Return the distinct values of a column, in the order of the rows."""
        return list(dict.fromkeys(row[key] for row in self.rows))

    def tokens_spent(self) -> int:
        """Return the tokens sampled and trained on after the cold start and the budgets, which all variants have."""
        return sum(count for kind, count in tokens_by_kind(self._results).items() if kind not in ("sft", "budgets"))


class VariantResults(NamedTuple):
    """One variant of the recipe, with a run for each seed."""

    runs: list[RunResults]

    def values(self, key: str) -> list[str]:
        """Return the distinct values of a column, which are the same in every run."""
        return self.runs[0].values(key)

    def over_seeds(self, measure: Callable[[RunResults], float]) -> Estimate:
        """Estimate any measure of a run."""
        return estimate([measure(run) for run in self.runs])

    def estimate(self, key: str, model: str = "last", **where: str) -> Estimate:
        """Estimate a column's mean over the selected rows."""
        return self.over_seeds(lambda run: run.mean(key, model, **where))

    def mean(self, key: str, model: str = "last", **where: str) -> float:
        """Return that estimate without its interval, which takes only one seed."""
        return fmean(run.mean(key, model, **where) for run in self.runs)

    def minus(self, other: "VariantResults", key: str, model: str = "last", **where: str) -> Estimate:
        """Estimate the difference from another variant. It is paired by seed, since a seed fixes the held-out tasks."""
        pairs = zip(self.runs, other.runs, strict=True)
        return estimate([ours.mean(key, model, **where) - theirs.mean(key, model, **where) for ours, theirs in pairs])


def load_variant(folder: Path, experiment: str, variant: str, seeds: Sequence[int] = SEEDS) -> VariantResults | None:
    """Load a variant's results files, or return None unless every seed has been run."""
    paths = [folder / f"{run_name(experiment, variant, seed)}.json" for seed in seeds]
    if not all(path.exists() for path in paths):
        return None
    return VariantResults([RunResults(json.loads(path.read_text())) for path in paths])
