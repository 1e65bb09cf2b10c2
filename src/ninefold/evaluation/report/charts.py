"""The report's charts, as SVG."""

import functools
import io
import math
import warnings
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ninefold.evaluation.report.runs import Run
from ninefold.evaluation.results import ResultRow, seconds_by_kind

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
_COLUMNS = 3
_WIDTH_INCHES = 10.5
_MAX_POINTS = 80
_LABEL_WIDTH = 0.11
"""The share of a panel's width that an effort's name takes."""
_HELD_OUT = "held-out score"
_RL_METRICS = ("reward", "score", _HELD_OUT, "tokens", "over_budget", "entropy")
_STAGE_METRICS = {
    "pretrain": ["loss"],
    "sft": ["loss", _HELD_OUT],
    "warmup": ["loss", _HELD_OUT],
    "mopd": ["kl", "entropy", _HELD_OUT],
    "joint": _RL_METRICS,
}


def _as_svg(draw: Callable[[Figure, Sequence[Run]], None]) -> Callable[[Sequence[Run]], str]:
    """Turn a function that draws runs on a figure into one that takes the runs and returns SVG."""

    @functools.wraps(draw)
    def chart(runs: Sequence[Run]) -> str:
        svg = io.StringIO()
        # The browser draws the text, so glyphs that matplotlib's font lacks do not matter.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
            figure = Figure()
            draw(figure, runs)
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return svg.getvalue()

    return chart


@_as_svg
def score_against_tokens(figure: Figure, runs: Sequence[Run]) -> None:
    """Plot score against tokens in each domain, for the first run's models and the last model of each other run."""
    first = runs[0]
    domains = first.values("domain")
    # Each run's last model is in colour, and the first run's earlier models are grey.
    series = [(first, model, model, *_grey_style(first, model)) for model in first.models[:-1]]
    for index, run in enumerate(runs):
        model = run.models[-1]
        label = f"{run.name}: {model}" if len(runs) > 1 else model
        series.append((run, model, label, f"C{index}", "o"))

    for axes, domain in zip(_add_panels(figure, len(domains), height=3.0), domains, strict=True):
        for run, model, label, colour, marker in series:
            rows = run.by_effort(model, domain)
            tokens = [row["tokens"] for row in rows]
            scores = [row["score"] for row in rows]
            axes.plot(tokens, scores, color=colour, marker=marker, markersize=5, linewidth=1.2, label=label)
        _plot_frontier(axes, first.by_effort(first.models[0], domain)[0])
        final_rows = first.by_effort(first.models[-1], domain)
        for row in final_rows:
            axes.vlines(row["tokens"], *row["ci"], color="C0", linewidth=1)
        axes.set(title=domain, xlabel="tokens", ylabel="held-out score")
        axes.margins(0.1, 0.14)
        _label_efforts(axes, final_rows)
    _add_legend(figure)


@_as_svg
def pass_at_k(figure: Figure, runs: Sequence[Run]) -> None:
    """Plot pass@k against k in each domain, for the first run's models at the highest effort."""
    first = runs[0]
    domains = first.values("domain")
    for axes, domain in zip(_add_panels(figure, len(domains), height=2.3), domains, strict=True):
        for model in first.models:
            colour, marker = ("C0", "o") if model == first.models[-1] else _grey_style(first, model)
            for row in first.by_effort(model, domain)[:1]:
                passes = row.get("frontier_pass_at") or row["pass_at"]
                axes.plot(list(map(int, passes)), list(passes.values()), color=colour, marker=marker, label=model)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(title=domain, xlabel="k", ylabel="pass@k")
    _add_legend(figure)


@_as_svg
def training_curves(figure: Figure, runs: Sequence[Run]) -> None:
    """Plot metrics against steps. A panel has one metric of one stage, or of a domain's experts end to end."""
    panels = _curve_panels(runs)
    for axes, (name, metric) in zip(_add_panels(figure, len(panels), height=2.1), panels, strict=True):
        for index, run in enumerate(runs):
            _plot_stages(axes, run, name, metric, colour=f"C{index}", label_stages=index == 0)
        axes.set(title=f"{name}: {metric}", xlabel="step")
        axes.margins(y=0.16)
    if len(runs) > 1:
        _add_legend(figure)


@_as_svg
def stage_seconds(figure: Figure, runs: Sequence[Run]) -> None:
    """Draw a stacked bar for each run, of the seconds in each kind of stage."""
    (axes,) = _add_panels(figure, 1, height=1.0 + 0.35 * len(runs))
    kinds = list(dict.fromkeys(name.partition("-")[0] for run in runs for name in run.stages))
    for index, run in enumerate(runs):
        by_kind = seconds_by_kind(run.stages)
        left = 0.0
        for kind, seconds in by_kind.items():
            bar = axes.barh(-index, seconds, left=left, label=kind, color=f"C{kinds.index(kind)}", alpha=0.55)
            # A narrower bar has no room for its number.
            if seconds > 0.04 * sum(by_kind.values()):
                axes.bar_label(bar, [f"{seconds:.0f}"], label_type="center")
            left += seconds
    axes.set_yticks(range(0, -len(runs), -1), [run.name for run in runs])
    axes.set_xlabel("seconds")
    _add_legend(figure, columns=9)


