"""Logging metrics to wandb and to `metrics.jsonl`, and progress to standard error. Only this module imports wandb."""

import contextlib
import json
import logging
import os
import secrets
import sys
import threading
import time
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
from ninefold.rl.training.algorithm import Graded
from ninefold.rl.training.curves import sparkline
from ninefold.rl.training.rollout_log import RolloutLog, RolloutLogConfig

METRICS = "metrics.jsonl"
RESULTS = "results"
"""The stage that stands for the whole run. It is the one that WANDB_RUN_ID or a sweep agent names."""
_SHOWN = ("loss", "reward", "score", "tokens", "cut_off", "kl")
_DRAWN = ("kl", "reward", "loss")
"""The terminal's curve is of the first of these that a stage has."""
_SECONDS_TO_FIRST_CURVE = 15
_TABLE_COLUMNS = ["step", "domain", "effort", "harness", "score", "tokens", "stop", "text"]
_GROUP_COLUMNS = ["step", "group", "domain", "effort", "harness", "prompt"]
_MEMBER_COLUMNS = ["response", "reward", "advantage", "score", "reason", "tokens", "stop"]
_TABLES_PER_STAGE = 10
_COMBINED_BY: dict[str, Callable[[list[float]], float]] = {"trained_tokens": sum, "skipped_steps": max}
_SAMPLES_PER_DOMAIN = 2
_STARTING = threading.Lock()
_log = logging.getLogger(__name__)


@dataclass
class WandbConfig:
    """Logging to Weights & Biases."""

    mode: str = setting("auto", choices=("auto", "online", "offline", "disabled"))
    """`auto` follows WANDB_MODE; without it, online if there is a login and offline if not."""
    project: str | None = None
    """The wandb project. With null, WANDB_PROJECT, or else `ninefold`."""
    entity: str | None = None
    """The wandb user or team. With null, wandb's own default."""


class _SafeRun:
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
    """One stage's log: its wandb run, its progress bar, and its lines in the run's metrics file and in its own."""

    def __init__(
        self,
        stage: str,
        run: _SafeRun,
        shared: Path,
        own: Path | None,
        renderer: Renderer,
        rollout_log: RolloutLog | None = None,
    ) -> None:
        self.samples: list[dict[str, Any]] = []
        """A few held-out episodes from each probe, as text."""
        self._stage = stage
        self._run = run
        self._shared = shared
        self._own = own
        self._renderer = renderer
        self._rollout_log = rollout_log
        self._bar: tqdm[Any] | None = None
        self._steps = 1
        self._curves: dict[str, list[float]] = defaultdict(list)
        self._has_drawn = False

    def progress(self, first: int, steps: int) -> Iterator[int]:
        """Yield `range(first, steps)`, with a progress bar, and an early curve if the first probe is far off."""
        self._steps = steps
        curve_due = time.monotonic() + _SECONDS_TO_FIRST_CURVE
        interval = 0.5 if sys.stderr.isatty() else 30
        options: dict[str, Any] = {"mininterval": interval, "maxinterval": interval, "dynamic_ncols": True}
        with tqdm(range(first, steps), self._stage, steps, initial=first, **options) as self._bar:
            for step in self._bar:
                yield step
                if not self._has_drawn and time.monotonic() >= curve_due:
                    self._print_curve(step + 1, {})

    def mark(self) -> tuple[int, list[dict[str, Any]]]:
        """Return the log's present extent, for `rewind`."""
        size = self._own.stat().st_size if self._own else 0
        return size, list(self.samples)

    def rewind(self, size: int, samples: list[dict[str, Any]]) -> None:
        """Forget the steps since a `mark`, which are about to be taken again."""
        self.samples = samples
        if self._own:
            with self._own.open("ab") as file:
                file.truncate(min(size, file.tell()))

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log a step's metrics."""
        line = json.dumps(formats.METRICS.stamped({"stage": self._stage, "step": step, **metrics}))
        for path in filter(None, (self._shared, self._own)):
            with path.open("a") as file:
                file.write(line + "\n")
        self._run.do(lambda run: run.log({"step": step, **metrics}))
        for name in metrics.keys() & _DRAWN:
            self._curves[name].append(metrics[name])
        shown = {name: f"{metrics[name]:.3g}" for name in _SHOWN if name in metrics}
        if self._bar is not None and shown:
            self._bar.set_postfix(shown, refresh=False)

    def rollouts(self, step: int, graded: Sequence[Graded]) -> None:
        """Keep a sample of a step's training rollouts. At every tenth of the stage, wandb gets it as a table too."""
        if not (self._rollout_log and graded):
            return
        groups = self._rollout_log.write(step, graded)
        if not groups or not is_due(step, self._steps, _TABLES_PER_STAGE):
            return
        rows = [
            [*(group[name] for name in _GROUP_COLUMNS), *(member[name] for name in _MEMBER_COLUMNS)]
            for group in groups
            for member in group["rollouts"]
        ]
        columns = [*_GROUP_COLUMNS, *_MEMBER_COLUMNS]
        self._run.do(lambda run: run.log({"step": step, "training_rollouts": _wandb().Table(columns, rows)}))

    def held_out(self, step: int, rollouts: Sequence[Rollout]) -> None:
        """Log a probe's scores by domain, and keep a few of its episodes."""
        metrics = {}
        kept = scored(rollouts)
        for domain in dict.fromkeys(rollout.domain for rollout in kept):
            own = [rollout for rollout in kept if rollout.domain == domain]
            metrics[f"held_out/{domain}/score"] = fmean(rollout.score for rollout in own)
            metrics[f"held_out/{domain}/tokens"] = fmean(rollout.spent for rollout in own)
            metrics[f"held_out/{domain}/crashed"] = sum(rollout.crashed for rollout in own)
            metrics[f"held_out/{domain}/lost"] = sum(rollout.lost for rollout in rollouts if rollout.domain == domain)
            self.samples += [{"step": step, **record(rollout, self._renderer)} for rollout in own[:_SAMPLES_PER_DOMAIN]]
        self.step(step, metrics)
        self._print_curve(step, metrics)

    def _print_curve(self, step: int, held_out: Mapping[str, float]) -> None:
        """Log the curve of the steps that this process has taken, and a probe's scores if there are any."""
        parts = []
        name = next(filter(self._curves.__contains__, _DRAWN), None)
        if name and len(self._curves[name]) > 1:
            values = self._curves[name]
            parts.append(f"{name} {values[0]:.3g} {sparkline(values)} {values[-1]:.3g}")
        scores = [f"{key.split('/')[1]} {score:.2f}" for key, score in held_out.items() if key.endswith("/score")]
        if scores:
            parts.append(f"held out: {', '.join(scores)}")
        if not parts:
            return
        self._has_drawn = True
        with tqdm.external_write_mode(sys.stderr):
            _log.info("%s, step %d: %s", self._stage, step, "; ".join(parts))


