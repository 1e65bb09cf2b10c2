"""Evaluation outcomes, their summary rows, and the file that holds those."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from ninefold.core import formats
from ninefold.core.errors import InputError, first_line
from ninefold.core.settings import setting

ResultRow = dict[str, Any]
_MERGED = ("student", "warmup", "average", "joint")
_AVERAGED = (
    "tokens",
    "unreadable",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "calls",
    "malformed_calls",
    "repeated_calls",
)


@dataclass
class PriceConfig:
    """For a million tokens, in any currency."""

    input: float = setting(0.0, least=0)
    cached: float = setting(0.0, least=0)
    """For context that an earlier turn of the episode has already read or written."""
    output: float = setting(0.0, least=0)


class EpisodeResult(NamedTuple):
    key: str
    env: str
    style: str
    score: float
    passed: bool
    tokens: int
    """Those that the budget counts."""
    finished: bool
    """Whether no cap cut it off."""
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    calls: int
    malformed_calls: int
    repeated_calls: int
    unreadable: bool | None = None
    crashed: bool | None = None
    """This and `unreadable` are None where they were not recorded."""


@dataclass
class EvalResult:
    """One model in one cell, under seen or held-out harnesses."""

    domain: str
    effort: str
    harness: str
    sampled: list[EpisodeResult]
    greedy: list[EpisodeResult] = field(default_factory=list)
    kl: float | None = None
    loss: float | None = None
    samples: list[dict[str, Any]] = field(default_factory=list)
    lost: int | None = None
    """How many episodes are missing from `sampled` because a service was down. None where it was not recorded."""


def summarize(
    model: str, exam: EvalResult, price: PriceConfig, limit: Callable[[str, str], float] | None = None
) -> ResultRow:
    """`limit` gives the budget for a task key and a harness style. Without it, only the cap can be overrun."""

    def overran(attempt: EpisodeResult) -> bool:
        return not attempt.finished or (limit is not None and attempt.tokens > limit(attempt.key, attempt.style))

    tasks = _by_task(exam.sampled)
    row: ResultRow = {"model": model, "domain": exam.domain, "effort": exam.effort, "harness": exam.harness}
    row |= _scored(tasks) | {"over_budget": _mean(tasks, overran)}
    row["score_in_budget"] = _mean(tasks, lambda attempt: 0 if overran(attempt) else attempt.score)
    row["cut_off"] = _mean(tasks, lambda attempt: not attempt.finished)
    if exam.lost is not None:
        row["crashed"] = sum(bool(attempt.crashed) for attempt in exam.sampled)
        row["lost"] = exam.lost
    for key in (key for key in _AVERAGED if getattr(exam.sampled[0], key) is not None):
        row[key] = _mean(tasks, lambda attempt: getattr(attempt, key))  # noqa: B023
    if any(vars(price).values()):
        row["cost"] = sum(row[f"{kind}_tokens"] * each for kind, each in vars(price).items()) / 1e6
    most = max(map(len, tasks))
    tries = sorted({most, *(2**power for power in range(most.bit_length()))})
    row["pass_at"] = {str(k): fmean(pass_at([a.passed for a in task], k) for task in tasks) for k in tries}
    row["envs"] = {env: _scored([t for t in tasks if t[0].env == env]) for env in sorted({t[0].env for t in tasks})}
    if greedy := _by_task(exam.greedy):
        row |= {"greedy_score": _mean(greedy, lambda a: a.score), "greedy_tokens": _mean(greedy, lambda a: a.tokens)}
    return row | {key: value for key, value in (("kl", exam.kl), ("loss", exam.loss)) if value is not None}


def pass_at(passes: Sequence[bool], k: int) -> float:
    """The chance that k of these samples include a pass. Where lost episodes left fewer than k, all are taken."""
    k = min(k, len(passes))
    return 1 - math.comb(passes.count(False), k) / math.comb(len(passes), k)


def wilson_interval(mean: float, count: int) -> list[float]:
    """95%. For scores between 0 and 1 that are not all at the ends, it errs on the wide side."""
    pull = 1.96**2 / count
    spread = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return [min(1.0, max(0.0, (mean + pull / 2 + side * spread) / (1 + pull))) for side in (-1, 1)]


def interval(scores: Sequence[float]) -> list[float]:
    """The 95% interval of their mean: Wilson's for scores from 0 to 1, and otherwise the normal one."""
    mean = fmean(scores)
    if all(0 <= score <= 1 for score in scores):
        return wilson_interval(mean, len(scores))
    spread = 1.96 * stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else 0.0
    return [mean - spread, mean + spread]


def failure_note(rows: Iterable[ResultRow]) -> str | None:
    """A sentence on the crashed and lost episodes behind these rows, if there were any."""
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update({kind: row.get(kind, 0) for kind in ("crashed", "lost")})
    if not counts.total():
        return None
    return (
        f"In evaluation, {counts['crashed']} episodes crashed and score 0, "
        f"and {counts['lost']} lost a service and are left out."
    )


def headline_models(rows: Iterable[ResultRow]) -> list[str]:
    """Of those that a run has: the model that it started from, the experts, and the last that it merged."""
    present = {row["model"] for row in rows}
    merged = [model for model in _MERGED if model in present]
    return [model for model in ("base", "sft", "expert") if model in present] + merged[:1]


def read_results(run_dir: Path, key: str) -> dict[str, Any]:
    """`key` is the setting that names the folder."""
    if not (path := run_dir / "results.json").is_file():
        raise InputError(f"{key}: {run_dir} is not a finished run, since it has no results.json")
    try:
        results = json.loads(path.read_bytes())
        if results["format"] > formats.RESULTS.version:
            raise InputError(f"{key}: {path} was written by a newer version of Ninefold")
        return {name: results[name] for name in ("format", "seconds", "rows", "stages")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{key}: cannot read {path}: {first_line(error)}") from error


def tokens_by_kind(results: dict[str, Any]) -> dict[str, int]:
    """Sampled and trained together, for `expert`, `mopd` and so on."""
    spent: Counter[str] = Counter()
    for name, stage in results["stages"].items():
        spent[name.partition("-")[0]] += stage["sampled_tokens"] + stage["trained_tokens"]
    return dict(+spent)


def _by_task(attempts: Iterable[EpisodeResult]) -> list[list[EpisodeResult]]:
    tasks = defaultdict(list)
    for attempt in attempts:
        tasks[attempt.key].append(attempt)
    return list(tasks.values())


def _mean(tasks: Sequence[Sequence[EpisodeResult]], measure: Callable[[EpisodeResult], float]) -> float:
    return fmean(fmean(map(measure, task)) for task in tasks)


def _scored(tasks: Sequence[Sequence[EpisodeResult]]) -> dict[str, Any]:
    """A task's samples are not independent, so the interval counts tasks."""
    scores = [fmean(attempt.score for attempt in task) for task in tasks]
    return {"score": fmean(scores), "ci": interval(scores), "n": len(tasks)}
