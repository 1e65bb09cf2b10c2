"""Evaluation outcomes, their summary rows, and the tables that a person reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

FORMAT = 1
ResultRow = dict[str, Any]


class Attempt(NamedTuple):
    key: str
    style: str
    score: float
    tokens: int
    finished: bool


@dataclass
class Exam:
    """One model in one cell, under seen or held-out harnesses."""

    domain: str
    effort: str
    harness: str
    sampled: list[Attempt]
    greedy: list[Attempt] = field(default_factory=list)
    kl: float | None = None
    samples: list[dict[str, Any]] = field(default_factory=list)


def summarize(model: str, exam: Exam, limit: Callable[[str, str], float] | None = None) -> ResultRow:
    """`limit` gives the budget for a task key and a harness style. Without it, only the cap can be overrun."""
    attempts = exam.sampled
    score = fmean(attempt.score for attempt in attempts)
    overruns = (not a.finished or (limit is not None and a.tokens > limit(a.key, a.style)) for a in attempts)
    row: ResultRow = {"model": model, "domain": exam.domain, "effort": exam.effort, "harness": exam.harness}
    row |= {"score": score, "ci": wilson_interval(score, len(attempts)), "tokens": fmean(a.tokens for a in attempts)}
    row |= {"over_budget": fmean(overruns), "n": len(attempts)}
    if exam.greedy:
        row |= {
            "greedy_score": fmean(a.score for a in exam.greedy),
            "greedy_tokens": fmean(a.tokens for a in exam.greedy),
        }
    return row if exam.kl is None else row | {"kl": exam.kl}


def wilson_interval(mean: float, count: int) -> list[float]:
    """95%. For scores between 0 and 1 that are not all at the ends, it errs on the wide side."""
    pull = 1.96**2 / count
    spread = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return [min(1.0, max(0.0, (mean + pull / 2 + side * spread) / (1 + pull))) for side in (-1, 1)]


def grid(rows: Sequence[ResultRow], models: Sequence[str]) -> str:
    """Domains down and efforts across; each cell has the models' scores, with their tokens in brackets."""
    cells = {(row["domain"], row["model"], row["effort"]): row for row in rows if row["harness"] == "seen"}
    domains, efforts = (list(dict.fromkeys(row[key] for row in rows)) for key in ("domain", "effort"))
    lines = [["score (tokens)", "", *efforts]]
    for domain in domains:
        for model in models:
            shown = ["{score:.2f} ({tokens:.1f})".format(**cells[domain, model, effort]) for effort in efforts]
            lines.append([domain if model == models[0] else "", model, *shown])
    return _aligned(lines)


def listing(rows: Sequence[ResultRow]) -> str:
    lines = [["domain", "effort", "harness", "score", "95% interval", "greedy", "tokens", "n"]]
    for row in rows:
        greedy = f"{row['greedy_score']:.3f}" if "greedy_score" in row else "-"
        figures = [f"{row['score']:.3f}", "{:.3f} to {:.3f}".format(*row["ci"]), greedy, f"{row['tokens']:.1f}"]
        lines.append([row["domain"], row["effort"], row["harness"], *figures, str(row["n"])])
    return _aligned(lines)


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
