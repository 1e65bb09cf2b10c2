"""What is each part of the recipe worth? The recipe, its baselines and its ablations, on several seeds.

Every run is an ordinary `ninefold run`, so the same command resumes where it stopped.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RECIPE = "recipe"
BASELINES = ("joint", "average", "trajectories_only", "no_warmup")
DISTILLATION_ABLATIONS = ("sampled_token", "r_max_1")
EXPERT_ABLATIONS = ("no_budgets", "full_rollouts", "no_quant", "quant_after", "one_harness")
# Each comes after the run whose stages it reuses.
VARIANTS = (RECIPE, *BASELINES, *DISTILLATION_ABLATIONS, *EXPERT_ABLATIONS)
SEEDS = (401, 402, 403)
RESULTS = Path(__file__).parent.parent / "docs" / "results"
QUANTISATION = "smollm2-quantisation.json"
_TUNED = {
    "trajectories_only": ["trajectories.keep=passed", "warmup.optim.decay_share=1"],
}
"""For `tiny`, the settings that suit a variant better than the recipe's do. They were chosen on seed 301."""
_log = logging.getLogger(__name__)


def run_name(experiment: str, variant: str, seed: int) -> str:
    """Return the name of a run's folder, and of its results file."""
    return f"{experiment}-{seed}" if variant == RECIPE else f"{experiment}-{variant}-{seed}"


def run_seed(options: argparse.Namespace, seed: int) -> bool:
    """Run the chosen variants on one seed, in order. Return whether they all finished."""
    # Runs that share the cores do best with a thread each.
    threads = {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"} if options.jobs > 1 else {}
    for variant in VARIANTS:
        if variant not in options.variants:
            continue
        folder = Path("runs", run_name(options.experiment, variant, seed))
        command = [sys.executable, "-m", "ninefold", "run", f"experiment={options.experiment}"]
        if variant != RECIPE:
            command += [f"variant={variant}", "eval.frontier_samples=0"]
        if options.experiment == "tiny":
            command += _TUNED.get(variant, ())
        command += [f"seed={seed}", *options.overrides]
        folder.parent.mkdir(exist_ok=True)
        _log.info("%s: logging to %s.log", folder, folder)
        with Path(f"{folder}.log").open("a") as log:
            if subprocess.run(command, stdout=log, stderr=log, env=os.environ | threads).returncode:
                _log.error("%s stopped, and its log says why", folder)
                return False
        save_compact((folder / "results.json").read_text(), options.results / f"{folder.name}.json")
    return True


def save_compact(results: str, path: Path) -> None:
    """Write a copy of this JSON that is small enough to commit."""
    rounded = json.loads(results, parse_float=lambda text: round(float(text), 4))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rounded, separators=(",", ":")) + "\n")


def main() -> None:
    """Run the study, with several seeds at once."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value, for every run; these come before the options")
    parser.add_argument("--experiment", default="tiny")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--jobs", type=int, default=3, help="seeds that run at once")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where each run's results are kept")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    seeds = sorted(set(options.seeds))
    options.jobs = max(1, min(options.jobs, len(seeds)))
    with ThreadPoolExecutor(options.jobs) as threads:
        finished = list(threads.map(lambda seed: run_seed(options, seed), seeds))
    sys.exit(not all(finished))


if __name__ == "__main__":
    main()
