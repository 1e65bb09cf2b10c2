"""How much disk the rest of a run takes, worked out before it trains."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ninefold.core.disk import readable_size
from ninefold.core.errors import InputError
from ninefold.core.settings import not_none
from ninefold.pipeline.config import SNAPSHOT_STAGES
from ninefold.pipeline.plan import Plan
from ninefold.rl.algorithms.policy_gradient import joint_steps
from ninefold.rl.models import qat
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.policy import meta_model, saved_tensors
from ninefold.rl.models.storage.export import export_dtype, will_pack

_FP32 = 4
_MXFP4 = 17 / 32
"""Bytes for a weight: four bits, and its share of a block's scale."""
_TOKEN_BYTES = 10
"""In a stored trajectory, for each token that the context has room for."""
_LOG_BYTES = 20_000
_REPORT_BYTES = 600_000
_OPTIMIZER_KEYS = {
    "expert": "rl",
    "joint": "rl",
    "sft": "sft",
    "warmup": "warmup",
    "mopd": "mopd",
    "pretrain": "pretrain",
}


class DiskNeeds(NamedTuple):
    """The disk space that a run needs, in bytes, beyond what its folder holds already."""

    run_dir: Path
    lasting: int
    peak: int
    """With the checkpoints of the stages that are training."""
    free: int

    def __str__(self) -> str:
        lasting, peak, free = map(readable_size, (self.lasting, self.peak, self.free))
        return f"disk: the run adds about {lasting}, and up to {peak} while it trains; {free} is free"

    def check(self) -> None:
        """Refuse a run whose outputs cannot fit."""
        if self.lasting > self.free:
            raise InputError(
                f"run_dir: the rest of this run takes about {readable_size(self.lasting)} "
                f"({readable_size(self.peak)} with checkpoints), and the disk of {self.run_dir} has "
                f"{readable_size(self.free)} free. Choose another run_dir, free some space (`ninefold prune`), "
                "or train adapters (lora.rank)"
            )


def estimate(plan: Plan, stages: Mapping[str, bool]) -> DiskNeeds:
    """Estimate a run's disk needs.

    `stages` are those that the run folder lacks, in order, each with whether it is built rather than copied.
    """
    sizes = _Sizes(plan)
    lasting = _REPORT_BYTES if stages else 0.0
    peak = lasting
    for name, is_built in stages.items():
        lasting += sizes.output(name) + _LOG_BYTES
        peak = max(peak, lasting + (sizes.temporary(name) if is_built else 0))
    run_dir = Path(plan.config.run_dir)
    nearest = next(folder for folder in (run_dir, *run_dir.absolute().parents) if folder.exists())
    return DiskNeeds(run_dir, round(lasting), round(peak), shutil.disk_usage(nearest).free)


class _Sizes:
    """The sizes of a plan's stages on disk."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._config = plan.config
        model = meta_model(plan.spec.config)
        self._weights = {name: weight.numel() for name, weight in saved_tensors(model).items()}
        trained = plan.lora.factors if plan.lora else saved_tensors(model)
        self._trained = {name: weight.numel() for name, weight in trained.items()}
        packed = will_pack(plan.evaluation_spec, plan.config.export)
        self._packed = sum(self._weights[name] for name in qat.quantized_weights(model)) if packed else 0
        self._tokenizer = len(plan.base.renderer.tokenizer.backend_tokenizer.to_str(pretty=True).encode())

    def output(self, stage: str) -> float:
        """Return the bytes that a stage leaves."""
        kind, *cell = stage.split("-")
        whole = sum(self._weights.values())
        if tuple(cell) in self._plan.given and kind == "expert":
            return _FP32 * whole + self._tokenizer
        if kind in (*_OPTIMIZER_KEYS, "base", "average"):
            model = _FP32 * sum(self._trained.values()) + self._tokenizer
            return model + (self._beside_model(kind, cell, model) if kind in _OPTIMIZER_KEYS else 0)
        if kind == "export":
            plain = export_dtype(self._plan.evaluation_spec, packed=bool(self._packed)).itemsize * (
                whole - self._packed
            )
            # Once in its stage, and once in export/.
            return 2 * (plain + _MXFP4 * self._packed + self._tokenizer)
        episode = _TOKEN_BYTES * not_none(self._config.max_context)
        if kind == "trajectories":
            return (
                episode * not_none(self._config.trajectories.per_expert) * self._config.domains[cell[0]].distill_weight
            )
        return episode * self._config.teacher.episodes if kind == "teacher" else 0

    def temporary(self, stage: str) -> float:
        """Return the bytes that a stage holds only until it ends."""
        kind, *cell = stage.split("-")
        whole = sum(self._weights.values())
        if kind == "export":
            return _FP32 * whole if self._plan.lora else 0
        served = PRECISIONS[self._plan.spec.precision].itemsize * whole if self._config.rollout.vllm.urls else 0
        if kind not in _OPTIMIZER_KEYS or tuple(cell) in self._plan.given:
            return served
        checkpoint = _FP32 * sum(self._trained.values()) + self._moments(kind)
        # The oldest is removed only when the newest is whole.
        held = (self._config.checkpoint.keep + 1) * checkpoint + served
        return held * self._plan.placement.chains if kind == "expert" else held

    def _moments(self, kind: str) -> int:
        """Return the bytes of a stage's optimiser state: Muon's one moment for a weight, or AdamW's two."""
        is_muon = getattr(self._config, _OPTIMIZER_KEYS[kind]).optim.kind == "muon"
        total = 0
        for name, count in self._trained.items():
            uses_muon = is_muon and "embed" not in name and "lm_head" not in name
            total += _FP32 * count * (1 if uses_muon else 2)
        return total

    def _beside_model(self, kind: str, cell: list[str], model: float) -> float:
        """Return the bytes of a finished stage's optimiser state, snapshots and stored rollouts."""
        config = self._config
        key = _OPTIMIZER_KEYS[kind]
        section = getattr(config, key)
        if kind == "expert":
            steps = not_none(config.domains[cell[0]].experts[cell[1]].steps)
        else:
            steps = joint_steps(config.joint, config.domains) if kind == "joint" else section.steps
        total: float = self._moments(kind) if config.checkpoint.extendable else 0
        if key in SNAPSHOT_STAGES and section.snapshots.every:
            total += model * ((steps - 1) // section.snapshots.every + section.snapshots.best)
        if key in ("rl", "mopd"):
            rollouts = min(config.rollout_log.groups, section.prompts) * section.samples
            most = max(not_none(domain.max_tokens) for domain in config.domains.values())
            total += steps * min(1000 * config.rollout_log.kilobytes, rollouts * most * _TOKEN_BYTES)
        return total
