"""Writes the study's tables into the docs, and draws the README's picture, from the results files.

A page asks for a table with a line `<!-- table: NAME -->`. All that follows it, up to `<!-- end -->`, is replaced.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.studies.findings import RunResults, Table, VariantResults, flag_if_missed, load_variant
from benchmarks.studies.small_tables import small_figures, small_scores
from benchmarks.study import ABLATIONS, BASELINES, QUANTISATION, RECIPE, RESULTS, SEEDS, VARIANTS
from ninefold.evaluation.report import charts
from ninefold.evaluation.report.runs import Run
from ninefold.evaluation.results import ResultRow

PAGES = (RESULTS.parent.parent / "README.md", RESULTS.parent / "results.md")
_BLOCK = re.compile(r"(?P<start><!-- table: (?P<name>\w+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)
_MODEL_LABELS = {"sft": "cold start", "expert": "expert", "warmup": "warm-up", "student": "student"}
_COMPARED_BY_STUDENT = ("r_max_1", "overlap")
"""The ablations that change distillation. The others stop at their experts."""
Study = dict[str, VariantResults | None]
"""Each variant's results, or None where it has not been run."""


def headline(recipe: VariantResults) -> Table:
    """Tabulate each domain's score and tokens for the cold start, the max expert and the student at each effort."""
    columns = [("sft", "max"), ("expert", "max"), *(("student", effort) for effort in recipe.values("effort"))]
    table = [["", "Cold start", "Expert at max", "Student at max", "high", "low"]]
    for domain in recipe.values("domain"):
        line = [domain]
        for model, effort in columns:
            score = recipe.mean("score", model, domain=domain, effort=effort)
            tokens = recipe.mean("tokens", model, domain=domain, effort=effort)
            line.append(f"{score:.2f} ({tokens:.0f})")
        table.append(line)
    return table


def cells(recipe: VariantResults) -> Table:
    """Tabulate every model in every domain and effort, with intervals and greedy scores."""
    efforts = recipe.values("effort")
    table = [["Domain", "Model", *efforts, f"Greedy: {', '.join(efforts)}"]]
    for domain, model in itertools.product(recipe.values("domain"), _MODEL_LABELS):
        sampled = []
        greedy = []
        for effort in efforts:
            cell = {"model": model, "domain": domain, "effort": effort}
            sampled.append(f"{recipe.estimate('score', **cell):.2f} ({recipe.mean('tokens', **cell):.1f})")
            if model != "warmup":
                greedy.append(f"{recipe.mean('greedy_score', **cell):.2f}")
        table.append([domain if model == "sft" else "", _MODEL_LABELS[model], *sampled, ", ".join(greedy)])
    return table


def by_seed(recipe: VariantResults) -> Table:
    """Tabulate each seed's own scores."""
    domains = recipe.values("domain")
    table = [["Seed", f"Max expert: {', '.join(domains)}", *(f"All cells: {name}" for name in _MODEL_LABELS.values())]]
    for seed, run in zip(SEEDS, recipe.runs, strict=True):
        experts = ", ".join(f"{run.mean('score', 'expert', domain=domain, effort='max'):.2f}" for domain in domains)
        table.append([str(seed), experts, *(f"{run.mean('score', model):.3f}" for model in _MODEL_LABELS)])
    return table


def figures(recipe: VariantResults, overlap: VariantResults | None) -> Table:
    """Tabulate the recipe against its aims, as sampling and learning take turns and as they overlap."""
    table = [["Figure", "Aim", "Measured", "With overlap"], *_against_aims(recipe)]
    if overlap:
        for row, (*_, measured) in zip(table[1:], _against_aims(overlap), strict=True):
            row.append(measured)
    return table


