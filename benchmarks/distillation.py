"""Where does on-policy distillation pay? Warm-up with distillation, against trajectories alone at the same cost.

In each setting, both methods try their candidates on one seed. Every run is an ordinary one, so the same command
resumes where it stopped.
"""

import argparse
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ninefold
from benchmarks.studies.distillation_settings import SETTINGS, Setting
from benchmarks.studies.findings import RunResults
from benchmarks.study import RESULTS, save_compact
from ninefold.evaluation.results import read_results, tokens_by_kind

Trial = dict[str, Any]
"""One run's method, candidate and seed, with its cost and its scores."""
_MERGING_STAGES = ("trajectories", "warmup", "mopd")


def results_file(folder: Path, setting: str) -> Path:
    """Return where a setting's trials are kept."""
    return folder / f"distillation-{setting}.json"


def _run(folder: str, seed: int, words: str) -> Path:
    """Run `tiny` with these overrides, and return its folder."""
    path = Path("runs", f"{folder}-{seed}")
    ninefold.run("experiment=tiny", f"seed={seed}", f"run_dir={path}", "wandb.mode=disabled", *words.split())
    return path


def _trials(name: str, setting: Setting, seed: int) -> Iterator[Trial]:
    """Train a setting's teachers, and then yield each candidate's trial."""
    teachers = _run(f"tiny-{name}" if setting.teachers else "tiny", seed, setting.teachers)
    start = _run(f"tiny-{name}-start", seed, setting.start) if setting.start else teachers
    (cold_start,) = start.glob("stages/sft-*/model")
    shared = setting.shared.format(teachers=teachers, cold_start=cold_start)
    for method, candidates in setting.candidates.items():
        for index, candidate in enumerate(candidates):
            folder = _run(f"tiny-{name}-{method}{index}", seed, f"{setting.teachers} {shared} {candidate}")
            yield {"method": method, "candidate": candidate, "seed": seed, **_measures(folder)}


def _measures(folder: Path) -> dict[str, float]:
    results = read_results(folder, "run_dir")
    run = RunResults(results)
    costs = tokens_by_kind(results)
    return {
        "tokens": sum(costs.get(stage, 0) for stage in _MERGING_STAGES),
        "score": run.mean("score_in_budget"),
        "held_out": run.mean("score_in_budget", harness="held_out"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distillation", description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--seed", type=int, default=301)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for name in options.settings:
        trials = list(_trials(name, SETTINGS[name], options.seed))
        save_compact(json.dumps({"trials": trials}), results_file(options.results, name))


if __name__ == "__main__":
    main()
