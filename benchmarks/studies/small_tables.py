"""The tables of the one run of `small`."""

from benchmarks.studies.findings import RunResults, Table, flag_if_missed

_COLUMNS = [("sft", "max"), *((model, effort) for model in ("expert", "student") for effort in ("max", "high", "low"))]


def small_scores(run: RunResults) -> Table:
    """Tabulate each domain's scores and tokens, and under it the scores of each environment in its mix."""
    table = [["", "Tasks", "Cold start", "Expert at max", "high", "low", "Student at max", "high", "low"]]
    for domain in run.values("domain"):
        rows = [run.select(model, domain=domain, effort=effort)[0] for model, effort in _COLUMNS]
        table.append([domain, str(rows[0]["n"]), *(f"{row['score']:.2f} ({row['tokens']:.0f})" for row in rows)])
        envs = rows[0]["envs"]
        if len(envs) > 1:
            for env in envs:
                table.append([f"`{env}`", str(envs[env]["n"]), *(f"{row['envs'][env]['score']:.2f}" for row in rows)])
    return table


def small_figures(run: RunResults) -> Table:
    """Tabulate each domain against the three aims for `small`."""
    table = [["Domain", "Max expert's gain: at least 0.10", "Student keeps: at least 0.90", "Low / max: under 1"]]
    for domain in run.values("domain"):
        sft = run.mean("score", "sft", domain=domain, effort="max")
        gain = run.mean("score", "expert", domain=domain, effort="max") - sft
        student_gain = run.mean("score", "student", domain=domain, effort="max") - sft
        low_tokens = run.mean("tokens", "student", domain=domain, effort="low")
        max_tokens = run.mean("tokens", "student", domain=domain, effort="max")

        kept = "no gain to keep"
        if gain > 0:
            share = student_gain / gain
            kept = flag_if_missed(f"{share:z.2f}", share >= 0.9)
        shortening = flag_if_missed(f"{low_tokens / max_tokens:.2f}", low_tokens < max_tokens)
        table.append([domain, flag_if_missed(f"{gain:z.2f}", gain >= 0.1), kept, shortening])
    return table
