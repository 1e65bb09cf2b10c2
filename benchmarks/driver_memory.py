"""The driver's peak memory in a run of every stage, for a model and for one four times its size."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open

# The run is a process of its own, which reports its own high-water mark and not its children's.
_DRIVER = (
    "import resource, sys, ninefold; ninefold.run(*sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
)
_SETTINGS = (
    "experiment=smoke wandb.mode=disabled grid.domains=[general] grid.efforts=[max] rollout.actors=1 probe.times=0 "
    "sft.steps=1 rl.steps=1 warmup.steps=1 mopd.steps=1 sft.optim.kind=adamw rl.optim.kind=adamw "
    "warmup.optim.kind=adamw mopd.optim.kind=adamw scratch.width=256 scratch.expert_width=256 scratch.layers=2"
).split()


def measure(ranks: int, experts: int) -> dict[str, float]:
    """Run the recipe on one cell, and return the model's size and the driver's peak, in megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        words = [*_SETTINGS, f"run_dir={folder}", f"learner.ranks={ranks}", f"scratch.experts={experts}"]
        done = subprocess.run([sys.executable, "-c", _DRIVER, *words], stdout=subprocess.PIPE, text=True, check=True)
        with safe_open(next(Path(folder).glob("stages/mopd-*/model/model.safetensors")), "pt") as file:
            model_bytes = sum(file.get_tensor(key).nbytes for key in file.keys())  # noqa: SIM118
    return {"model_mb": round(model_bytes / 1e6), "driver_peak_mb": round(int(done.stdout) * 1024 / 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.driver_memory", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks
    small = measure(ranks, experts=32)
    large = measure(ranks, experts=132)
    print(json.dumps({"small": small, "large": large, "ratio": large["driver_peak_mb"] / small["driver_peak_mb"]}))


if __name__ == "__main__":
    main()
