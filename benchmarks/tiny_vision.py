"""Runs `tiny_vision`, and scores its max expert again with each task's pictures swapped for another task's."""

import argparse
import json
import logging
import random
from pathlib import Path
from typing import Any

import ninefold
from benchmarks.studies.findings import RunResults, Table
from benchmarks.study import RESULTS, save_compact
from ninefold.envs.general.visual import VisualConfig, VisualEnv

RESULTS_FILE = "tiny_vision.json"
_EXPERIMENT = "experiment=tiny_vision"


class Swapped(VisualEnv):
    """The `visual` environment, in which a task may show the picture, and so the crops, of another."""

    def __init__(self, size: int, swap: bool) -> None:
        super().__init__(VisualConfig(size))
        self._swap = swap

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        task = super().generate(rng, level)
        other = super().generate(rng, level)
        # A chart's question gets a chart, so that only the answer is lost.
        while other["answer"].isdigit() != task["answer"].isdigit():
            other = super().generate(rng, level)
        return task | {key: other[key] for key in ("scene", "images")} if self._swap else task


def swapped_score(run_dir: Path, seed: int, swap: bool) -> dict[str, Any]:
    """Return the max expert's row of results. With no `swap`, it is the control."""
    size = json.loads((run_dir / "config.json").read_text())["visual"]["size"]
    env = f"+envs.swapped={{_target_:benchmarks.tiny_vision.Swapped,size:{size},swap:{swap}}}"
    settings = [f"model={run_dir / 'experts/general-max'}", f"seed={seed}", "grid.efforts=[max]"]
    rows = ninefold.evaluate(_EXPERIMENT, *settings, env, "domains.general.env=swapped")
    return next(row for row in rows if row["harness"] == "seen")


def scores_table(results: dict[str, Any]) -> Table:
    """Tabulate each model's score, and its crops for each task."""
    run = RunResults(results)
    rows = {"Cold start": run.select("sft", effort="max")[0]}
    for model in ("expert", "student"):
        rows |= {f"{model.capitalize()} at {row['effort']}": row for row in run.select(model)}
    rows["Expert at max, on new tasks"] = results["control"]
    rows["The same, with pictures swapped"] = results["swapped"]
    table = [["", "Score (95% interval)", "Crops for each task", "Malformed calls"]]
    for name, row in rows.items():
        score = f"{row['score']:.2f} ({row['ci'][0]:.2f} to {row['ci'][1]:.2f})"
        table.append([name, score, f"{row['calls'] - row['malformed_calls']:.2f}", f"{row['malformed_calls']:.2f}"])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiny_vision", description=__doc__)
    parser.add_argument("--run-dir", type=Path, default=Path("runs/tiny_vision-601"))
    parser.add_argument("--seed", type=int, default=601)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    ninefold.run(_EXPERIMENT, f"seed={options.seed}", f"run_dir={options.run_dir}")
    results = json.loads((options.run_dir / "results.json").read_text())
    results["control"] = swapped_score(options.run_dir, options.seed, swap=False)
    results["swapped"] = swapped_score(options.run_dir, options.seed, swap=True)
    save_compact(json.dumps(results), RESULTS / RESULTS_FILE)


if __name__ == "__main__":
    main()
