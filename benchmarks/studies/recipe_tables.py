"""The tables of the recipe's own runs of `tiny`."""

import functools
import itertools
from collections.abc import Sequence
from statistics import fmean

from benchmarks.studies.findings import RunResults, Table, VariantResults, flag_if_missed
from benchmarks.study import SEEDS

_MODEL_LABELS = {"sft": "cold start", "expert": "expert", "student": "student"}
_KS = ("1", "2", "4", "8")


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
            greedy.append(f"{recipe.mean('greedy_score', **cell):.2f}")
        table.append([domain if model == "sft" else "", _MODEL_LABELS[model], *sampled, ", ".join(greedy)])
    return table


def over_frontier(recipe: VariantResults) -> Table:
    """Tabulate how far each model's score is above the cold start's frontier, at that model's length."""
    efforts = recipe.values("effort")
    table = [["Domain", "Model", *efforts]]
    for domain, model in itertools.product(recipe.values("domain"), ("expert", "student")):
        line = [domain if model == "expert" else "", model]
        for effort in efforts:
            lead = recipe.over_seeds(functools.partial(_lead, model=model, domain=domain, effort=effort))
            line.append(f"{lead:+z.2f}")
        table.append(line)
    return table


def pass_at_k(recipe: VariantResults) -> Table:
    """Tabulate the cold start's pass@k beside the max expert's pass@1."""
    table = [["Domain", *(f"Cold start's pass@{k}" for k in _KS), "Max expert's pass@1"]]
    for domain in recipe.values("domain"):
        starts = [run.select("sft", domain=domain, effort="max")[0]["frontier_pass_at"] for run in recipe.runs]
        passes = [fmean(start[k] for start in starts) for k in _KS]
        passes.append(recipe.mean("score", "expert", domain=domain, effort="max"))
        table.append([domain, *(f"{share:.2f}" for share in passes)])
    return table


def by_seed(recipe: VariantResults, seeds: Sequence[int] = SEEDS) -> Table:
    """Tabulate each seed and domain against the aims that every one of them should meet."""
    table = [["Seed", "Domain", "Best expert over the frontier: at least 0.10", "Greedy gain at max: at least 0.15"]]
    table[0] += ["Tokens, high / max: at most 0.9", "low / high", "Student keeps, all domains: at least 0.95"]
    for seed, run in zip(seeds, recipe.runs, strict=True):
        lines = [["", domain, *_domain_aims(run, domain)] for domain in run.values("domain")]
        kept = _gain_kept(run, "score")
        lines[0][0] = str(seed)
        lines[0].append(flag_if_missed(f"{kept:.2f}", kept >= 0.95))
        table += lines
    return table


def _domain_aims(run: RunResults, domain: str) -> list[str]:
    efforts = run.values("effort")
    lead = max(_lead(run, "expert", domain, effort) for effort in efforts)
    expert, start = (run.mean("greedy_score", model, domain=domain, effort="max") for model in ("expert", "sft"))
    tokens = [run.mean("tokens", "expert", domain=domain, effort=effort) for effort in efforts]
    ratios = [shorter / longer for longer, shorter in itertools.pairwise(tokens)]
    return [
        flag_if_missed(f"{lead:z.3f}", lead >= 0.1),
        flag_if_missed(f"{expert - start:z.3f}", expert - start >= 0.15),
        *(flag_if_missed(f"{ratio:.3f}", ratio <= 0.9) for ratio in ratios),
    ]


def _lead(run: RunResults, model: str, domain: str, effort: str) -> float:
    """Return a model's score less the frontier's."""
    (row,) = run.select(model, domain=domain, effort=effort)
    return row["score"] - row["frontier"]


def _gain_kept(results: RunResults | VariantResults, key: str, **where: str) -> float:
    """Return the share of the experts' gain over the cold start that the student has."""
    sft, expert, student = (results.mean(key, model, **where) for model in ("sft", "expert", "student"))
    return (student - sft) / (expert - sft)


def figures(recipe: VariantResults) -> Table:
    """Tabulate the recipe against its other aims. Each figure is worked out from the seeds' means."""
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

    gain_kept = functools.partial(_gain_kept, recipe)
    gains = [expert - sft for sft, expert in zip(at_max("sft"), at_max("expert"), strict=True)]
    held_out = [mean("score", "student", harness="held_out", **at) / mean("score", "student", **at) for at in grid]
    kl_removed = 1 - mean("kl", "student") / mean("kl", "warmup")
    # Each is an aim, and then what was measured.
    floors = {
        "Cold start's score, in the worst domain": (0.3, min(at_max("sft"))),
        "Max expert's score, likewise": (0.75, min(at_max("expert"))),
        "Its gain over the cold start": (0.15, min(gains)),
        "Low expert's score over max's": (0.5, min(expert_ratios("score", "low", "max"))),
        "Share of the experts' gain that the student keeps, at max": (0.95, gain_kept("score", effort="max")),
        "The same, over all cells, with 0 for a trajectory over budget": (0.95, gain_kept("score_in_budget")),
        "Student's score under held-out harnesses over seen, in the worst cell": (0.8, min(held_out)),
        "Share of the warm-up's KL that distillation removes": (1 / 3, kl_removed),
    }

    score_gaps = [mean("score", "expert", **at) - mean("score", "student", **at) for at in grid]
    length_gaps = [abs(mean("tokens", "student", **at) / mean("tokens", "expert", **at) - 1) for at in grid]
    ceilings = {
        "Low expert's tokens over max's, in the worst domain": (0.7, max(expert_ratios("tokens", "low", "max"))),
        "Expert's score less the student's, on average": (0.03, sum(score_gaps) / len(score_gaps)),
        "The same, in the worst cell": (0.1, max(score_gaps)),
        "Student's tokens against the expert's, as a share, in the worst cell": (0.2, max(length_gaps)),
    }

    table = [["Figure", "Aim", "Measured"]]
    for name, (aim, value) in floors.items():
        table.append([name, f"at least {aim:.2g}", flag_if_missed(f"{value:z.3f}", value >= aim)])
    for name, (aim, value) in ceilings.items():
        table.append([name, f"at most {aim:.2g}", flag_if_missed(f"{value:z.3f}", value <= aim)])
    return table