def _against_aims(recipe: VariantResults) -> Table:
    """Return a row for each aim. Each figure is worked out from the seeds' means."""
    mean = recipe.mean
    domains = recipe.values("domain")
    grid = [{"domain": domain, "effort": effort} for domain in domains for effort in recipe.values("effort")]

    def at_max(model: str) -> list[float]:
        return [mean("score", model, domain=domain, effort="max") for domain in domains]

    def expert_ratios(key: str, effort: str, other_effort: str) -> list[float]:
        return [
            mean(key, "expert", domain=domain, effort=effort) / mean(key, "expert", domain=domain, effort=other_effort)
            for domain in domains
        ]

    def gain_kept(key: str, **where: str) -> float:
        sft = mean(key, "sft", **where)
        return (mean(key, "student", **where) - sft) / (mean(key, "expert", **where) - sft)

    gains = [expert - sft for sft, expert in zip(at_max("sft"), at_max("expert"), strict=True)]
    held_out = [mean("score", "student", harness="held_out", **at) / mean("score", "student", **at) for at in grid]
    kl_removed = 1 - mean("kl", "student") / mean("kl", "warmup")
    # Each is an aim, and then what was measured.
    floors = {
        "Cold start's score, in the worst domain": (0.3, min(at_max("sft"))),
        "Max expert's score, likewise": (0.75, min(at_max("expert"))),
        "Its gain over the cold start": (0.15, min(gains)),
        "Low expert's score over max's": (0.5, min(expert_ratios("score", "low", "max"))),
        "Share of the experts' gain that the student keeps, over all nine cells": (0.95, gain_kept("score")),
        "The same, at max": (0.95, gain_kept("score", effort="max")),
        "The same, over all cells, with 0 for a trajectory over budget": (0.95, gain_kept("score_in_budget")),
        "Student's score under held-out harnesses over seen, in the worst cell": (0.8, min(held_out)),
        "Share of the warm-up's KL that distillation removes": (1 / 3, kl_removed),
    }

    effort_steps = expert_ratios("tokens", "high", "max") + expert_ratios("tokens", "low", "high")
    score_gaps = [mean("score", "expert", **at) - mean("score", "student", **at) for at in grid]
    length_gaps = [abs(mean("tokens", "student", **at) / mean("tokens", "expert", **at) - 1) for at in grid]
    ceilings = {
        "An expert's tokens over the next effort up, at most": (1, max(effort_steps)),
        "Low expert's tokens over max's, in the worst domain": (0.7, max(expert_ratios("tokens", "low", "max"))),
        "Expert's score less the student's, on average": (0.03, sum(score_gaps) / len(score_gaps)),
        "The same, in the worst cell": (0.1, max(score_gaps)),
        "Student's tokens against the expert's, as a share, in the worst cell": (0.2, max(length_gaps)),
    }

    table = []
    for name, (aim, value) in floors.items():
        table.append([name, f"at least {aim:.2g}", flag_if_missed(f"{value:z.3f}", value >= aim)])
    for name, (aim, value) in ceilings.items():
        table.append([name, f"at most {aim:.2g}", flag_if_missed(f"{value:z.3f}", value <= aim)])
    return table


def merges(study: Study, recipe: VariantResults) -> Table:
    """Tabulate each way of getting one model for every domain and effort, against the recipe."""
    table = [["Run", "Million tokens", "Score at max", "Score", "Score in budget", "Less the recipe's", "Low / max"]]
    for name in (RECIPE, *BASELINES, *_COMPARED_BY_STUDENT):
        variant = study[name]
        if not variant:
            table.append([f"`{name}`", "not run"])
            continue
        table.append(
            [
                f"`{name}`",
                f"{variant.over_seeds(RunResults.tokens_spent).mean / 1e6:.1f}",
                f"{variant.estimate('score', effort='max'):.3f}",
                f"{variant.estimate('score'):.3f}",
                f"{variant.estimate('score_in_budget'):.3f}",
                _difference(variant, recipe, "score_in_budget"),
                _low_over_max(variant, "last"),
            ]
        )
    return table


def ablations(study: Study, recipe: VariantResults) -> Table:
    """Tabulate the experts of each ablation, against the recipe's."""
    table = [["Experts of", "Score at max", "Less the recipe's", "Score in budget", "Less the recipe's"]]
    table[0] += ["Held-out harnesses, at max", "Low / max"]
    for name in (RECIPE, *(name for name in ABLATIONS if name not in _COMPARED_BY_STUDENT)):
        variant = study[name]
        if not variant:
            table.append([f"`{name}`", "not run"])
            continue
        table.append(
            [
                f"`{name}`",
                f"{variant.estimate('score', 'expert', effort='max'):.3f}",
                _difference(variant, recipe, "score", model="expert", effort="max"),
                f"{variant.estimate('score_in_budget', 'expert'):.3f}",
                _difference(variant, recipe, "score_in_budget", model="expert"),
                f"{variant.estimate('score', 'expert', harness='held_out', effort='max'):.3f}",
                _low_over_max(variant, "expert"),
            ]
        )
    return table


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


def fill_tables(page: str, folder: Path = RESULTS) -> str:
    """Return a page's text with each table that it asks for made from the results in `folder`."""
    study = {variant: load_variant(folder, "tiny", variant) for variant in VARIANTS}
    recipe = study[RECIPE]
    if not recipe:
        raise SystemExit(f"{folder} lacks the recipe's results; python -m benchmarks.study makes them")
    small = RunResults(json.loads((folder / "small-0.json").read_text()))
    tables = {
        "headline": headline(recipe),
        "cells": cells(recipe),
        "by_seed": by_seed(recipe),
        "figures": figures(recipe, study["overlap"]),
        "merges": merges(study, recipe),
        "ablations": ablations(study, recipe),
        "small_scores": small_scores(small),
        "small_figures": small_figures(small),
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
    return charts.score_against_tokens([Run("tiny", rows, {}, {}, {}, {})])


def _difference(variant: VariantResults, recipe: VariantResults, key: str, **where: str) -> str:
    return "" if variant is recipe else f"{variant.minus(recipe, key, **where):+.3f}"


def _low_over_max(variant: VariantResults, model: str) -> str:
    ratio = variant.mean("tokens", model, effort="low") / variant.mean("tokens", model, effort="max")
    return f"{ratio:.2f}"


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
