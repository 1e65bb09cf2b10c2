"""The memory plan against the measured peak, in short runs of SmolLM2-135M on a CPU. It needs Linux."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from ninefold.cli.composing import compose
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import Config
from ninefold.pipeline.memory.hardware import GB
from ninefold.pipeline.memory.plan import DevicePlan, plan_memory

_TICKETS = Path(__file__).parents[1] / "examples/tickets.csv"
_COMMON = "model=HuggingFaceTB/SmolLM2-135M-Instruct device=cpu wandb.mode=disabled rollout.cpus_per_actor=1"
_RL = (
    f"experiment=rl data.general={_TICKETS} +envs.any.reward._target_=benchmarks.memory_plan.reward "
    "domains.general.env=any domains.general.max_tokens=64 rl.steps=2 rl.prompts=3 eval.tasks=4 probe.times=0"
)
SETTINGS = {
    "rl": _RL,
    "lora": f"{_RL} lora.rank=16 learner.recompute=true quant=mxfp4",
    "ranks": f"{_RL} learner.ranks=2",
    "recipe": (
        "experiment=small grid.domains=[general] domains.general.max_tokens=48 domains.general.sft_batch=4 "
        "domains.general.distill_weight=1 sft.steps=3 budget.tasks=4 rl.steps=2 rl.prompts=2 rl.samples=4 "
        "trajectories.per_expert=2 trajectories.keep=all warmup.steps=2 mopd.steps=2 mopd.prompts=3 "
        "eval.tasks=1 eval.side_tasks=1 eval.kl_tasks=1 harness.held_out=[]"
    ),
}
_POLL_SECONDS = 0.25
_MIN_GROWTH_BYTES = 5_000_000
_STAGE_LINE = re.compile(r"\[\d+/\d+\] (\S+)")


def reward(task: Mapping[str, Any], reply: str) -> float:
    """Score by length, so that every group has a gradient whatever the model says."""
    return 1.0 if task["answer"] in reply else len(reply) % 100 / 1000


def compare(words: list[str]) -> dict[str, float]:
    """Run `ninefold run` with these overrides, print each stage's peak beside its plan, and return the figures."""
    with tempfile.TemporaryDirectory() as folder:
        words = [*_COMMON.split(), *words, f"run_dir={folder}/run"]
        (host,) = plan_memory(prepare(compose("recipe", Config, words)).memory).devices
        peaks = _stage_peaks(words, Path(folder, "log"))
    for stage, peak in peaks.items():
        print(f"  {stage:28} measured {peak / GB:5.2f} GB, planned {_planned(host, stage) / GB:5.2f}", flush=True)
    measured = max(peaks.values())
    figures = {"planned_gb": host.peak.total / GB, "measured_gb": measured / GB, "ratio": host.peak.total / measured}
    for kind in ("expert", "trajectories", "eval-expert"):
        alike = [peak for stage, peak in peaks.items() if stage.startswith(kind)]
        if len(alike) > 1:
            figures[f"{kind}_last_over_first"] = alike[-1] / alike[0]
    return figures


def _planned(host: DevicePlan, stage: str) -> int:
    """Return the plan's peak for a stage's kind."""
    kind = stage.partition("-")[0]
    return max(moment.total for moment in host.moments if moment.stage == kind)


def _stage_peaks(words: list[str], log: Path) -> dict[str, int]:
    """Return each stage's peak proportional set size (PSS), summed over all of the run's processes."""
    peaks: dict[str, int] = defaultdict(int)
    most_resident: dict[str, int] = defaultdict(int)
    with log.open("w") as output:
        run = psutil.Popen([sys.executable, "-m", "ninefold", "run", *words], stdout=output, stderr=subprocess.STDOUT)
    while run.poll() is None:
        begun = _STAGE_LINE.findall(log.read_text())
        time.sleep(_POLL_SECONDS)
        if not begun:
            continue
        stage = begun[-1]
        with contextlib.suppress(psutil.Error):
            tree = [run, *run.children(recursive=True)]
            resident = sum(process.memory_info().rss for process in tree)
            # Reading PSS walks every page, so it waits for the tree to grow.
            if resident > most_resident[stage] + _MIN_GROWTH_BYTES:
                peaks[stage] = max(peaks[stage], sum(process.memory_full_info().pss for process in tree))
                most_resident[stage] = resident
    if run.returncode:
        raise RuntimeError(f"the run failed:\n{log.read_text()}")
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory_plan", description=__doc__)
    parser.add_argument("settings", nargs="*", help=f"any of {', '.join(SETTINGS)}; all by default")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides, for each run")
    arguments = parser.parse_args()
    if set(arguments.settings) - set(SETTINGS):
        parser.error(f"choose settings from {', '.join(SETTINGS)}")
    results = {}
    for name in arguments.settings or SETTINGS:
        print(name, flush=True)
        figures = compare([*SETTINGS[name].split(), *arguments.set])
        results[name] = {key: round(value, 3) for key, value in figures.items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