def _grey_style(run: Run, model: str) -> tuple[str, str]:
    """Return the colour and the marker of a model that is not its run's last."""
    return ("0.6", "s") if model == run.models[0] else ("0.15", "^")


def _plot_frontier(axes: Axes, start: ResultRow) -> None:
    """Draw the starting model's frontier, if its row has one. It stays level out to the longest model."""
    if "frontier_corners" not in start:
        return
    tokens, scores = zip(*start["frontier_corners"], strict=True)
    tokens += (max(axes.dataLim.xmax, tokens[-1]),)
    scores += scores[-1:]
    axes.plot(tokens, scores, color="0.6", linestyle="--", linewidth=1.2, label=f"{start['model']}'s frontier")


def _curve_panels(runs: Sequence[Run]) -> list[tuple[str, str]]:
    """Return the name and metric of each panel: first `expert-DOMAIN` for each domain, and then the other stages."""
    stages = {stage for run in runs for stage in run.steps}
    experts = dict.fromkeys(f"expert-{domain}" for run in runs for domain in run.values("domain"))
    trained_experts = [name for name in experts if any(stage.startswith(f"{name}-") for stage in stages)]
    panels = [(name, metric) for metric in _RL_METRICS for name in trained_experts]
    for stage, metrics in _STAGE_METRICS.items():
        if stage in stages:
            panels += [(stage, metric) for metric in metrics]
    return [panel for panel in panels if any(_has_points(run, *panel) for run in runs)]


def _has_points(run: Run, name: str, metric: str) -> bool:
    return any(_points(steps, metric) for steps in _stages_named(run, name).values())


def _stages_named(run: Run, name: str) -> dict[str, list[dict[str, Any]]]:
    """Return the steps of the stage `name`, or of each stage `name-EFFORT`."""
    return {stage: steps for stage, steps in run.steps.items() if stage == name or stage.startswith(f"{name}-")}


def _points(steps: Sequence[dict[str, Any]], metric: str) -> list[tuple[int, float]]:
    """Return a metric at each step that has it. The held-out score is the mean over the stage's domains."""
    points = []
    for step in steps:
        if metric == _HELD_OUT:
            values = [value for key, value in step.items() if key.startswith("held_out/") and key.endswith("/score")]
        else:
            values = [step[metric]] if metric in step else []
        if values:
            points.append((step["step"], fmean(values)))
    return points


def _plot_stages(axes: Axes, run: Run, name: str, metric: str, *, colour: str, label_stages: bool) -> None:
    """Plot a metric of the stage `name`, or of each stage `name-EFFORT` in turn."""
    offset = 0
    for stage, steps in _stages_named(run, name).items():
        xs, ys = _smooth([(offset + step, value) for step, value in _points(steps, metric)])
        axes.plot(xs, ys, color=colour, linewidth=1.2, marker="." if len(xs) < 10 else "", label=run.name)
        if label_stages and stage != name:
            effort = stage.rpartition("-")[2]
            axes.axvline(offset, color="0.85", linewidth=0.8, zorder=0)
            axes.text(offset, 0.02, f" {effort}", transform=axes.get_xaxis_transform(), color="0.4")
        offset += max(step["step"] for step in steps)


def _label_efforts(axes: Axes, rows: Sequence[ResultRow]) -> None:
    """Write each effort's name under its point. Efforts of about the same length share a label, to avoid overlap."""
    left, right = axes.get_xlim()
    groups: list[list[ResultRow]] = []
    for row in sorted(rows, key=lambda row: row["tokens"]):
        if not groups or row["tokens"] - groups[-1][-1]["tokens"] > _LABEL_WIDTH * (right - left):
            groups.append([])
        groups[-1].append(row)
    for group in groups:
        names = "\n".join(row["effort"] for row in sorted(group, key=lambda row: -row["score"]))
        x = fmean(row["tokens"] for row in group)
        y = min(row["ci"][0] for row in group)
        axes.annotate(names, (x, y), (0, -3), textcoords="offset points", color="C0", ha="center", va="top")


def _add_panels(figure: Figure, count: int, height: float) -> list[Axes]:
    """Lay out `count` panels in a grid, each `height` inches high."""
    rows = math.ceil(count / _COLUMNS)
    figure.set_size_inches(_WIDTH_INCHES, 0.3 + rows * height)
    return [figure.add_subplot(rows, min(count, _COLUMNS), index + 1) for index in range(count)]


def _add_legend(figure: Figure, columns: int = 4) -> None:
    """Add one legend for all the panels, with each label once."""
    by_label: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        by_label.update(zip(labels, handles, strict=True))
    figure.legend(by_label.values(), by_label.keys(), loc="outside lower center", ncols=columns)


def _smooth(points: Sequence[tuple[int, float]]) -> tuple[list[float], list[float]]:
    """Average neighbouring points until at most `_MAX_POINTS` are left. Return the xs and the ys."""
    size = len(points) // _MAX_POINTS + 1
    buckets = [points[start : start + size] for start in range(0, len(points), size)]
    xs = [fmean(x for x, _ in bucket) for bucket in buckets]
    ys = [fmean(y for _, y in bucket) for bucket in buckets]
    return xs, ys
