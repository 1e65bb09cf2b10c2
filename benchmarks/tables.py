"""Writes the study's tables into the docs, and draws the README's picture, from the results files.

A page asks for a table with a line `<!-- table: NAME -->`. All that follows it, up to `<!-- end -->`, is replaced.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks import learnable, long_context, small, tiny_vision
from benchmarks.studies import distillation_tables, recipe_tables, variant_tables
from benchmarks.studies.findings import RunResults, Table, VariantResults, load_variant
from benchmarks.studies.small_tables import small_figures, small_scores
from benchmarks.study import QUANTISATION, RECIPE, RESULTS
from ninefold.core.settings import not_none
from ninefold.evaluation.frontier import score_at
from ninefold.evaluation.report import charts
from ninefold.evaluation.report.runs import Run
from ninefold.evaluation.results import ResultRow, seconds_by_kind

_DOCS = RESULTS.parent
_NAMES = ("results.md", "distillation.md", "performance.md", "vision.md", "k3-mini.md")
PAGES = (_DOCS.parent / "README.md", *(_DOCS / name for name in _NAMES))
_BLOCK = re.compile(r"(?P<start><!-- table: (?P<name>\w+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)
_FRONTIER_POINTS = 24
_K3_SEEDS = (801,)


def quantisation(rows: Sequence[ResultRow]) -> Table:
    """Tabulate QAT against quantising after training. The last column is the share of the latter's loss won back."""
    table = [["Tasks", "Measure", "Unquantised", "Quantised afterwards", "QAT", "Won back"]]
    for domain in dict.fromkeys(row["domain"] for row in rows):
        by_quant = {row["model"]: row for row in rows if row["domain"] == domain}
        for key, digits in (("score", 3), ("loss", 4)):
            values = [by_quant[quant][key] for quant in ("none", "after", "mxfp4")]
            plain, after, qat = values
            harmed = after > plain if key == "loss" else after < plain
            won_back = f"{(qat - after) / (plain - after):z.0%}" if harmed else "nothing lost"
            table.append([domain, key, *(f"{value:.{digits}f}" for value in values), won_back])
    return table


def learnt_environments(folder: Path) -> Table:
    """Tabulate each environment's score before and after a short SFT."""
    table = [["`env`", "Episodes trained on", "Before", "After"]]
    for env in learnable.SFT_STEPS:
        results = json.loads(learnable.results_file(folder, env).read_text())
        scores = [f"{row['score']:.2f} ({row['ci'][0]:.2f} to {row['ci'][1]:.2f})" for row in results["rows"]]
        table.append([f"`{env}`", str(results["episodes"]), *scores])
    return table


def stage_seconds(results: dict[str, Any]) -> Table:
    """Tabulate the seconds that a run spent in each kind of stage."""
    seconds = seconds_by_kind(results["stages"])
    return [[f"`{kind}`" for kind in seconds], [f"{total:.0f}" for total in seconds.values()]]


def fill_tables(page: str, folder: Path = RESULTS) -> str:
    """Return a page's text with each table that it asks for made from the results in `folder`."""
    recipe = load_variant(folder, "tiny", RECIPE)
    if not recipe:
        raise SystemExit(f"{folder} lacks the recipe's results; python -m benchmarks.study makes them")
    k3 = not_none(load_variant(folder, "tiny_k3", RECIPE, _K3_SEEDS))
    pretrained = json.loads((folder / small.RESULTS_FILE).read_text())
    tables = {
        "headline": recipe_tables.headline(recipe),
        "cells": recipe_tables.cells(recipe),
        "over_frontier": recipe_tables.over_frontier(recipe),
        "pass_at_k": recipe_tables.pass_at_k(recipe),
        "by_seed": recipe_tables.by_seed(recipe),
        "figures": recipe_tables.figures(recipe),
        "k3_scores": recipe_tables.headline(k3),
        "k3_by_seed": recipe_tables.by_seed(k3, _K3_SEEDS),
        "k3_figures": recipe_tables.figures(k3),
        "long_context": long_context.scores_table(json.loads((folder / long_context.RESULTS_FILE).read_text())),
        "merges": variant_tables.merges(folder, recipe),
        "ablations": variant_tables.ablations(folder),
        "distillation": distillation_tables.summary(folder),
        "distillation_candidates": distillation_tables.candidates(folder),
        "learnable": learnt_environments(folder),
        "tiny_seconds": stage_seconds(json.loads((folder / "tiny-0.json").read_text())),
        "small_scores": small_scores(RunResults(pretrained)),
        "small_figures": small_figures(RunResults(pretrained), pretrained["task_scores"]),
        "tiny_vision": tiny_vision.scores_table(json.loads((folder / tiny_vision.RESULTS_FILE).read_text())),
        "quantisation": quantisation(json.loads((folder / QUANTISATION).read_text())["rows"]),
    }
    return _BLOCK.sub(lambda block: f"{block['start']}\n{_markdown(tables[block['name']])}\n{block['end']}", page)


def picture(recipe: VariantResults) -> str:
    """Draw the report's chart of score against tokens, with the means and intervals over seeds, as SVG."""
    rows = []
    for row in recipe.runs[0].rows:
        where = {key: row[key] for key in ("model", "domain", "effort", "harness")}
        score, margin = recipe.estimate("score", **where)
        interval = [score - margin, min(1, score + margin)]
        rows.append(where | {"score": score, "ci": interval, "tokens": recipe.mean("tokens", **where)})
        if "frontier_corners" in row:
            rows[-1]["frontier_corners"] = _mean_frontier([run.select(**where)[0] for run in recipe.runs])
    return charts.score_against_tokens([Run("tiny", rows, {}, {}, {}, {})])


def _mean_frontier(starts: Sequence[ResultRow]) -> list[tuple[float, float]]:
    """Return points on the mean of several cold starts' frontiers."""
    frontiers = [start["frontier_corners"] for start in starts]
    ends = [tokens for corners in frontiers for tokens, _ in corners]
    lengths = np.linspace(min(ends), max(ends), _FRONTIER_POINTS)
    return [(tokens, fmean(score_at(corners, tokens) for corners in frontiers)) for tokens in lengths]


def _markdown(table: Table) -> str:
    """Write a table as Markdown. A row that is shorter than the heading is padded."""
    heading, *rows = table
    lines = [_markdown_row(heading), "|---" * len(heading) + "|"]
    for row in rows:
        padding = [""] * (len(heading) - len(row))
        lines.append(_markdown_row(row + padding))
    return "\n".join(lines) + "\n"


def _markdown_row(row: Iterable[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in row)


def main() -> None:
    """Update the pages and the picture in place."""
    for page in PAGES:
        page.write_text(fill_tables(page.read_text()))
    recipe = load_variant(RESULTS, "tiny", RECIPE)
    if recipe:
        (RESULTS / "tiny.svg").write_text(picture(recipe))


if __name__ == "__main__":
    main()
