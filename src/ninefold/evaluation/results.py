"""The results of evaluation: each episode's, the rows that summarise them, and reading a run's results.json."""

import json
import math
import operator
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
"""One model's scores in one domain, at one effort, under seen or held-out harnesses."""
_FINAL_MODELS = ("student", "warmup", "average", "joint")
"""The models that can end a run. Of those that a run has, the first listed is its last."""
_AVERAGED_FIELDS = (
    "tokens",
    "unreadable",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "calls",
    "malformed_calls",
    "repeated_calls",
)
_Z_95 = 1.96


@dataclass
class PriceConfig:
    """Token prices, in any currency, for the `cost` of a task in the results. With all at 0 there is no such column."""

    input: float = setting(0.0, at_least=0)
    """The price of a million input tokens that the episode has not read before."""
    cached: float = setting(0.0, at_least=0)
    """The price of a million input tokens that an earlier turn of the episode has already read or written."""
    output: float = setting(0.0, at_least=0)
    """The price of a million sampled tokens."""


class EpisodeResult(NamedTuple):
    """What is kept of one evaluation episode. It is stored as a list, so the order of its fields must not change."""

    key: str
    """The task's key."""
    env: str
    style: str
    """The harness's call format and edit style."""
    score: float
    passed: bool
    tokens: int
    """The tokens that the budget counts."""
    finished: bool
    """Whether it ended by itself, and not at a cap."""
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
    """One model's evaluation in one domain, at one effort."""

    domain: str
    effort: str
    harness: str
    """`seen` or `held_out`."""
    sampled: list[EpisodeResult]
    greedy: list[EpisodeResult] = field(default_factory=list)
    kl: float | None = None
    """The KL divergence from the model's teacher, if it has one."""
    loss: float | None = None
    """The mean negative log-probability of the solver's tokens."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """A few episodes as text, for the report."""
    lost: int | None = None
    """How many episodes are missing from `sampled` because a service was down. None where it was not recorded."""


_TaskEpisodes = Sequence[EpisodeResult]
"""The episodes of one task."""


def summarize(
    model: str, result: EvalResult, price: PriceConfig, limit: Callable[[str, str], float] | None = None
) -> ResultRow:
    """Summarise an evaluation as a row of results.json. Every task weighs the same, however many episodes it has.

    `limit` gives the token budget for a task key and a harness style. Without it, only the cap can be overrun.
    """

    def over_budget(episode: EpisodeResult) -> bool:
        return not episode.finished or (limit is not None and episode.tokens > limit(episode.key, episode.style))

    tasks = group_by_task(result.sampled)
    row: ResultRow = {"model": model, "domain": result.domain, "effort": result.effort, "harness": result.harness}
    row |= _score_summary(tasks)
    row["over_budget"] = _task_mean(tasks, over_budget)
    row["score_in_budget"] = _task_mean(tasks, lambda episode: 0 if over_budget(episode) else episode.score)
    row["cut_off"] = _task_mean(tasks, lambda episode: not episode.finished)
    if result.lost is not None:
        row["crashed"] = sum(bool(episode.crashed) for episode in result.sampled)
        row["lost"] = result.lost
    for name in _AVERAGED_FIELDS:
        if getattr(result.sampled[0], name) is not None:
            row[name] = _task_mean(tasks, operator.attrgetter(name))
    prices = vars(price)
    if any(prices.values()):
        row["cost"] = sum(row[f"{kind}_tokens"] * per_million for kind, per_million in prices.items()) / 1e6
    row["pass_at"] = pass_at_each_k(tasks)
    row["envs"] = _score_by_env(tasks)

    greedy_tasks = group_by_task(result.greedy)
    if greedy_tasks:
        row["greedy_score"] = _task_mean(greedy_tasks, lambda episode: episode.score)
        row["greedy_tokens"] = _task_mean(greedy_tasks, lambda episode: episode.tokens)
    if result.kl is not None:
        row["kl"] = result.kl
    if result.loss is not None:
        row["loss"] = result.loss
    return row


def pass_at_k(passes: Sequence[bool], k: int) -> float:
    """Return the chance that k of these samples include a pass. If lost episodes left fewer than k, all are taken."""
    k = min(k, len(passes))
    return 1 - math.comb(passes.count(False), k) / math.comb(len(passes), k)


def wilson_interval(mean: float, count: int) -> list[float]:
    """Return Wilson's 95% interval for a mean of `count` scores from 0 to 1. If not all are 0 or 1, it is too wide."""
    shrinkage = _Z_95**2 / count
    spread = math.sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4)
    centre = mean + shrinkage / 2
    bounds = [(centre - spread) / (1 + shrinkage), (centre + spread) / (1 + shrinkage)]
    return [min(1.0, max(0.0, bound)) for bound in bounds]


