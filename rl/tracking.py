"""The one door to wandb. The same metrics go to `metrics.jsonl`, and progress to standard error."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from tqdm import tqdm

from ninefold import seeds
from ninefold.harnesses.tokens.codec import Codec
from ninefold.rl.rewards import judged
from ninefold.rl.rollout.records import record
from ninefold.rl.rollout.types import Rollout
from ninefold.settings import setting

T = TypeVar("T")
FORMAT = 1
_SHOWN = ("loss", "reward", "score", "tokens", "kl")
_TABLE_COLUMNS = ["step", "domain", "effort", "harness", "score", "tokens", "stop", "text"]
_SAMPLES_PER_DOMAIN = 2


@dataclass
class WandbConfig:
    mode: str = setting("auto", among=("auto", "online", "offline", "disabled"))
    """`auto` follows WANDB_MODE; without it, online if there is a login and offline if not."""
    project: str = "ninefold"
    entity: str | None = None


class StageLog:
    def __init__(self, stage: str, run: Any, path: Path, codec: Codec) -> None:
        self.samples: list[dict[str, Any]] = []
        self._stage, self._run, self._path, self._codec = stage, run, path, codec
        self._bar: tqdm[Any] | None = None

    def progress(self, items: Sequence[T]) -> Iterator[T]:
        interval = 0.5 if sys.stderr.isatty() else 30
        with tqdm(items, desc=self._stage, mininterval=interval, maxinterval=interval, dynamic_ncols=True) as self._bar:
            yield from self._bar

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"format": FORMAT, "stage": self._stage, "step": step, **metrics}), file=file)
        self._run.log({"step": step, **metrics})
        shown = {name: f"{metrics[name]:.3g}" for name in _SHOWN if name in metrics}
        if self._bar is not None and shown:
            self._bar.set_postfix(shown, refresh=False)

    def held_out(self, step: int, rollouts: Sequence[Rollout]) -> None:
        metrics, kept = {}, judged(rollouts)
        for domain in dict.fromkeys(rollout.domain for rollout in kept):
            own = [rollout for rollout in kept if rollout.domain == domain]
            metrics[f"held_out/{domain}/score"] = fmean(rollout.score for rollout in own)
            metrics[f"held_out/{domain}/tokens"] = fmean(rollout.spent for rollout in own)
            self.samples += [{"step": step, **record(rollout, self._codec)} for rollout in own[:_SAMPLES_PER_DOMAIN]]
        self.step(step, metrics)


class Tracker:
    """One wandb group for the pipeline, and one run in it for each stage that logs."""

    def __init__(self, config: WandbConfig, run_dir: Path, codec: Codec, settings: dict[str, Any]) -> None:
        self._config, self._run_dir, self._codec, self._settings = config, run_dir, codec, settings

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[StageLog]:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        mode: Any = self._config.mode
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or ("online" if wandb.login(prompt=False, verify=False) else "offline")
        # The system monitor knows a cloud metadata address, and a run contacts only what the user configured.
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
        with wandb.init(
            project=self._config.project,
            entity=self._config.entity,
            group=f"{self._run_dir.name}-{seeds.derive(str(self._run_dir.resolve())) % 16**6:06x}",
            name=name,
            job_type=name.partition("-")[0],
            config=self._settings,
            dir=self._run_dir,
            mode=mode,
            settings=settings,
        ) as run:
            run.define_metric("*", step_metric="step")
            log = StageLog(name, run, self._run_dir / "metrics.jsonl", self._codec)
            yield log
            if log.samples:
                rows = [[sample[column] for column in _TABLE_COLUMNS] for sample in log.samples]
                run.log({"trajectories": wandb.Table(list(_TABLE_COLUMNS), rows)})
