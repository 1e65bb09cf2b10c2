"""What does QAT win back? SmolLM2's cold start with it, without it, and quantised afterwards.

Both models see the same episodes in the same order. The same command goes on from where it stopped.
"""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.studies.cold_start import EFFORT, build_stages, cold_start, fingerprints
from benchmarks.study import QUANTISATION, RESULTS, save_compact
from ninefold.core import formats
from ninefold.evaluation.evaluate import EvalConfig, EvalOptions, load_results
from ninefold.evaluation.results import ResultRow, summarize
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.stages.cold_start import sft_stage
from ninefold.pipeline.stages.evaluation import evaluation_stage
from ninefold.rl.rollout.domains import DomainConfig, ExpertConfig

# `after` evaluates the model that `none` trained.
ARMS = ("none", "after", "mxfp4")
_EVALUATIONS = {"functions": EvalConfig(192, loss_tasks=64), "questions": EvalConfig(128, loss_tasks=128)}


def rows(quant: str, options: argparse.Namespace) -> list[ResultRow]:
    """Train and evaluate one arm."""
    common: dict[str, Any] = {"experts": {EFFORT: ExpertConfig()}}
    config = cold_start(
        options.folder / ("qat" if quant == "mxfp4" else "plain"),
        options.seed,
        options.steps,
        options.lr,
        quant=quant,
        max_context=512,
        micro_batch_tokens=1024,
        domains={
            "functions": DomainConfig(
                "function", levels=[3], sft_levels=[1, 2, 3], sft_batch=3, max_tokens=256, **common
            ),
            "questions": DomainConfig(file=options.questions, sft_batch=2, **common),
        },
        stages=["sft"],
    )
    plan = prepare(config)
    sft = sft_stage(plan, fingerprints(plan))
    evaluations = []
    for domain, sizes in _EVALUATIONS.items():
        sized = replace(plan, config=replace(plan.config, eval=sizes))
        cells = [(domain, EFFORT)]
        evaluations.append(evaluation_stage(sized, fingerprints(sized), domain, sft, cells, EvalOptions(loss=True)))
    finished = build_stages(plan, evaluations)
    return [summarize(quant, load_results(finished[stage.name].path)[0], config.price) for stage in evaluations]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantisation", description=__doc__)
    parser.add_argument("questions", help="a file of questions with worked answers")
    parser.add_argument("--folder", type=Path, default=Path("runs/quantisation"))
    parser.add_argument("--results", type=Path, default=RESULTS / QUANTISATION)
    parser.add_argument("--steps", type=int, default=360)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    found = [row for quant in ARMS for row in rows(quant, options)]
    settings = {key: getattr(options, key) for key in ("steps", "lr", "seed")}
    save_compact(json.dumps({"format": formats.RESULTS.version, **settings, "rows": found}), options.results)
    for row in found:
        print(f"{row['domain']:11}{row['model']:7}score {row['score']:.3f}  loss {row['loss']:.4f}")


if __name__ == "__main__":
    main()
