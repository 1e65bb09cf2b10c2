"""One side on one workload, in a process of its own, with the memory of its whole process tree watched."""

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

from benchmarks.workloads import WORKLOADS

_SECONDS_BETWEEN_LOOKS = 0.5
_GROWTH = 5_000_000
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True)
class Measurement:
    steps: list[dict[str, float]]
    peak_gb: float
    """Proportional set size, summed over every process."""
    main_peak_gb: float

    def median(self, name: str) -> float:
        return median(step[name] for step in self.steps)

    def total(self, name: str) -> float:
        return sum(step[name] for step in self.steps)


def measure(side: str, workload: str, steps: int, warm_up: int = 1, **options: Any) -> Measurement:
    """The first `warm_up` steps pay for start-up, and count towards memory alone."""
    print(f"{workload}: {side} {options or ''}", file=sys.stderr)
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile("w+") as output:
        words = [sys.executable, "-m", __name__, json.dumps([side, workload, warm_up + steps, options, result.name])]
        child = psutil.Popen(words, stdout=output, stderr=subprocess.STDOUT, env=os.environ | _QUIET)
        peak = main_peak = most_resident = 0
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [child, *child.children(recursive=True)]
                # Reading PSS walks every page and slows what is being timed, so it waits for the tree to grow.
                if (resident := sum(process.memory_info().rss for process in tree)) > most_resident + _GROWTH:
                    sizes = [process.memory_full_info().pss for process in tree]
                    peak, main_peak, most_resident = max(peak, sum(sizes)), max(main_peak, sizes[0]), resident
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if child.returncode:
            output.seek(0)
            raise RuntimeError(f"{side} failed on {workload}:\n{output.read()}")
        return Measurement(json.load(result)[warm_up:], peak / 1e9, main_peak / 1e9)


if __name__ == "__main__":
    side, workload, steps, options, path = json.loads(sys.argv[1])
    module = importlib.import_module(f"benchmarks.{side}_side")
    Path(path).write_text(json.dumps(module.run(WORKLOADS[workload], steps, **options)))
