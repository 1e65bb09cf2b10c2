"""The tables that compare the recipe with its baselines and ablations."""

from pathlib import Path

from benchmarks.studies.findings import RunResults, Table, VariantResults, load_variant
from benchmarks.study import BASELINES, DISTILLATION_ABLATIONS, EXPERT_ABLATIONS, RECIPE
from ninefold.core.settings import not_none

_UNCUED_SEEDS = (101, 102, 103)
"""The experts' ablations were run on tasks with no cues, and have a run of the recipe of their own."""


def merges(folder: Path, recipe: VariantResults) -> Table:
    """Tabulate each way of getting one model for every domain and effort, against the recipe."""
    table = [["Run", "Million tokens", "Score at max", "Score", "Score in budget", "Less the recipe's", "Low / max"]]
    for name in (RECIPE, *BASELINES, *DISTILLATION_ABLATIONS):
        variant = recipe if name == RECIPE else load_variant(folder, "tiny", name)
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


def ablations(folder: Path) -> Table:
    """Tabulate the experts of each ablation, against the recipe's."""
    table = [["Experts of", "Score at max", "Less the recipe's", "Score in budget", "Less the recipe's"]]
    table[0] += ["Held-out harnesses, at max", "Low / max"]
    recipe = not_none(load_variant(folder, "uncued", RECIPE, _UNCUED_SEEDS))
    for name in (RECIPE, *EXPERT_ABLATIONS):
        variant = recipe if name == RECIPE else not_none(load_variant(folder, "uncued", name, _UNCUED_SEEDS))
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


def _difference(variant: VariantResults, recipe: VariantResults, key: str, **where: str) -> str:
    return "" if variant is recipe else f"{variant.minus(recipe, key, **where):+.3f}"


def _low_over_max(variant: VariantResults, model: str) -> str:
    ratio = variant.mean("tokens", model, effort="low") / variant.mean("tokens", model, effort="max")
    return f"{ratio:.2f}"
