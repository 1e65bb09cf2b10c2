"""The tables of the one run of `small`."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from benchmarks.studies.findings import Estimate, RunResults, Table, flag_if_missed

_COLUMNS = [("sft", "max"), *((model, effort) for model in ("expert", "student") for effort in ("max", "high", "low"))]
# Student's t at 97.5%, for 128 tasks.
_STUDENT_T = 1.98


def small_scores(run: RunResults) -> Table:
    """Tabulate each domain's scores and tokens."""
    table = [["", "Cold start", "Expert at max", "high", "low", "Student at max", "high", "low"]]
    for domain in run.values("domain"):
        rows = [run.select(model, domain=domain, effort=effort)[0] for model, effort in _COLUMNS]
        table.append([domain, *(f"{row['score']:.2f} ({row['tokens']:.0f})" for row in rows)])
    return table


def small_figures(run: RunResults, task_scores: Mapping[str, Mapping[str, Sequence[float]]]) -> Table:
    """Tabulate each domain against the aims for `small`. `task_scores` has the cold start's and the max expert's."""
    table = [["Domain", "Max expert's gain: above 0", "Student keeps: at least 0.90", "Held out: at least 0.70"]]
    for domain, scores in task_scores.items():
        changes = [after - before for before, after in zip(scores["sft"], scores["expert"], strict=True)]
        gain = Estimate(fmean(changes), _STUDENT_T * stdev(changes) / len(changes) ** 0.5)
        student = run.mean("score", "student", domain=domain, effort="max")
        held_out = run.mean("score", "student", domain=domain, effort="max", harness="held_out") / student

        kept = "no gain to keep"
        if gain.mean > 0:
            share = (student - fmean(scores["sft"])) / gain.mean
            kept = flag_if_missed(f"{share:z.2f}", share >= 0.9)
        clear_gain = flag_if_missed(f"{gain:.2f}", gain.mean > gain.margin)
        table.append([domain, clear_gain, kept, flag_if_missed(f"{held_out:.2f}", held_out >= 0.7)])
    return table
