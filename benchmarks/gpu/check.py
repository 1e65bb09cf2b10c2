"""`make gpu-check`: the timed benchmark, the device tests and `smoke`, on one GPU, into one results file.

Each part is a process with its own time limit, so one that fails or hangs costs only its own figures.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

Result = dict[str, Any]
_ROOT = Path(__file__).parents[2]
# The parts of a round run at once. The numbers share out the time. `kda` compiles until the other two have ended.
_ROUNDS = {("decode",): 35, ("learn",): 55, ("rl_step",): 120, ("plain_rl_step",): 90, ("tests", "smoke", "kda"): 420}
_PARTS = [name for names in _ROUNDS for name in names]
_SECONDS_TO_STOP = 5
_OUTPUT_KEPT = 4000
_FIGURES = re.compile(r'^\{"figures": .*\n', re.MULTILINE)
_TAKES_A_DEVICE = re.compile(r"def test_\w+\([^)]*\b(device|gpu)\b")


@dataclass(frozen=True)
class Round:
    """Commands that run at once, by the name of their part, and their share of the time."""

    commands: dict[str, list[str]]
    share: float


def run_rounds(rounds: Sequence[Round], seconds: float) -> Iterator[dict[str, Result]]:
    """Run the rounds within `seconds` in all, and yield each one's results. Time that one leaves goes to the next."""
    deadline = time.monotonic()
    for each in rounds:
        deadline += seconds * each.share / sum(other.share for other in rounds)
        limit = max(0.0, deadline - time.monotonic())
        with ThreadPoolExecutor() as threads:
            running = {name: threads.submit(run_part, command, limit) for name, command in each.commands.items()}
        yield {name: result.result() for name, result in running.items()}


def run_part(command: list[str], seconds: float) -> Result:
    """Run a command for at most `seconds`. Return its status, and any figures that it printed before it ended."""
    start = time.monotonic()
    grace = min(_SECONDS_TO_STOP, seconds / 2)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            status = "failed" if process.wait(seconds - grace) else "ok"
        except subprocess.TimeoutExpired:
            status = "timed out"
            _stop(process, grace)
        log.seek(0)
        output = log.read()
    result: Result = {"status": status, "wall_seconds": round(time.monotonic() - start, 1)}
    for line in _FIGURES.findall(output):
        # A process that was killed may have left half a line.
        with contextlib.suppress(json.JSONDecodeError):
            result |= json.loads(line)["figures"]
    if status != "ok":
        result["output"] = _FIGURES.sub("", output)[-_OUTPUT_KEPT:].splitlines()
    return result


def _stop(process: "subprocess.Popen[bytes]", grace: float) -> None:
    """Interrupt a part, so that it can clean up. Then kill all that it started, to free the GPU."""
    family = [psutil.Process(process.pid)]
    family += family[0].children(recursive=True)
    _signal(family, signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(grace)
    _signal(family, signal.SIGKILL)
    process.wait()


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def headline(parts: dict[str, Result]) -> Result:
    """Return the figures that the docs set targets for. One that was not measured is None."""
    ours, plain = (parts.get(name, {}).get("seconds") for name in ("rl_step", "plain_rl_step"))
    return {
        "decode_step_ms": parts.get("decode", {}).get("step_ms"),
        "learner_tokens_per_second": parts.get("learn", {}).get("tokens_per_second"),
        "rl_step_ratio": plain / ours if ours and plain else None,
    }


def _command(part: str, device: str, scratch: Path) -> list[str]:
    if part == "smoke":
        settings = ["experiment=smoke", f"device={device}", "wandb.mode=disabled", f"run_dir={scratch / 'smoke'}"]
        return [sys.executable, "-m", "ninefold", "run", *settings]
    if part != "tests":
        return [sys.executable, "-m", "benchmarks.gpu.timed", part, device]
    # Other test files need packages that a GPU machine may lack.
    candidates = [_ROOT / "tests/test_pretend.py", *sorted(_ROOT.glob("tests/rl/**/test_*.py"))]
    files = [str(path) for path in candidates if _TAKES_A_DEVICE.search(path.read_text())]
    workers = min(6, (os.cpu_count() or 1) // 3)
    options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "benchmarks.gpu.pytest_figures"]
    options += ["-p", "xdist.plugin", "-n", str(workers), "-k", "cuda" if device == "cuda" else "pretend"]
    return [sys.executable, "-m", "pytest", *options, *files]


def _machine(device: str) -> Result:
    facts = {"device": torch.cuda.get_device_name() if device == "cuda" else "cpu", "cores": os.cpu_count()}
    facts |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(_PARTS)}; all by default")
    parser.add_argument("--rehearse", action="store_true", help="run the same code on the CPU, at a toy size")
    parser.add_argument("--seconds", type=float, default=900, help="the time limit of all parts together (default 900)")
    arguments = parser.parse_args()
    if arguments.seconds <= 0 or set(arguments.parts) - set(_PARTS):
        parser.error(f"choose parts from {', '.join(_PARTS)}, and a time limit above 0")
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --rehearse runs on the CPU")
    return arguments


def main() -> int:
    """Run the parts that the command line names. Return 1 if any failed or ran out of time."""
    arguments = _parse_arguments()
    device = "cpu" if arguments.rehearse else "cuda"
    folder = Path(os.environ.get("OUT") or _ROOT / "runs")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ("gpu-check-rehearsal.json" if arguments.rehearse else "gpu-check.json")
    machine = _machine(device)
    parts: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as scratch:
        rounds = []
        for names, share in _ROUNDS.items():
            wanted = [name for name in names if name in (arguments.parts or _PARTS)]
            if wanted:
                rounds.append(Round({name: _command(name, device, Path(scratch)) for name in wanted}, share))
        for results in run_rounds(rounds, arguments.seconds):
            parts |= results
            # After every round, in case this process is killed.
            path.write_text(json.dumps({"machine": machine, **headline(parts), "parts": parts}, indent=2) + "\n")
            for name, result in results.items():
                print(f"{name}: {result['status']} after {result['wall_seconds']} s", flush=True)
    print(json.dumps(headline(parts)))
    print(f"The results are in {path}")
    return int(any(result["status"] != "ok" for result in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
