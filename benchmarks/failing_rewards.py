"""How much longer `smoke` takes when its reward function hangs, or exits, on one reply in 50."""

import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

_ONE_IN = 50


def reward(task: dict[str, Any], reply: str, fault: str, tally: str) -> bool:
    """Score a reply, or fail as `fault` says. Each call adds to the file `tally`: `x` for a chosen reply, or `.`."""
    chosen = zlib.crc32((task["prompt"] + reply).encode()) % _ONE_IN == 0
    with open(tally, "a") as file:
        file.write("x" if chosen else ".")
    if chosen and fault == "hangs":
        time.sleep(1e6)
    if chosen and fault == "exits":
        sys.exit(1)
    return reply.strip() == f"Answer: {task['answer']}"


def main() -> None:
    """Time `smoke` with no fault, and then with each."""
    for fault in ("none", "hangs", "exits"):
        with tempfile.TemporaryDirectory() as folder:
            tally = Path(folder, "tally")
            entry = f"{{_target_: benchmarks.failing_rewards.reward, fault: {fault}, tally: '{tally}'}}"
            arguments = ["run", "experiment=smoke", f"run_dir={folder}/run", f"+envs.reasoning.reward={entry}"]
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "ninefold", *arguments], check=True, capture_output=True)
            seconds = time.perf_counter() - start
            calls = tally.read_text()
        print(f"{fault}: {seconds:.0f} s; {calls.count('x')} of {len(calls)} calls were on such a reply")


if __name__ == "__main__":
    main()
