"""Does rotation transfer? SmolLM2's cold start under many harnesses or under one, scored under held-out ones.

Both arms have the same tasks' generator, steps, batch and optimiser. A finished arm is not trained again.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.cold_start import EFFORT, cold_start
from ninefold.evaluation.results import wilson_interval
from ninefold.harnesses.loading import PRESETS
from ninefold.harnesses.rotation import HarnessConfig
from ninefold.harnesses.sampler import SAMPLED
from ninefold.pipeline.cache.fingerprint import named
from ninefold.pipeline.cache.folders import StageFolders
from ninefold.pipeline.cache.stage_cache import StageCache
from ninefold.pipeline.checks.preflight import prepare
from ninefold.rl.algorithms.sft import run_sft
from ninefold.rl.models.checkpoint import load_weights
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
    # Both arms meet the harnesses that the rotation holds out.
    plan, examiner = prepare(config), prepare(replace(config, harness=ARMS["rotation"])).rotation
    with plan.workbench() as bench:
        store = StageCache(StageFolders(Path(config.run_dir)))
        build = partial(run_sft, bench, config.sft, plan.base.weights(), [], [])
        sft = store.stage("sft", named({"config": asdict(config)}), [], build)
        bench.policy.load(load_weights(sft.path / "model"))
        tasks = bench.tasks(CELL[0], "held_out", options.tasks)
        held_out = replace(bench, rotation=examiner).exam(CELL, tasks, held_out_harness=True, temperature=0)
        seen = bench.exam(CELL, tasks[: options.tasks // 3], temperature=0)
        found = defaultdict(list)
        for name, rollouts in (("held_out", held_out), ("seen", seen)):
            played = scored(bench.sample(rollouts))
            write_lines(Path(config.run_dir, f"{name}.jsonl"), (record(rollout, bench.renderer) for rollout in played))
            for rollout in played:
                found[name].append(rollout.score)
                found[f"{name}/{rollout.harness.format}"].append(rollout.score)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rotation", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/rotation"))
    for name, default in {"steps": 240, "batch": 2, "tasks": 96, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, means = parser.parse_args(), {}
    for arm in ARMS:
        for name, values in sorted(scores(arm, options).items()):
            means[f"{arm}/{name}"] = mean = fmean(values)
            low, high = wilson_interval(mean, len(values))
            print(f"{arm:10}{name:20}{mean:5.2f}  ({low:.2f} to {high:.2f}, n={len(values)})", flush=True)
    print(json.dumps({"gain": means["rotation/held_out"] - means["fixed/held_out"], **means}))


if __name__ == "__main__":
    main()
