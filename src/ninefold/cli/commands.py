"""What the commands that need a model do, given their config. Results go to standard output."""

import logging
from dataclasses import replace
from pathlib import Path

from ninefold.cli import printing
from ninefold.cli.check_file import print_file
from ninefold.core.cluster import RayConfig
from ninefold.core.errors import InputError
from ninefold.pipeline import runner
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import CheckConfig, Config, EvaluateConfig
from ninefold.pipeline.evaluate_model import evaluate_model
from ninefold.rl.models.policy import Policy
from ninefold.rl.rollout.weight_sync import write_served
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.placement import PlacementConfig

_log = logging.getLogger(__name__)


def run(config: Config) -> None:
    rows = runner.run(prepare(config))
    where = "export" if Path(config.run_dir, "export").exists() else "experts"
    _log.info("What was trained is in %s/%s, with results.json and report.html beside it", config.run_dir, where)
    print(printing.grid(rows))


def evaluate(config: EvaluateConfig) -> None:
    print(printing.listing(evaluate_model(config)))


def check(config: CheckConfig) -> None:
    if config.file is not None:
        return print_file(config)
    if config.save_base is not None:
        return _save_base(config, Path(config.save_base))
    plan = prepare(config)
    needs = runner.check(plan)
    spec = plan.spec
    how = f"{spec.device}, {spec.precision}, quant={config.quant}, {'fast' if spec.fast_path else 'plain'} path"
    print(f"ok: {config.model} ({spec.config.model_type}; {how})")
    print(needs)


def _save_base(config: Config, folder: Path) -> None:
    if folder.exists() or folder.is_symlink():
        raise InputError(f"save_base: {folder} exists already")
    # The servers and the cluster need not be up yet: this is what they start on.
    rollout = RolloutConfig(actors=1, cache_megabytes=config.rollout.cache_megabytes)
    alone = replace(config, rollout=rollout, learner=LearnerConfig(), placement=PlacementConfig(), ray=RayConfig())
    plan = prepare(alone)
    (policy := Policy(plan.spec)).load(plan.base.weights())
    try:
        write_served(folder, policy, plan.base.renderer)
    except OSError as error:
        raise InputError(f"save_base: cannot write to {folder}: {error.strerror}") from error
    print(folder)
