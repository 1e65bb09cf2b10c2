"""The one door to wandb. The same metrics go to `metrics.jsonl`, and progress to standard error."""

import contextlib
import json
import logging
import os
import secrets
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from ninefold.core import formats, seeds
from ninefold.core.errors import first_line
from ninefold.core.redaction import redacted
from ninefold.core.settings import setting
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.rollout.records import record
from ninefold.rl.rollout.types import Rollout, scored

METRICS = "metrics.jsonl"
RESULTS = "results"
"""The stage that stands for the whole run. It is the one that WANDB_RUN_ID or a sweep agent names."""
_SHOWN = ("loss", "reward", "score", "tokens", "kl")
_TABLE_COLUMNS = ["step", "domain", "effort", "harness", "score", "tokens", "stop", "text"]
_SAMPLES_PER_DOMAIN = 2
_STARTING = threading.Lock()
_log = logging.getLogger(__name__)


@dataclass
class WandbConfig:
    mode: str = setting("auto", among=("auto", "online", "offline", "disabled"))
    """`auto` follows WANDB_MODE; without it, online if there is a login and offline if not."""
    project: str | None = None
    """By default WANDB_PROJECT, or else `ninefold`."""
    entity: str | None = None


class _Run:
    """A wandb run that cannot fail. After its first error it does nothing."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._run: Any = True
        self.do(lambda _: setattr(self, "_run", start()))

    def do(self, action: Callable[[Any], object]) -> None:
        try:
            if self._run:
                action(self._run)
        except Exception as error:  # Nothing that goes wrong in there is worth a run.
            self._run = None
            _log.warning("wandb failed, so this stage is logged only to %s: %s", METRICS, first_line(error))


class StageLog:
    def __init__(self, stage: str, run: _Run, shared: Path, own: Path | None, renderer: Renderer) -> None:
        self.samples: list[dict[str, Any]] = []
        self._stage, self._run, self._shared, self._own, self._renderer = stage, run, shared, own, renderer
        self._bar: tqdm[Any] | None = None

    def progress(self, first: int, steps: int) -> Iterator[int]:
        """From `first` up to and including `steps`."""
        interval = 0.5 if sys.stderr.isatty() else 30
        options: dict[str, Any] = {"mininterval": interval, "maxinterval": interval, "dynamic_ncols": True}
        with tqdm(range(first, steps), self._stage, steps, initial=first, **options) as self._bar:
            yield from self._bar
        yield steps

    def mark(self) -> tuple[int, list[dict[str, Any]]]:
        return self._own.stat().st_size if self._own else 0, list(self.samples)

    def rewind(self, size: int, samples: list[dict[str, Any]]) -> None:
        """Forget the steps since a `mark`, which are about to be taken again."""
        self.samples = samples
        if self._own:
            with self._own.open("ab") as file:
                file.truncate(min(size, file.tell()))

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        for path in filter(None, (self._shared, self._own)):
            with path.open("a") as file:
                file.write(
                    json.dumps({"format": formats.METRICS.version, "stage": self._stage, "step": step, **metrics})
                    + "\n"
                )
        self._run.do(lambda run: run.log({"step": step, **metrics}))
        shown = {name: f"{metrics[name]:.3g}" for name in _SHOWN if name in metrics}
        if self._bar is not None and shown:
            self._bar.set_postfix(shown, refresh=False)

    def held_out(self, step: int, rollouts: Sequence[Rollout]) -> None:
        metrics, kept = {}, scored(rollouts)
        for domain in dict.fromkeys(rollout.domain for rollout in kept):
            own = [rollout for rollout in kept if rollout.domain == domain]
            metrics[f"held_out/{domain}/score"] = fmean(rollout.score for rollout in own)
            metrics[f"held_out/{domain}/tokens"] = fmean(rollout.spent for rollout in own)
            metrics[f"held_out/{domain}/crashed"] = sum(rollout.crashed for rollout in own)
            metrics[f"held_out/{domain}/lost"] = sum(rollout.lost for rollout in rollouts if rollout.domain == domain)
            self.samples += [{"step": step, **record(rollout, self._renderer)} for rollout in own[:_SAMPLES_PER_DOMAIN]]
        self.step(step, metrics)


class Tracker:
    """One wandb group for the pipeline, and one run in it for each stage that logs."""

    def __init__(self, config: WandbConfig, run_dir: Path, renderer: Renderer, settings: dict[str, Any]) -> None:
        self._config, self._run_dir, self._renderer, self._settings = config, run_dir, renderer, settings

    @contextlib.contextmanager
    def stage(self, name: str, folder: Path | None = None) -> Iterator[StageLog]:
        run, status = _Run(lambda: self._start(name, folder)), 1
        log = StageLog(name, run, self._run_dir / METRICS, folder and folder / METRICS, self._renderer)
        try:
            yield log
            if rows := [[sample[column] for column in _TABLE_COLUMNS] for sample in log.samples]:
                run.do(lambda run: run.log({"trajectories": _wandb().Table(list(_TABLE_COLUMNS), redacted(rows))}))
            status = 0
        finally:
            run.do(lambda run: run.finish(status))

    def results(self, rows: Sequence[Mapping[str, Any]], *, changed: bool) -> None:
        """Log the rows of `results.json`. A sweep waits for them even if they are the same as before."""
        metrics: dict[str, float] = {}
        scores = defaultdict(list)
        for row in rows:
            name = "{model}/{domain}/{effort}/{harness}".format(**row)
            metrics |= {f"{name}/{key}": row[key] for key in ("score", "tokens")}
            if row["harness"] == "seen":
                scores[row["model"]].append(row["score"])
        # A sweep optimises one number.
        metrics |= {f"{model}/score": fmean(own) for model, own in scores.items()}
        if changed:
            with self.stage(RESULTS) as log:
                log.step(0, metrics)
        elif os.environ.get("WANDB_RUN_ID"):
            run = _Run(lambda: self._start(RESULTS, None))
            run.do(lambda run: run.log({"step": 0, **metrics}))
            run.do(lambda run: run.finish())

    def _start(self, name: str, folder: Path | None) -> Any:
        wandb, mode = _wandb(), self._config.mode
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or ("online" if wandb.login(prompt=False, verify=False) else "offline")
        # The system monitor knows a cloud metadata address, and a run contacts only what the user configured.
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
        options = self._labels(name, folder) | {"config": redacted(self._settings), "mode": mode, "settings": settings}
        with _STARTING, contextlib.ExitStack() as stack:
            if name != RESULTS:
                if os.environ.get("WANDB_SWEEP_ID"):
                    stack.enter_context(_outside_the_sweep(wandb))
                options["id"] = secrets.token_hex(6)
                options["resume"] = "never" if os.environ.get("WANDB_RESUME") else None
            run = wandb.init(reinit="create_new", **options)
        run.define_metric("*", step_metric="step")
        return run

    def _labels(self, stage: str, folder: Path | None) -> dict[str, Any]:
        """Where a stage's run goes and what it is called. wandb reads its other variables itself."""
        given = os.environ.get
        place = str(self._run_dir.resolve()) + given("WANDB_RUN_ID", "")
        version = _tag(place, json.dumps(redacted(self._settings), default=str), folder.name if folder else "")
        return {
            "project": self._config.project or given("WANDB_PROJECT") or "ninefold",
            "entity": self._config.entity,
            "group": given("WANDB_RUN_GROUP") or f"{self._run_dir.name}-{_tag(place)}",
            "name": f"{given('WANDB_NAME') or self._run_dir.name}/{stage}-{version}",
            "job_type": given("WANDB_JOB_TYPE") or stage.partition("-")[0],
            "dir": given("WANDB_DIR") or self._run_dir,
        }


def _tag(*parts: str) -> str:
    return f"{seeds.derive(*parts) % 16**6:06x}"


@contextlib.contextmanager
def _outside_the_sweep(wandb: Any) -> Iterator[None]:
    """In a sweep wandb ignores the id that it is given, and would count every stage as a trial."""
    session = wandb.setup().settings
    sweep = session.sweep_id
    session.sweep_id = None
    try:
        yield
    finally:
        session.sweep_id = sweep


def _wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    return wandb
