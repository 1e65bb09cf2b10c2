"""What the commands that need a model do, given their config. Results go to standard output."""

import functools
import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ninefold import pipeline, results
from ninefold.config import CheckConfig, Config
from ninefold.envs.catalog import families
from ninefold.envs.jsonl import read_rows
from ninefold.envs.task_files import Families, read_tasks, task_from_row
from ninefold.errors import InputError
from ninefold.evaluation import evaluate
from ninefold.harnesses.conversations import conversation_from_row
from ninefold.preflight import prepare
from ninefold.rl.policy.model import Policy
from ninefold.rl.policy.scratch import SCRATCH
from ninefold.rl.vllm.client import VllmConfig
from ninefold.rl.vllm.serving import write_served
from ninefold.settings import check_bounds

_log = logging.getLogger(__name__)


def run(config: Config) -> None:
    rows = pipeline.run(prepare(config))
    _log.info("The student is in %s/export, and every figure in %s/results.json", config.run_dir, config.run_dir)
    print(results.grid(rows, ["sft", "expert", "student"]))


def evaluate_model(config: Config) -> None:
    if config.model in SCRATCH:
        raise InputError("model: name a folder or a hub model to evaluate")
    plan = prepare(config)
    with plan.workbench() as bench:
        bench.policy.load(plan.base.weights())
        exams = evaluate(bench, config.eval, bench.cells, greedy=True, held_out_harnesses=True)
    print(results.listing([results.summarize(config.model, exam) for exam in exams]))


def check(config: CheckConfig) -> None:
    if config.file is not None:
        check_bounds(config.sandbox, "sandbox.")
        for item in _read(config.file, families(config.sandbox)):
            print(json.dumps(asdict(item)))
        return
    if config.save_base is not None:
        return _save_base(config, Path(config.save_base))
    spec = prepare(config).spec
    how = f"{spec.device}, {spec.precision}, quant={config.quant}, {'fast' if spec.fast_path else 'plain'} path"
    print(f"ok: {config.model} ({spec.config.model_type}; {how})")


def _save_base(config: Config, folder: Path) -> None:
    if folder.exists():
        raise InputError(f"save_base: {folder} exists already")
    # The servers cannot be up yet: this is what they start on.
    plan = prepare(replace(config, rollout=replace(config.rollout, vllm=VllmConfig())))
    (policy := Policy(plan.spec)).load(plan.base.weights())
    write_served(folder, policy, plan.base.codec)
    print(folder)


def _read(path: str, known: Families) -> list[Any]:
    if Path(path).is_dir():
        return read_tasks(path, known)
    task = functools.partial(task_from_row, families=known, folder=Path(path).parent)
    return read_rows(path, lambda row: conversation_from_row(row) if "messages" in row else task(row))
