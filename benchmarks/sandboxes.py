"""Times the bubblewrap sandbox with a 1 MB workspace.

Resuming and forking only move a reference, so each is timed together with a command.
"""

import json
import random
import time
from collections.abc import Callable
from statistics import median

import psutil

from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.shells import LOCAL_SHELLS


def median_ms(action: Callable[[], object]) -> float:
    """Return the median milliseconds of 50 calls."""
    times = []
    for _ in range(50):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return round(1000 * median(times), 2)


def main() -> None:
    """Print the times, and what 1,000 paused sandboxes cost in processes and memory."""
    rng = random.Random(0)
    sandbox = LOCAL_SHELLS.open(SandboxLimits(), {f"folder{n % 8}/file{n}": rng.randbytes(1 << 14) for n in range(64)})

    def resume() -> None:
        sandbox.pause()
        sandbox.resume()
        sandbox.exec("true")

    figures: dict[str, float] = {
        "resume_and_command_ms": median_ms(resume),
        "snapshot_ms": median_ms(sandbox.snapshot),
        "fork_and_command_ms": median_ms(lambda: sandbox.fork().exec("true")),
    }
    bytes_before = psutil.Process().memory_info().rss
    forks = [sandbox.fork() for _ in range(1000)]
    for fork in forks:
        fork.exec("sleep 60 & echo $RANDOM >own")
        fork.pause()
    figures["processes_of_1000_paused"] = len(psutil.Process().children(recursive=True))
    figures["megabytes_of_1000_paused"] = (psutil.Process().memory_info().rss - bytes_before) >> 20
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
