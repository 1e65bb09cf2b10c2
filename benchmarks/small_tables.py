"""The tables of the one run of `small`."""

from benchmarks.findings import Result, Table, marked

_COLUMNS = [("sft", "max"), *((model, effort) for model in ("expert", "student") for effort in ("max", "high", "low"))]


def small_scores(run: Result) -> Table:
    """Each domain with its tokens, and then each environment of its mix."""
    lines = [["", "Tasks", "Cold start", "Expert at max", "high", "low", "Student at max", "high", "low"]]
    for domain in run.values("domain"):
        rows = [run.matching(model, domain=domain, effort=effort)[0] for model, effort in _COLUMNS]
        lines.append([domain, str(rows[0]["n"]), *(f"{row['score']:.2f} ({row['tokens']:.0f})" for row in rows)])
        for env, first in rows[0]["envs"].items() if len(rows[0]["envs"]) > 1 else ():
            lines.append([f"`{env}`", str(first["n"]), *(f"{row['envs'][env]['score']:.2f}" for row in rows)])
    return lines


def small_figures(run: Result) -> Table:
    lines = [["Domain", "Max expert's gain: at least 0.10", "Student keeps: at least 0.90", "Low / max: under 1"]]
    for domain in run.values("domain"):
        sft, expert, student = (run.mean("score", m, domain=domain, effort="max") for m in ("sft", "expert", "student"))
        low, most = (run.mean("tokens", "student", domain=domain, effort=effort) for effort in ("low", "max"))
        gain = expert - sft
        kept = "no gain to keep"
        if gain > 0:
            share = (student - sft) / gain
            kept = marked(f"{share:z.2f}", share >= 0.9)
        lines.append([domain, marked(f"{gain:z.2f}", gain >= 0.1), kept, marked(f"{low / most:.2f}", low < most)])
    return lines
