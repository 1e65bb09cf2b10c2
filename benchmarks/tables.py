"""Writes the study's tables into the docs, and draws the README's picture, from the results files."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.findings import Result, Seeds, Table, load, marked
from benchmarks.small_tables import small_figures, small_scores
from benchmarks.study import ABLATIONS, BASELINES, QUANTISATION, RECIPE, RESULTS, SEEDS
from ninefold.evaluation.report import charts
from ninefold.evaluation.report.runs import Run
from ninefold.evaluation.results import ResultRow

PAGES = (RESULTS.parent.parent / "README.md", RESULTS.parent / "results.md")
_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_MODELS = {"sft": "cold start", "expert": "expert", "warmup": "warm-up", "student": "student"}


def headline(recipe: Seeds) -> Table:
    def cell(model: str, **where: str) -> str:
        return f"{recipe.of('score', model, **where).mean:.2f} ({recipe.of('tokens', model, **where).mean:.0f})"

    lines = [["", "Cold start", "Expert at max", "Student at max", "high", "low"]]
    for domain in recipe.runs[0].values("domain"):
        students = [cell("student", domain=domain, effort=effort) for effort in recipe.runs[0].values("effort")]
        lines.append([domain, *(cell(model, domain=domain, effort="max") for model in ("sft", "expert")), *students])
    return lines


def cells(recipe: Seeds) -> Table:
    efforts = recipe.runs[0].values("effort")
    lines = [["Domain", "Model", *efforts, f"Greedy: {', '.join(efforts)}"]]
    for domain, model in itertools.product(recipe.runs[0].values("domain"), _MODELS):
        places = [{"model": model, "domain": domain, "effort": effort} for effort in efforts]
        shown = [f"{recipe.of('score', **at):.2f} ({recipe.of('tokens', **at).mean:.1f})" for at in places]
        greedy = [f"{recipe.of('greedy_score', **at).mean:.2f}" for at in places if model != "warmup"]
        lines.append([domain if model == "sft" else "", _MODELS[model], *shown, ", ".join(greedy)])
    return lines


def by_seed(recipe: Seeds) -> Table:
    domains = recipe.runs[0].values("domain")
    lines = [["Seed", f"Max expert: {', '.join(domains)}", *(f"All cells: {name}" for name in _MODELS.values())]]
    for seed, run in zip(SEEDS, recipe.runs, strict=True):
        best = ", ".join(f"{run.mean('score', 'expert', domain=domain, effort='max'):.2f}" for domain in domains)
        lines.append([str(seed), best, *(f"{run.mean('score', model):.3f}" for model in _MODELS)])
    return lines


def figures(recipe: Seeds) -> Table:
    """Each is worked out from the seeds' means."""
    domains, efforts = map(recipe.runs[0].values, ("domain", "effort"))
    grid = [{"domain": domain, "effort": effort} for domain in domains for effort in efforts]

    def at(key: str, model: str, **where: str) -> float:
        return recipe.of(key, model, **where).mean

    def by_domain(key: str, model: str, effort: str) -> list[float]:
        return [at(key, model, domain=domain, effort=effort) for domain in domains]

    def ratios(key: str, one: str, other: str) -> list[float]:
        return [a / b for a, b in zip(by_domain(key, "expert", one), by_domain(key, "expert", other), strict=True)]

    def kept(key: str, **where: str) -> float:
        sft, expert, student = (at(key, model, **where) for model in ("sft", "expert", "student"))
        return (student - sft) / (expert - sft)

    start, best = by_domain("score", "sft", "max"), by_domain("score", "expert", "max")
    drift = [abs(at("tokens", "student", **cell) / at("tokens", "expert", **cell) - 1) for cell in grid]
    unseen = [at("score", "student", harness="held_out", **cell) / at("score", "student", **cell) for cell in grid]
    losses = [at("score", "expert", **cell) - at("score", "student", **cell) for cell in grid]
    floors = {
        "Cold start's score, in the worst domain": (0.3, min(start)),
        "Max expert's score, likewise": (0.75, min(best)),
        "Its gain over the cold start": (0.15, min(b - a for a, b in zip(start, best, strict=True))),
        "Low expert's score over max's": (0.5, min(ratios("score", "low", "max"))),
        "Share of the experts' gain that the student keeps, over all nine cells": (0.95, kept("score")),
        "The same, at max": (0.95, kept("score", effort="max")),
        "The same, over all cells, with 0 for a trajectory over budget": (0.95, kept("score_in_budget")),
        "Student's score under held-out harnesses over seen, in the worst cell": (0.8, min(unseen)),
        "Share of the warm-up's KL that distillation removes": (1 / 3, 1 - at("kl", "student") / at("kl", "warmup")),
    }
    steps = ratios("tokens", "high", "max") + ratios("tokens", "low", "high")
    ceilings = {
        "An expert's tokens over the next effort up, at most": (1, max(steps)),
        "Low expert's tokens over max's, in the worst domain": (0.7, max(ratios("tokens", "low", "max"))),
        "Expert's score less the student's, on average": (0.03, sum(losses) / len(losses)),
        "The same, in the worst cell": (0.1, max(losses)),
        "Student's tokens against the expert's, as a share, in the worst cell": (0.2, max(drift)),
    }
    lines = [["Figure", "Aim", "Measured"]]
    for sign, word, aims in ((1, "at least", floors), (-1, "at most", ceilings)):
        for name, (aim, value) in aims.items():
            lines.append([name, f"{word} {aim:.2g}", marked(f"{value:z.3f}", sign * value >= sign * aim)])
    return lines


