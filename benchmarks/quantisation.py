"""What does QAT win back? SmolLM2's cold start with it, without it, and quantised afterwards.

Both models see the same episodes in the same order. The same command goes on from where it stopped.
"""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.study import QUANTISATION, RESULTS, keep
from ninefold.config import Config, EvalConfig
from ninefold.evaluation import load_exams
from ninefold.preflight import prepare
from ninefold.recipe import Recipe
from ninefold.results import FORMAT, ResultRow, summarize
from ninefold.rl.domain import DomainConfig, ExpertConfig
from ninefold.rl.learner.optim import OptimConfig
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.stages.sft import SftConfig
from ninefold.rl.stages.workbench import ProbeConfig
from ninefold.rl.tracking import WandbConfig

# `after` examines the model that `none` trained.
ARMS = ("none", "after", "mxfp4")
_EXAMS = {"functions": EvalConfig(192, loss_tasks=64), "questions": EvalConfig(128, loss_tasks=128)}


def rows(quant: str, options: argparse.Namespace) -> list[ResultRow]:
    common: dict[str, Any] = {"max_tokens": 256, "experts": {"max": ExpertConfig()}}
    config = Config(
        run_dir=str(options.folder / ("qat" if quant == "mxfp4" else "plain")),
        seed=options.seed,
        model=workloads.MODEL,
        quant=quant,
        max_context=512,
        micro_batch_tokens=1024,
        efforts={"max": "Take all the care you need, and check your work."},
        domains={
            "functions": DomainConfig("function", levels=[3], sft_levels=[1, 2, 3], sft_batch=3, **common),
            "questions": DomainConfig(file=options.questions, sft_batch=2, **common),
        },
        stages=["sft"],
        sft=SftConfig(options.steps, optim=OptimConfig("adamw", 3e-4, warmup_steps=5, decay_share=0.5)),
        probe=ProbeConfig(times=0),
        rollout=RolloutConfig(actors=1, cpus_per_actor=2, cache_megabytes=2048),
        wandb=WandbConfig("disabled"),
    )
    plan, found = prepare(config), []
    with plan.workbench() as bench:
        sft = Recipe(plan, bench).sft()
        for domain, size in _EXAMS.items():
            recipe = Recipe(replace(plan, config=replace(plan.config, eval=size)), bench)
            (exam,) = load_exams(recipe.exam(domain, sft, [(domain, "max")], loss=True).path)
            found.append(summarize(quant, exam, config.price))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantisation", description=__doc__)
    parser.add_argument("questions", help="a file of questions with worked answers")
    parser.add_argument("--folder", type=Path, default=Path("runs/quantisation"))
    parser.add_argument("--results", type=Path, default=RESULTS / QUANTISATION)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    found = [row for quant in ARMS for row in rows(quant, options)]
    keep(json.dumps({"format": FORMAT, "steps": options.steps, "seed": options.seed, "rows": found}), options.results)
    for row in found:
        print(f"{row['domain']:11}{row['model']:7}score {row['score']:.3f}  loss {row['loss']:.4f}")


if __name__ == "__main__":
    main()
