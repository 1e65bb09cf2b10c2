"""The tables of where on-policy distillation pays."""

import json
from pathlib import Path
from statistics import fmean

from benchmarks.distillation import Trial, best, results_file
from benchmarks.studies.distillation_settings import METHODS, SETTINGS, TUNING_SEED
from benchmarks.studies.findings import Table, estimate

_SHOWN_KEYS = {
    "trajectories.per_expert": "Trajectories",
    "trajectories.keep": "Kept",
    "warmup.steps": "Warm-up steps",
    "warmup.optim.lr": "Its rate",
    "mopd.steps": "Distillation steps",
    "mopd.optim.lr": "Its rate",
}


def summary(folder: Path) -> Table:
    """Tabulate each setting's best candidates: on the tuning seed, and on the study's seeds where they were run."""
    table = [
        ["Setting", "Thousand tokens", "Tuning seed", "Three other seeds", "Difference", "Under held-out harnesses"]
    ]
    for name, setting in SETTINGS.items():
        trials = _load(folder, name)
        chosen = [best(trials, method) for method in METHODS]
        line = [setting.title, _both([trial["tokens"] / 1000 for trial in chosen], digits=0)]
        line.append(_both([trial["score"] for trial in chosen], digits=3))
        later = [trial for trial in trials if trial["seed"] != TUNING_SEED]
        if later:
            by_method = [[trial for trial in later if trial["method"] == method] for method in METHODS]
            line.append(_both([fmean(trial["score"] for trial in own) for own in by_method], digits=3))
            for key in ("score", "held_out"):
                leads = [ours[key] - theirs[key] for ours, theirs in zip(*by_method, strict=True)]
                line.append(f"{estimate(leads):+z.3f}")
        table.append(line)
    return table


def candidates(folder: Path) -> Table:
    """Tabulate every candidate that was tried on the tuning seed."""
    table = [["Setting", *_SHOWN_KEYS.values(), "Thousand tokens", "Score"]]
    for name in SETTINGS:
        for trial in _load(folder, name):
            if trial["seed"] == TUNING_SEED:
                overrides = dict(word.split("=") for word in trial["candidate"].split())
                shown = [overrides.get(key, "") for key in _SHOWN_KEYS]
                table.append([f"`{name}`", *shown, f"{trial['tokens'] / 1000:.0f}", f"{trial['score']:.3f}"])
    return table


def _load(folder: Path, setting: str) -> list[Trial]:
    return json.loads(results_file(folder, setting).read_text())["trials"]


def _both(values: list[float], digits: int) -> str:
    return " against ".join(f"{value:.{digits}f}" for value in values)
