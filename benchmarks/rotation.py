"""Does rotation transfer? SmolLM2's cold start under many harnesses or under one, scored under held-out ones.

Both arms have the same tasks' generator, steps, batch and optimiser. A finished arm is not trained again.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.studies.cold_start import EFFORT, build_stages, cold_start, fingerprints
from ninefold.evaluation.results import wilson_interval
from ninefold.harnesses.loading import PRESETS
from ninefold.harnesses.rotation import HarnessConfig
from ninefold.harnesses.sampler import SAMPLED
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.stages.cold_start import sft_stage
from ninefold.pipeline.workers import cluster_for, open_workers
from ninefold.rl.models.hardware import choose_device
from ninefold.rl.rollout.domains import DomainConfig, ExpertConfig
from ninefold.rl.rollout.records import record, write_lines
from ninefold.rl.rollout.types import scored

ARMS = {
    "rotation": HarnessConfig([*PRESETS, SAMPLED], {SAMPLED: 5}),
    "fixed": HarnessConfig(["hermes"]),
}
CELL = ("agents", EFFORT)


def scores(arm: str, options: argparse.Namespace) -> dict[str, list[float]]:
    """Train one arm, and return its scores under seen and held-out harnesses, in all and by call format."""
    domain = DomainConfig("relay", sft_batch=options.batch, max_tokens=320, experts={CELL[1]: ExpertConfig()})
    config = cold_start(
        options.folder / arm,
        options.seed,
        options.steps,
        lr=5e-4,
        max_context=2048,
        micro_batch_tokens=8192 if choose_device("auto") == "cuda" else 1024,
        domains={CELL[0]: domain},
        harness=ARMS[arm],
    )
    plan = prepare(config)
    sft = build_stages(plan, [sft_stage(plan, fingerprints(plan))])["sft"]
    # Both arms meet the harnesses that the rotation holds out.
    rotating = prepare(replace(config, harness=ARMS["rotation"])).prompts
    tasks = plan.prompts.tasks(CELL[0], "held_out", options.tasks)
    sides = {
        "held_out": rotating.for_evaluation(CELL, tasks, held_out_harness=True, temperature=0),
        "seen": plan.prompts.for_evaluation(CELL, tasks[: options.tasks // 3], temperature=0),
    }
    found = defaultdict(list)
    with cluster_for(plan) as cluster, open_workers(plan, cluster) as workers:
        workers.rollouts.update_weights(workers.backend.load(sft.path / "model", plan.spec).publish())
        for name, rollouts in sides.items():
            finished = scored(workers.rollouts.generate(rollouts))
            records = (record(rollout, plan.base.renderer) for rollout in finished)
            write_lines(Path(config.run_dir, f"{name}.jsonl"), records)
            for rollout in finished:
                found[name].append(rollout.score)
                found[f"{name}/{rollout.harness.format}"].append(rollout.score)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rotation", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/rotation"))
    for name, default in {"steps": 240, "batch": 2, "tasks": 96, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    means = {}
    for arm in ARMS:
        for name, values in sorted(scores(arm, options).items()):
            mean = fmean(values)
            means[f"{arm}/{name}"] = mean
            low, high = wilson_interval(mean, len(values))
            print(f"{arm:10}{name:20}{mean:5.2f}  ({low:.2f} to {high:.2f}, n={len(values)})", flush=True)
    print(json.dumps({"gain": means["rotation/held_out"] - means["fixed/held_out"], **means}))


if __name__ == "__main__":
    main()
