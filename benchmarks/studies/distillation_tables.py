"""The tables of where on-policy distillation pays."""

import json
from pathlib import Path

from benchmarks.distillation import Trial, results_file
from benchmarks.studies.distillation_settings import SETTINGS
from benchmarks.studies.findings import Table

_SHOWN_KEYS = {
    "trajectories.per_expert": "Trajectories",
    "trajectories.keep": "Kept",
    "warmup.steps": "Warm-up steps",
    "warmup.optim.lr": "Its rate",
    "mopd.steps": "Distillation steps",
    "mopd.optim.lr": "Its rate",
}


def summary(folder: Path) -> Table:
    """Tabulate the best candidate of each method in each setting."""
    table = [["Setting", "Thousand tokens", "With distillation", "Trajectories that passed", "All trajectories"]]
    for name, setting in SETTINGS.items():
        trials = _load(folder, name)
        distilled = _best([trial for trial in trials if trial["method"] == "distillation"])
        alone = [trial for trial in trials if trial["method"] == "trajectories"]
        chosen = [distilled]
        for keep in ("passed", "all"):
            chosen.append(_best([trial for trial in alone if _overrides(trial)["trajectories.keep"] == keep]))
        scores = [f"{trial['score']:.3f} ({trial['held_out']:.3f})" for trial in chosen]
        table.append([f"`{name}`: {setting.title}", _cost(distilled), *scores])
    return table


def candidates(folder: Path) -> Table:
    """Tabulate every candidate that was tried."""
    table = [["Setting", *_SHOWN_KEYS.values(), "Thousand tokens", "Score"]]
    for name in SETTINGS:
        for trial in _load(folder, name):
            shown = [_overrides(trial).get(key, "") for key in _SHOWN_KEYS]
            table.append([f"`{name}`", *shown, _cost(trial), f"{trial['score']:.3f}"])
    return table


def _load(folder: Path, setting: str) -> list[Trial]:
    return json.loads(results_file(folder, setting).read_text())["trials"]


def _best(trials: list[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial["score"])


def _overrides(trial: Trial) -> dict[str, str]:
    return dict(word.split("=") for word in trial["candidate"].split())


def _cost(trial: Trial) -> str:
    return f"{trial['tokens'] / 1000:.0f}"
