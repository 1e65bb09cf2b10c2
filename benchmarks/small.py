"""Keeps the results of a finished run of `small`, with the score on each task, from which gains are paired."""

import argparse
import json
from pathlib import Path

from benchmarks.study import RESULTS, save_compact
from ninefold.evaluation.evaluate import load_results

RESULTS_FILE = "small.json"


def task_scores(run_dir: Path, stage: dict[str, str], domain: str) -> list[float]:
    """Return one evaluation's scores at the highest effort, in the order of the tasks' keys."""
    results = load_results(run_dir / "stages" / stage["folder"])
    (result,) = (each for each in results if (each.domain, each.effort, each.harness) == (domain, "max", "seen"))
    return [episode.score for episode in sorted(result.sampled)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.small", description=__doc__)
    parser.add_argument("run_dir", type=Path)
    run_dir = parser.parse_args().run_dir
    results = json.loads((run_dir / "results.json").read_text())
    stages = results["stages"]
    results["task_scores"] = {
        domain: {
            "sft": task_scores(run_dir, stages["eval-sft"], domain),
            "expert": task_scores(run_dir, stages[f"eval-expert-{domain}-max"], domain),
        }
        for domain in dict.fromkeys(row["domain"] for row in results["rows"])
    }
    save_compact(json.dumps(results), RESULTS / RESULTS_FILE)


if __name__ == "__main__":
    main()