class Tracker:
    """One wandb group for the pipeline, and one run in it for each stage that logs."""

    def __init__(self, config: WandbConfig, run_dir: Path, renderer: Renderer, settings: dict[str, Any]) -> None:
        self._config = config
        self._run_dir = run_dir
        self._renderer = renderer
        self._settings = settings

    @contextlib.contextmanager
    def stage(
        self, name: str, folder: Path | None = None, rollouts: RolloutLogConfig | None = None
    ) -> Iterator[StageLog]:
        """Open a stage's log. With a `folder`, its metrics are also written there, and so are some `rollouts`."""
        run = _SafeRun(lambda: self._start(name, folder))
        status = 1
        rollout_log = RolloutLog(rollouts, folder, self._renderer) if folder and rollouts else None
        log = StageLog(name, run, self._run_dir / METRICS, folder and folder / METRICS, self._renderer, rollout_log)
        try:
            yield log
            rows = [[sample[column] for column in _TABLE_COLUMNS] for sample in log.samples]
            if rows:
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
            run = _SafeRun(lambda: self._start(RESULTS, None))
            run.do(lambda run: run.log({"step": 0, **metrics}))
            run.do(lambda run: run.finish())

    def _start(self, name: str, folder: Path | None) -> Any:
        wandb = _wandb()
        mode = self._config.mode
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


def read_steps(stage: Path) -> list[dict[str, Any]]:
    """Return the lines of a stage's own metrics. A finished stage may have lost its file, and then has none."""
    path = stage / METRICS
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def is_due(step: int, steps: int, times: int) -> bool:
    """Tell whether a step is one of `times` that are evenly spaced over a stage, the last at its end."""
    return step > 0 and step * times // steps != (step - 1) * times // steps


def over_updates(updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return a step's metrics from those of its updates: each one's mean over the updates that have it."""
    by_name = defaultdict(list)
    for update in updates:
        for name, value in update.items():
            by_name[name].append(value)
    return {name: own[0] if len(own) == 1 else _COMBINED_BY.get(name, fmean)(own) for name, own in by_name.items()}


def throughput(metrics: Mapping[str, float], taking: float, learning: float) -> dict[str, float]:
    """Return a step's speed, given its seconds in taking data and in learning from it."""
    sampled = metrics.get("sampled_tokens", 0)
    trained = metrics["trained_tokens"]
    return {
        "sampled_tokens": sampled,
        "seconds/collect": taking,
        "seconds/learn": learning,
        "tokens_per_second": (sampled or trained) / (taking + learning),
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
