"""Results as the tables that commands print."""

from collections.abc import Sequence

from ninefold.evaluation.results import ResultRow, failure_note, headline_models

_MEASURES = {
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


def grid(rows: Sequence[ResultRow]) -> str:
    """Domains down and efforts across; each cell has the models' scores, with their tokens in brackets.

    A model whose RL stage stalled has a star, and a line under the table says why.
    """
    cells = {(row["domain"], row["model"], row["effort"]): row for row in rows if row["harness"] == "seen"}
    domains, efforts = (list(dict.fromkeys(row[key] for row in rows)) for key in ("domain", "effort"))
    lines, models = [["score (tokens)", "", *efforts]], headline_models(rows)
    for domain in domains:
        for model in models:
            own = [cells.get((domain, model, effort)) for effort in efforts]
            lines.append([domain if model == models[0] else "", model, *map(_cell, own)])
    notes = dict.fromkeys(f"* {row['stalled']}" for row in rows if "stalled" in row)
    return "\n".join([_aligned(lines), *notes, *filter(None, [failure_note(rows)])])


def _cell(row: ResultRow | None) -> str:
    if row is None:
        return "-"
    mark = "*" if "stalled" in row else ""
    return f"{row['score']:.2f}{mark} ({row['tokens']:.1f})"


def listing(rows: Sequence[ResultRow]) -> str:
    """A line for each row, and under it one for each environment of a mix."""
    tries = sorted({k for row in rows for k in row["pass_at"]}, key=int)
    measures = {key: column for key, column in _MEASURES.items() if any(key in row for row in rows)}
    headings = [*(f"pass@{k}" for k in tries), *(heading for heading, _ in measures.values())]
    lines = [["domain", "effort", "harness", "score", "95% interval", *headings]]

    def figures(row: ResultRow) -> list[str]:
        passes = [f"{row['pass_at'][k]:.3f}" if k in row.get("pass_at", ()) else "-" for k in tries]
        rest = [format(row[key], spec) if key in row else "-" for key, (_, spec) in measures.items()]
        return [f"{row['score']:.3f}", "{:.3f} to {:.3f}".format(*row["ci"]), *passes, *rest]

    for row in rows:
        lines.append([row["domain"], row["effort"], row["harness"], *figures(row)])
        if len(row["envs"]) > 1:
            lines += [[f"  {env}", "", "", *figures(own)] for env, own in row["envs"].items()]
    return "\n".join(filter(None, [_aligned(lines), failure_note(rows)]))


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
