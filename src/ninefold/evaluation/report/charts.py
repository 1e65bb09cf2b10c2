"""The report's pictures, as SVG."""

import functools
import io
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ninefold.evaluation.report.runs import Run
from ninefold.evaluation.results import ResultRow

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ninefold",
    # A run's name may have a dollar sign in it.
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_COLUMNS, _WIDTH, _POINTS = 3, 10.5, 80
_LABEL_WIDTH = 0.11  # of a panel's width
_STAGE_CURVES = {"pretrain": ["loss"], "sft": ["loss"], "warmup": ["loss"], "mopd": ["kl"]}
_STAGE_CURVES["joint"] = ["reward", "score", "tokens"]


def _svg(draw: Callable[[Figure, Sequence[Run]], None]) -> Callable[[Sequence[Run]], str]:
    @functools.wraps(draw)
    def chart(runs: Sequence[Run]) -> str:
        # The browser draws the text, so glyphs that matplotlib's font lacks do not matter.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
            draw(figure := Figure(), runs)
            figure.savefig(out := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator")))
        return out.getvalue()

    return chart


@_svg
def score_against_tokens(figure: Figure, runs: Sequence[Run]) -> None:
    """The first run's models, and the last model of each other run."""
    first, domains = runs[0], runs[0].values("domain")
    styles = {first.models[0]: ("0.6", "s"), "expert": ("0.15", "^")}
    lines = [(first, model, model, *styles[model]) for model in first.models[:-1]]
    for number, run in enumerate(runs):
        label = f"{run.name}: {run.models[-1]}" if runs[1:] else run.models[-1]
        lines.append((run, run.models[-1], label, f"C{number}", "o"))
    for axes, domain in zip(_panels(figure, len(domains), 3.0), domains, strict=True):
        for run, model, label, colour, marker in lines:
            rows = run.by_effort(model, domain)
            tokens, scores = [row["tokens"] for row in rows], [row["score"] for row in rows]
            axes.plot(tokens, scores, color=colour, marker=marker, markersize=5, linewidth=1.2, label=label)
        rows = first.by_effort(first.models[-1], domain)
        for row in rows:
            axes.vlines(row["tokens"], *row["ci"], color="C0", linewidth=1)
        axes.set(title=domain, xlabel="tokens", ylabel="held-out score")
        axes.margins(0.1, 0.14)
        _name_efforts(axes, rows)
    _legend(figure)


@_svg
def curves(figure: Figure, runs: Sequence[Run]) -> None:
    """A panel has one stage, or a domain's experts end to end."""
    present = {stage for run in runs for stage in run.steps}
    panels = [(stage, metric) for stage, metrics in _STAGE_CURVES.items() if stage in present for metric in metrics]
    chains = [f"expert-{domain}" for run in runs for domain in run.values("domain")]
    chains = [chain for chain in dict.fromkeys(chains) if any(stage.startswith(f"{chain}-") for stage in present)]
    panels[:0] = [(chain, metric) for metric in ("score", "tokens") for chain in chains]
    for axes, (name, metric) in zip(_panels(figure, len(panels), 2.1), panels, strict=True):
        for number, run in enumerate(runs):
            start = 0
            for stage in (stage for stage in run.steps if stage == name or stage.startswith(f"{name}-")):
                points = [(start + step["step"], step[metric]) for step in run.steps[stage] if metric in step]
                xs, ys = _smoothed(points)
                axes.plot(xs, ys, color=f"C{number}", linewidth=1.2, marker="." if len(xs) < 4 else "", label=run.name)
                if stage != name and not number:
                    axes.axvline(start, color="0.85", linewidth=0.8, zorder=0)
                    effort = f" {stage.rpartition('-')[2]}"
                    axes.text(start, 0.02, effort, transform=axes.get_xaxis_transform(), color="0.4")
                start += max(step["step"] for step in run.steps[stage])
        axes.set(title=f"{name}: {metric}", xlabel="step")
        axes.margins(y=0.16)
    if runs[1:]:
        _legend(figure)


@_svg
def seconds(figure: Figure, runs: Sequence[Run]) -> None:
    (axes,) = _panels(figure, 1, 1.0 + 0.35 * len(runs))
    kinds = list(dict.fromkeys(stage.partition("-")[0] for run in runs for stage in run.stages))
    for number, run in enumerate(runs):
        spent, start = Counter[str](), 0.0
        for stage, facts in run.stages.items():
            spent[stage.partition("-")[0]] += facts["seconds"]
        for kind, time in spent.items():
            bar = axes.barh(-number, time, left=start, label=kind, color=f"C{kinds.index(kind)}", alpha=0.55)
            if time > 0.04 * spent.total():
                axes.bar_label(bar, [f"{time:.0f}"], label_type="center")
            start += time
    axes.set_yticks(range(0, -len(runs), -1), [run.name for run in runs])
    axes.set_xlabel("seconds")
    _legend(figure, columns=9)


def _name_efforts(axes: Axes, rows: Sequence[ResultRow]) -> None:
    """Efforts of about the same length share a label, since two labels would overlap."""
    left, right = axes.get_xlim()
    groups: list[list[ResultRow]] = []
    for row in sorted(rows, key=lambda row: row["tokens"]):
        if not groups or row["tokens"] - groups[-1][-1]["tokens"] > _LABEL_WIDTH * (right - left):
            groups.append([])
        groups[-1].append(row)
    for group in groups:
        names = "\n".join(row["effort"] for row in sorted(group, key=lambda row: -row["score"]))
        place = fmean(row["tokens"] for row in group), min(row["ci"][0] for row in group)
        axes.annotate(names, place, (0, -3), textcoords="offset points", color="C0", ha="center", va="top")


def _panels(figure: Figure, count: int, height: float) -> list[Axes]:
    rows = -(-count // _COLUMNS)
    figure.set_size_inches(_WIDTH, 0.3 + rows * height)
    return [figure.add_subplot(rows, min(count, _COLUMNS), place + 1) for place in range(count)]


def _legend(figure: Figure, columns: int = 4) -> None:
    drawn = [artist for axes in figure.axes for artist in zip(*axes.get_legend_handles_labels(), strict=True)]
    named = {label: handle for handle, label in drawn}
    figure.legend(named.values(), named.keys(), loc="outside lower center", ncols=columns)


def _smoothed(points: Sequence[tuple[int, float]]) -> tuple[list[float], list[float]]:
    size = len(points) // _POINTS + 1
    spans = [points[start : start + size] for start in range(0, len(points), size)]
    return [fmean(x for x, _ in span) for span in spans], [fmean(y for _, y in span) for span in spans]
