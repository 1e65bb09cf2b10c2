"""Can a small model learn an environment? SmolLM2 on its first level, before and after SFT on the solver's episodes.

The same command goes on from where it stopped.
"""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

from benchmarks.studies.cold_start import EFFORT, build_stages, cold_start, fingerprints
from benchmarks.study import RESULTS, save_compact
from ninefold.core import formats
from ninefold.evaluation.evaluate import EvalConfig, EvalOptions, load_results
from ninefold.evaluation.results import ResultRow, summarize
from ninefold.harnesses.harness import NATIVE
from ninefold.harnesses.rotation import HarnessConfig
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.stages.cold_start import base_stage, sft_stage
from ninefold.pipeline.stages.evaluation import evaluation_stage
from ninefold.rl.rollout.domains import DomainConfig, ExpertConfig

SFT_STEPS = {"hr": 20, "repository": 60}
_BATCH = 4
_TASKS = 32


def results_file(folder: Path, env: str) -> Path:
    """Return where an environment's results are kept."""
    return folder / f"learnable-{env}.json"


def rows(env: str, options: argparse.Namespace) -> list[ResultRow]:
    """Train on one environment, and evaluate the model before and after."""
    config = cold_start(
        options.folder / env,
        options.seed,
        SFT_STEPS[env],
        lr=3e-4,
        quant="none",
        max_context=4096,
        micro_batch_tokens=4096,
        domains={env: DomainConfig(env, sft_batch=_BATCH, max_tokens=288, experts={EFFORT: ExpertConfig()})},
        harness=HarnessConfig([NATIVE]),
        stages=["sft"],
    )
    plan = prepare(replace(config, eval=EvalConfig(_TASKS)))
    parts = fingerprints(plan)
    models = [base_stage(plan, parts), sft_stage(plan, parts)]
    stages = [evaluation_stage(plan, parts, model.name, model, [(env, EFFORT)], EvalOptions()) for model in models]
    finished = build_stages(plan, stages)
    return [
        summarize(model.name, load_results(finished[stage.name].path)[0], config.price)
        for model, stage in zip(models, stages, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learnable", description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=SFT_STEPS, default=SFT_STEPS)
    parser.add_argument("--folder", type=Path, default=Path("runs/learnable"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for env in options.envs:
        found = rows(env, options)
        results = {"format": formats.RESULTS.version, "episodes": SFT_STEPS[env] * _BATCH, "rows": found}
        save_compact(json.dumps(results), results_file(options.results, env))
        print(f"{env}: {found[0]['score']:.2f} before, {found[1]['score']:.2f} after")


if __name__ == "__main__":
    main()
