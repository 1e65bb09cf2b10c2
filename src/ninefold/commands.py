"""What the commands that need a model do, given their config. Results go to standard output."""

import logging
from dataclasses import replace
from pathlib import Path

from ninefold import eval_command, pipeline, printing
from ninefold.config import CheckConfig, Config, EvaluateConfig
from ninefold.errors import InputError
from ninefold.listing import print_file
from ninefold.preflight import prepare
from ninefold.rl.cluster import RayConfig
from ninefold.rl.learner.learner import LearnerConfig
from ninefold.rl.placement import PlacementConfig
from ninefold.rl.policy.model import Policy
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.vllm.serving import write_served

_log = logging.getLogger(__name__)


def run(config: Config) -> None:
    rows = pipeline.run(prepare(config))
    where = "export" if Path(config.run_dir, "export").exists() else "experts"
    _log.info("What was trained is in %s/%s, with results.json and report.html beside it", config.run_dir, where)
    print(printing.grid(rows))


def evaluate_model(config: EvaluateConfig) -> None:
    print(printing.listing(eval_command.evaluate_model(config)))


def check(config: CheckConfig) -> None:
    if config.file is not None:
        return print_file(config)
    if config.save_base is not None:
        return _save_base(config, Path(config.save_base))
    plan = prepare(config)
    needs = pipeline.check(plan)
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
        write_served(folder, policy, plan.base.codec)
    except OSError as error:
        raise InputError(f"save_base: cannot write to {folder}: {error.strerror}") from error
    print(folder)
