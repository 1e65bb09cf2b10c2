"""`ninefold check`: validate a run without training it."""

from dataclasses import replace
from pathlib import Path

from ninefold.cli.commands.check_file import print_file
from ninefold.cli.launch import launch
from ninefold.core.cluster import RayConfig
from ninefold.core.errors import InputError
from ninefold.pipeline import runner
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import CheckConfig, Config
from ninefold.pipeline.memory.fitting import checked_plan
from ninefold.pipeline.memory.hardware import HardwareConfig
from ninefold.pipeline.memory.plan import MemoryPlan
from ninefold.pipeline.plan import Plan
from ninefold.rl.models.policy import Policy
from ninefold.rl.rollout.weight_sync import write_served
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.placement import PlacementConfig


def main(words: list[str]) -> None:
    """Run the command."""
    launch("recipe", CheckConfig, _check, words)


def _check(config: CheckConfig) -> None:
    if config.file is not None:
        print_file(config.file, config.data, config.sandbox)
    elif config.save_base is not None:
        _save_base(config, Path(config.save_base))
    else:
        _check_run(config)


def outlook_of(config: Config) -> tuple[Plan, runner.Outlook | MemoryPlan]:
    """Check a run, and say what it would do. Described machines have no run folder, so only memory is planned."""
    plan = prepare(config, nodes=config.hardware.described_nodes())
    return plan, checked_plan(plan.memory) if config.hardware.is_described else runner.check(plan)


def _check_run(config: Config) -> None:
    plan, outlook = outlook_of(config)
    spec = plan.spec
    path = f"fast path, {spec.tier} tier" if spec.fast_path else "plain path"
    quant = f"quant={config.quant}, quant_activations=none" if spec.weights_only else f"quant={config.quant}"
    how = f"{spec.device}, {spec.precision}, {quant}, {path}"
    print(f"ok: {config.model} ({spec.config.model_type}; {how})")
    print(outlook)


def _save_base(config: Config, folder: Path) -> None:
    """Write the starting model, with its markers, for vLLM's servers to start on."""
    if folder.exists() or folder.is_symlink():
        raise InputError(f"save_base: {folder} exists already")
    # The servers and the cluster need not be up yet.
    rollout = RolloutConfig(actors=1, cache_megabytes=config.rollout.cache_megabytes)
    local = replace(config, rollout=rollout, learner=LearnerConfig(), placement=PlacementConfig(), ray=RayConfig())
    local = replace(local, hardware=HardwareConfig())
    # Nor need this machine have a GPU, if it is a cluster's head.
    plan = prepare(replace(local, device="auto") if config.device == "cuda" else local)
    policy = Policy(plan.spec)
    policy.load(plan.base.weights())
    try:
        write_served(folder, policy, plan.base.renderer)
    except OSError as error:
        raise InputError(f"save_base: cannot write to {folder}: {error.strerror}") from error
    print(folder)
