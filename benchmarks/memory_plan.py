"""The memory plan against the measured peak, in short runs of SmolLM2-135M on a CPU. It needs Linux."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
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
_TASKS = f"data.general={_TICKETS} +envs.any.reward._target_=benchmarks.memory_plan.reward domains.general.env=any"
_RL = "experiment=rl domains.general.max_tokens=64 rl.steps=2 rl.prompts=3 eval.tasks=4 probe.times=0"
SETTINGS = {
    "rl": _RL,
    "lora": f"{_RL} lora.rank=16 learner.recompute=true quant=mxfp4",
    "ranks": f"{_RL} learner.ranks=2 rl.prompts=2 rl.samples=4 domains.general.max_tokens=24 eval.tasks=1",
    "recipe": (
        "experiment=small grid.domains=[general] grid.efforts=[max,high] domains.general.max_tokens=32 "
        "domains.general.sft_batch=2 domains.general.distill_weight=1 sft.steps=2 rl.steps=2 "
        "rl.prompts=1 rl.samples=4 rl.partial.share=1 trajectories.per_expert=1 trajectories.keep=all warmup.steps=2 "
        "mopd.steps=2 mopd.prompts=2 mopd.samples=1 eval.tasks=1 harness.held_out=[] "
        "data.bare_answers=true rl.budgets=false"
    ),
}
_POLL_SECONDS = 0.5
_MIN_GROWTH_BYTES = 5_000_000
_STAGE_LINE = re.compile(r"\[\d+/\d+\] (\S+)")


def reward(task: Mapping[str, Any], reply: str) -> float:
    """Score by length, so that every group has a gradient whatever the model says."""
    return 1.0 if task["answer"] in reply else len(reply) % 100 / 1000


def compare(words: list[str]) -> dict[str, float]:
    """Run `ninefold run` with these overrides, print each stage's peak beside its plan, and return the figures."""
    with tempfile.TemporaryDirectory() as folder:
        words = [*_COMMON.split(), *_TASKS.split(), *words, f"run_dir={folder}/run"]
        (host,) = plan_memory(prepare(compose("recipe", Config, words)).memory).devices
        peaks = {}
        for stage, peak in _stage_peaks(words, Path(folder, "log")):
            peaks[stage] = peak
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


def _stage_peaks(words: list[str], log: Path) -> Iterator[tuple[str, int]]:
    """Yield each stage as it ends, with its peak proportional set size (PSS), summed over all the run's processes."""
    with log.open("w") as output:
        run = psutil.Popen([sys.executable, "-m", "ninefold", "run", *words], stdout=output, stderr=subprocess.STDOUT)
    stage = None
    peak = 0
    most_resident = 0
    while run.poll() is None:
        begun = _STAGE_LINE.findall(log.read_text())
        if begun and begun[-1] != stage:
            if stage:
                yield stage, peak
            stage = begun[-1]
            peak = 0
            most_resident = 0
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(psutil.Error):
            tree = [run, *run.children(recursive=True)]
            resident = sum(process.memory_info().rss for process in tree)
            # Reading PSS walks every page, so it waits for the tree to grow.
            if resident > most_resident + _MIN_GROWTH_BYTES:
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))
                most_resident = resident
    if run.returncode or not stage:
        raise RuntimeError(f"the run failed:\n{log.read_text()}")
    yield stage, peak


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
