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
    """Adds a character to the file `tally` for each call: `x` if it is one that `fault` strikes."""
    struck = zlib.crc32((task["prompt"] + reply).encode()) % _ONE_IN == 0
    with open(tally, "a") as file:
        file.write("x" if struck else ".")
    if struck and fault == "hangs":
        time.sleep(1e6)
    if struck and fault == "exits":
        sys.exit(1)
    return reply.strip() == f"Answer: {task['answer']}"


def main() -> None:
    for fault in ("none", "hangs", "exits"):
        with tempfile.TemporaryDirectory() as folder:
            tally = Path(folder, "tally")
            entry = f"{{_target_: benchmarks.failing_rewards.reward, fault: {fault}, tally: '{tally}'}}"
            words = ["run", "experiment=smoke", f"run_dir={folder}/run", f"+envs.reasoning.reward={entry}"]
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "ninefold", *words], check=True, capture_output=True)
            seconds = time.perf_counter() - start
            calls = tally.read_text()
        print(f"{fault}: {seconds:.0f} s; {calls.count('x')} of {len(calls)} calls were on such a reply")


if __name__ == "__main__":
    main()
