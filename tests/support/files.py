"""Files that tests read and write."""

import json
from pathlib import Path

import pytest

from ninefold.core.background import in_background

ROOT = Path(__file__).parents[2]


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data file ../shared/data/{name} is absent")
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_checkpoint(checkpoints, step):
    """Save a checkpoint whose learner is a line of text, and wait for it."""

    def start_writing(folder):
        return in_background(lambda: (folder / "learner-00000.safetensors").write_text("masters and moments"))

    checkpoints.start_saving(step, {"step": step}, start_writing)
    checkpoints.wait()


def write_harbor_task(folder, word="hello", **changes):
    files = {
        "instruction.md": f"Make greet() in /app/greeting.py return {word}.",
        "task.toml": "[verifier]\ntimeout_sec = 60\n[environment]\nmemory_mb = 1024\n",
        "environment/Dockerfile": "# A comment.\nFROM python:3.13-slim\nWORKDIR /app\nCOPY greeting.py .\n",
        "environment/greeting.py": "def greet():\n    return None\n",
        "solution/solve.sh": f"#!/bin/bash\nsed -i \"s/None/'{word}'/\" greeting.py\n",
        "tests/test.sh": f"[ \"$(python -c 'import greeting; print(greeting.greet())')\" = {word} ]\n"
        "echo $((1 - $?)) >/logs/verifier/reward.txt\n",
    }
    for path, text in (files | changes).items():
        if text is not None:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
    return folder
