"""Runs Ninefold or TRL on one workload in a new process, and watches the memory of its whole process tree."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.step.workloads import WORKLOADS

_POLL_SECONDS = 0.5
_MIN_GROWTH_BYTES = 5_000_000
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True)
class Measurement:
    """The metrics of each timed step, and the peak memory."""

    steps: list[dict[str, float]]
    peak_gb: float
    """Proportional set size, summed over every process."""
    main_peak_gb: float
    """The same for the main process alone."""

    def median(self, name: str) -> float:
        return median(step[name] for step in self.steps)

    def total(self, name: str) -> float:
        return sum(step[name] for step in self.steps)


def measure(side: str, workload: str, steps: int, warm_up: int = 1, **options: Any) -> Measurement:
    """Measure `{side}_side.py`. The first `warm_up` steps pay for start-up, and count towards memory alone."""
    print(f"{workload}: {side} {options or ''}", file=sys.stderr)
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", __name__, json.dumps([side, workload, warm_up + steps, options, result.name])]
        child = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | _QUIET)
        peak, main_peak = _watch_memory(child)
        if child.returncode:
            output.seek(0)
            raise RuntimeError(f"{side} failed on {workload}:\n{output.read()}")
        return Measurement(json.load(result)[warm_up:], peak / 1e9, main_peak / 1e9)


def _watch_memory(child: psutil.Popen) -> tuple[int, int]:
    """Wait for a process to end. Return the peak PSS in bytes of its whole tree, and of the process alone."""
    peak = 0
    main_peak = 0
    last_resident = 0
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [child, *child.children(recursive=True)]
            resident = sum(process.memory_info().rss for process in tree)
            # Reading PSS walks every page and slows what is being timed, so it waits for the tree to grow.
            if resident > last_resident + _MIN_GROWTH_BYTES:
                sizes = [process.memory_full_info().pss for process in tree]
                peak = max(peak, sum(sizes))
                main_peak = max(main_peak, sizes[0])
                last_resident = resident
        time.sleep(_POLL_SECONDS)
    return peak, main_peak


if __name__ == "__main__":
    side, workload, steps, options, path = json.loads(sys.argv[1])
    module = importlib.import_module(f"benchmarks.step.{side}_side")
    Path(path).write_text(json.dumps(module.run(WORKLOADS[workload], steps, **options)))
