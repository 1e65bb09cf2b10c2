"""Rollouts in files: whole, for training on, or as text, for people."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ninefold.harnesses.tokens.codec import Codec
from ninefold.rl.rollout.types import FORMAT, Rollout

SAMPLES = "samples.jsonl"


def record(rollout: Rollout, codec: Codec) -> dict[str, Any]:
    assert rollout.verdict is not None
    return {
        "format": FORMAT,
        "domain": rollout.domain,
        "effort": rollout.effort,
        "harness": rollout.harness.name,
        "score": rollout.score,
        "reason": rollout.verdict.reason,
        "tokens": rollout.spent,
        "stop": str(rollout.stop),
        "text": "\n\n".join(codec.text(segment.tokens) for segment in rollout.segments),
    }


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read_rollouts(path: Path) -> list[Rollout]:
    with path.open() as file:
        return [Rollout.from_dict(json.loads(line)) for line in file]