def merges(study: dict[str, Seeds | None], recipe: Seeds) -> Table:
    lines = [["Run", "Million tokens", "Score at max", "Score", "Score in budget", "Less the recipe's", "Low / max"]]
    for name in (RECIPE, *BASELINES, "r_max_1"):
        if not (seeds := study[name]):
            lines.append([f"`{name}`", "not run"])
            continue
        scores = seeds.of("score", effort="max"), seeds.of("score"), seeds.of("score_in_budget")
        change = "" if seeds is recipe else f"{seeds.less(recipe, 'score_in_budget'):+.3f}"
        lines.append([f"`{name}`", _spent(seeds), *(f"{score:.3f}" for score in scores), change, _shortening(seeds)])
    return lines


def ablations(study: dict[str, Seeds | None], recipe: Seeds) -> Table:
    lines = [["Experts of", "Score at max", "Less the recipe's", "Score in budget", "Less the recipe's"]]
    lines[0] += ["Held-out harnesses, at max", "Low / max"]
    for name in (RECIPE, *(name for name in ABLATIONS if name != "r_max_1")):
        if not (seeds := study[name]):
            lines.append([f"`{name}`", "not run"])
            continue
        lines.append(line := [f"`{name}`"])
        for key, where in (("score", {"effort": "max"}), ("score_in_budget", dict[str, str]())):
            change = "" if seeds is recipe else f"{seeds.less(recipe, key, 'expert', **where):+.3f}"
            line += [f"{seeds.of(key, 'expert', **where):.3f}", change]
        line += [f"{seeds.of('score', 'expert', harness='held_out', effort='max'):.3f}", _shortening(seeds, "expert")]
    return lines


def quantisation(rows: Sequence[ResultRow]) -> Table:
    """The last column is the share of what quantising afterwards loses, where it loses anything."""
    lines = [["Tasks", "Measure", "Unquantised", "Quantised afterwards", "QAT", "Won back"]]
    for domain in dict.fromkeys(row["domain"] for row in rows):
        arms = {row["model"]: row for row in rows if row["domain"] == domain}
        for key, digits in (("score", 3), ("loss", 4)):
            plain, after, qat = values = [arms[quant][key] for quant in ("none", "after", "mxfp4")]
            harmed = after > plain if key == "loss" else after < plain
            share = f"{(qat - after) / (plain - after):z.0%}" if harmed else "nothing lost"
            lines.append([domain, key, *(f"{value:.{digits}f}" for value in values), share])
    return lines


def rewritten(page: str, folder: Path = RESULTS) -> str:
    study = {variant: load(folder, "tiny", variant) for variant in (RECIPE, *BASELINES, *ABLATIONS)}
    if not (recipe := study[RECIPE]):
        raise SystemExit(f"{folder} lacks the recipe's results; python -m benchmarks.study makes them")
    tables = {table.__name__: table(recipe) for table in (headline, cells, by_seed, figures)}
    tables |= {table.__name__: table(study, recipe) for table in (merges, ablations)}
    small = Result(json.loads((folder / "small-0.json").read_text()))
    tables |= {table.__name__: table(small) for table in (small_scores, small_figures)}
    tables["quantisation"] = quantisation(json.loads((folder / QUANTISATION).read_text())["rows"])
    return _BLOCK.sub(lambda block: f"{block[1]}\n{_markdown(tables[block[2]])}\n{block[3]}", page)


def picture(recipe: Seeds) -> str:
    rows = []
    for row in recipe.runs[0].rows:
        where = {key: row[key] for key in ("model", "domain", "effort", "harness")}
        (score, margin), tokens = recipe.of("score", **where), recipe.of("tokens", **where).mean
        rows.append(where | {"score": score, "ci": [score - margin, min(1, score + margin)], "tokens": tokens})
    return charts.score_against_tokens([Run("tiny", rows, {}, {}, {}, {})])


def _spent(seeds: Seeds) -> str:
    return f"{seeds.over(lambda run: run.spent()).mean / 1e6:.1f}"


def _shortening(seeds: Seeds, model: str = "last") -> str:
    """The low effort's tokens over max's."""
    low, most = (seeds.of("tokens", model, effort=effort).mean for effort in ("low", "max"))
    return f"{low / most:.2f}"


def _markdown(table: Sequence[Sequence[str]]) -> str:
    def line(words: Iterable[str]) -> str:
        return "|" + "".join(f" {word} |" if word else " |" for word in words) + "\n"

    width = len(table[0])
    return (
        line(table[0]) + "|---" * width + "|\n" + "".join(line([*row, *[""] * (width - len(row))]) for row in table[1:])
    )


def main() -> None:
    for page in PAGES:
        page.write_text(rewritten(page.read_text()))
    if recipe := load(RESULTS, "tiny", RECIPE):
        (RESULTS / "tiny.svg").write_text(picture(recipe))


if __name__ == "__main__":
    main()
