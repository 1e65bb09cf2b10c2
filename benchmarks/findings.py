"""The study's results files, and figures over their seeds."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from benchmarks.study import SEEDS, run_name
from ninefold.evaluation.results import ResultRow, headline_models, tokens_by_kind

# Student's t at 97.5%, by the number of seeds.
_T = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
Table = list[list[str]]


class Estimate(NamedTuple):
    mean: float
    margin: float
    """Half of the 95% interval."""

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} ± {self.margin:{spec.lstrip('+')}}"


def estimate(values: Sequence[float]) -> Estimate:
    return Estimate(fmean(values), _T[len(values)] * stdev(values) / len(values) ** 0.5)


def marked(figure: str, met: bool) -> str:
    return figure if met else f"{figure} **missed**"


class Result:
    """One run."""

    def __init__(self, results: dict[str, Any]) -> None:
        self.rows, self._results = results["rows"], results

    def matching(self, model: str = "last", harness: str = "seen", **where: str) -> list[ResultRow]:
        """`last` is the merged model, or the experts where there is none."""
        wanted = where | {"model": headline_models(self.rows)[-1] if model == "last" else model, "harness": harness}
        return [row for row in self.rows if wanted.items() <= row.items()]

    def mean(self, key: str, model: str = "last", **where: str) -> float:
        return fmean(row[key] for row in self.matching(model, **where))

    def values(self, key: str) -> list[str]:
        return list(dict.fromkeys(row[key] for row in self.rows))

    def spent(self) -> int:
        """Tokens sampled and trained on after the cold start and the budgets, which all variants have."""
        return sum(count for kind, count in tokens_by_kind(self._results).items() if kind not in ("sft", "budgets"))


class Seeds(NamedTuple):
    """One variant's runs."""

    runs: list[Result]

    def over(self, measure: Callable[[Result], float]) -> Estimate:
        return estimate([measure(run) for run in self.runs])

    def of(self, key: str, model: str = "last", **where: str) -> Estimate:
        return self.over(lambda run: run.mean(key, model, **where))

    def less(self, other: "Seeds", key: str, model: str = "last", **where: str) -> Estimate:
        """Paired by seed, since both then had the same held-out tasks."""
        pairs = zip(self.runs, other.runs, strict=True)
        return estimate([one.mean(key, model, **where) - two.mean(key, model, **where) for one, two in pairs])


def load(folder: Path, experiment: str, variant: str) -> Seeds | None:
    """None until every seed has been run."""
    paths = [folder / f"{run_name(experiment, variant, seed)}.json" for seed in SEEDS]
    return Seeds([Result(json.loads(path.read_text())) for path in paths]) if all(map(Path.exists, paths)) else None