def confidence_interval(scores: Sequence[float]) -> list[float]:
    """Return the 95% interval of the scores' mean: Wilson's if they are from 0 to 1, and otherwise the normal one."""
    mean = fmean(scores)
    if all(0 <= score <= 1 for score in scores):
        return wilson_interval(mean, len(scores))
    spread = _Z_95 * stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else 0.0
    return [mean - spread, mean + spread]


def failure_note(rows: Iterable[ResultRow]) -> str | None:
    """Return a sentence on the crashed and lost episodes behind these rows, or None if there were none."""
    crashed = 0
    lost = 0
    for row in rows:
        crashed += row.get("crashed", 0)
        lost += row.get("lost", 0)
    if not crashed and not lost:
        return None
    return f"In evaluation, {crashed} episodes crashed and score 0, and {lost} lost a service and are left out."


def headline_models(rows: Iterable[ResultRow]) -> list[str]:
    """Return the models that a summary shows, of those that a run has: its start, its teachers and its last model."""
    present = {row["model"] for row in rows}
    earlier = [model for model in ("base", "sft", "expert", "teacher") if model in present]
    final = [model for model in _FINAL_MODELS if model in present]
    return earlier + final[:1]


def read_results(run_dir: Path, key: str) -> dict[str, Any]:
    """Read a finished run's results.json. `key` is the setting that names the folder, for error messages."""
    path = run_dir / "results.json"
    if not path.is_file():
        raise InputError(f"{key}: {run_dir} is not a finished run, since it has no results.json")
    try:
        results = json.loads(path.read_bytes())
        formats.RESULTS.check(results, path, key)
        return {name: results[name] for name in ("format", "seconds", "rows", "stages")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{key}: cannot read {path}: {first_line(error)}") from error


def tokens_by_kind(results: dict[str, Any]) -> dict[str, int]:
    """Return the tokens sampled and trained on by each kind of stage that has any: `expert`, `mopd` and so on."""
    totals: Counter[str] = Counter()
    for name, stage in results["stages"].items():
        kind = name.partition("-")[0]
        totals[kind] += stage["sampled_tokens"] + stage["trained_tokens"]
    return {kind: total for kind, total in totals.items() if total > 0}


def seconds_by_kind(stages: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Return the seconds that each kind of stage took, from the `stages` of results.json."""
    totals: dict[str, float] = defaultdict(float)
    for name, stage in stages.items():
        totals[name.partition("-")[0]] += stage["seconds"]
    return totals


def group_by_task(episodes: Iterable[EpisodeResult]) -> list[_TaskEpisodes]:
    """Return each task's episodes."""
    tasks = defaultdict(list)
    for episode in episodes:
        tasks[episode.key].append(episode)
    return list(tasks.values())


def _task_mean(tasks: Sequence[_TaskEpisodes], measure: Callable[[EpisodeResult], float]) -> float:
    """Average a measure over each task's episodes, and then over the tasks."""
    return fmean(fmean(map(measure, task)) for task in tasks)


def _score_summary(tasks: Sequence[_TaskEpisodes]) -> dict[str, Any]:
    # A task's samples are not independent, so the interval counts tasks.
    scores = [fmean(episode.score for episode in task) for task in tasks]
    return {"score": fmean(scores), "ci": confidence_interval(scores), "n": len(tasks)}


def _score_by_env(tasks: Sequence[_TaskEpisodes]) -> dict[str, dict[str, Any]]:
    by_env = defaultdict(list)
    for task in tasks:
        by_env[task[0].env].append(task)
    return {env: _score_summary(by_env[env]) for env in sorted(by_env)}


def pass_at_each_k(tasks: Sequence[_TaskEpisodes]) -> dict[str, float]:
    """Return pass@k for the most samples that a task has, and for each power of two below that."""
    samples = max(map(len, tasks))
    powers_of_two = [2**power for power in range(samples.bit_length())]
    passes = [[episode.passed for episode in task] for task in tasks]
    return {str(k): fmean(pass_at_k(task, k) for task in passes) for k in sorted({*powers_of_two, samples})}
