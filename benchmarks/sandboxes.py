"""bubblewrap with a 1 MB workspace. Resuming and forking only move a reference, so each is timed with a command."""

import json
import random
import time
from collections.abc import Callable
from statistics import median

import psutil

from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.shells import LOCAL


def milliseconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return round(1000 * median(times), 2)


def main() -> None:
    rng = random.Random(0)
    sandbox = LOCAL.open(SandboxLimits(), {f"folder{n % 8}/file{n}": rng.randbytes(1 << 14) for n in range(64)})

    def resume() -> None:
        sandbox.pause()
        sandbox.resume()
        sandbox.exec("true")

    figures: dict[str, float] = {
        "resume_and_command_ms": milliseconds(resume),
        "snapshot_ms": milliseconds(sandbox.snapshot),
        "fork_and_command_ms": milliseconds(lambda: sandbox.fork().exec("true")),
    }
    before, paused = psutil.Process().memory_info().rss, [sandbox.fork() for _ in range(1000)]
    for each in paused:
        each.exec("sleep 60 & echo $RANDOM >own")
        each.pause()
    figures["processes_of_1000_paused"] = len(psutil.Process().children(recursive=True))
    figures["megabytes_of_1000_paused"] = (psutil.Process().memory_info().rss - before) >> 20
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
