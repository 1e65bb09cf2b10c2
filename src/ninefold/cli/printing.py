"""What commands print: results as tables, and a model's text."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from ninefold.evaluation.results import ResultRow, failure_note, headline_models

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Each optional column of `listing`: its heading and its format, by its key in a row.
_COLUMNS = {
    "cut_off": ("cut_off", ".3f"),
    "unreadable": ("unreadable", ".3f"),
    "greedy_score": ("greedy", ".3f"),
    "loss": ("loss", ".3f"),
    "calls": ("calls", ".2f"),
    "malformed_calls": ("malformed", ".2f"),
    "repeated_calls": ("repeated", ".2f"),
    "cost": ("cost", ".3g"),
    "tokens": ("tokens", ".1f"),
    "n": ("n", "d"),
}


def escape_controls(text: str) -> str:
    """Spell out control characters, bar tabs and newlines, so that a model's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def grid(rows: Sequence[ResultRow]) -> str:
    """A run's table, with domains down and efforts across. A cell has a score, and its tokens in brackets.

    A model whose RL stage stalled has a star, and a line under the table says why.
    """
    cells = {(row["domain"], row["model"], row["effort"]): row for row in rows if row["harness"] == "seen"}
    domains = dict.fromkeys(row["domain"] for row in rows)
    efforts = dict.fromkeys(row["effort"] for row in rows)
    models = headline_models(rows)
    lines = [["score (tokens)", "", *efforts]]
    for domain in domains:
        for model in models:
            label = domain if model == models[0] else ""
            scores = [_cell(cells.get((domain, model, effort))) for effort in efforts]
            lines.append([label, model, *scores])
    stalls = dict.fromkeys(f"* {row['stalled']}" for row in rows if "stalled" in row)
    return "\n".join(filter(None, [_aligned(lines), _kl_note(rows), *stalls, failure_note(rows)]))


def _kl_note(rows: Sequence[ResultRow]) -> str | None:
    """In a run with `mopd.teacher`, where the first model has a KL too, give each model's mean."""
    if not rows or "kl" not in rows[0]:
        return None
    by_model = defaultdict(list)
    for row in rows:
        if "kl" in row:
            by_model[row["model"]].append(row["kl"])
    return "KL to the teacher: " + ", ".join(f"{model} {fmean(own):.3f}" for model, own in by_model.items())


def _cell(row: ResultRow | None) -> str:
    if row is None:
        return "-"
    mark = "*" if "stalled" in row else ""
    return f"{row['score']:.2f}{mark} ({row['tokens']:.1f})"


def listing(rows: Sequence[ResultRow]) -> str:
    """An evaluation's table: a line for each row, and under it one for each environment of a mix."""
    sample_counts = sorted({k for row in rows for k in row["pass_at"]}, key=int)
    columns = {key: column for key, column in _COLUMNS.items() if any(key in row for row in rows)}
    headings = ["domain", "effort", "harness", "score", "95% interval"]
    headings += [f"pass@{k}" for k in sample_counts]
    headings += [heading for heading, _ in columns.values()]

    def figures(row: ResultRow) -> list[str]:
        low, high = row["ci"]
        pass_at = row.get("pass_at", {})
        passes = [f"{pass_at[k]:.3f}" if k in pass_at else "-" for k in sample_counts]
        rest = [format(row[key], spec) if key in row else "-" for key, (_, spec) in columns.items()]
        return [f"{row['score']:.3f}", f"{low:.3f} to {high:.3f}", *passes, *rest]

    lines = [headings]
    for row in rows:
        lines.append([row["domain"], row["effort"], row["harness"], *figures(row)])
        if len(row["envs"]) > 1:
            lines += [[f"  {env}", "", "", *figures(env_row)] for env, env_row in row["envs"].items()]
    return "\n".join(filter(None, [_aligned(lines), failure_note(rows)]))


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
