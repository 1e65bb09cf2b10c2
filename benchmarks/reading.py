"""Times `ninefold check` on files of up to a million questions, each about as long as one of GSM8K's."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

QUESTION = (
    "Stall {n} " + "sold some pears in the morning and twice as many after lunch. " * 3 + "How many did it sell in all?"
)
STEPS = "It sold some in the morning, and so twice as many after lunch, which we add to them.\n" * 3


def measure(path: Path, rows: int) -> dict[str, float]:
    """Write a file of `rows` questions, and return the CPU time and peak memory of checking it."""
    with path.open("w") as file:
        for n in range(rows):
            print(json.dumps({"question": QUESTION.format(n=n), "answer": f"{STEPS}#### {n}"}), file=file)
    arguments = ["check", "experiment=smoke", "grid.domains=[general]", "max_context=2048", f"data.general={path}"]
    arguments += ["domains.general.max_tokens=null", "domains.general.max_reply_tokens=null"]
    process = subprocess.Popen([sys.executable, "-m", "ninefold", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("the check failed")
    sizes = {"rows": rows, "file_mb": path.stat().st_size // 10**6}
    return sizes | {"cpu_seconds": round(usage.ru_utime + usage.ru_stime), "peak_mb": usage.ru_maxrss * 1024 // 10**6}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for count in (100, 250_000, 1_000_000):
            print(json.dumps(measure(Path(folder, "questions.jsonl"), count)), flush=True)
