"""Rollouts in files: whole, for training on, or as text, for people."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ninefold.core import formats
from ninefold.core.redaction import redacted
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.rollout.types import Rollout

SAMPLES = "samples.jsonl"


def record(rollout: Rollout, renderer: Renderer, values: Iterable[float] | None = None) -> dict[str, Any]:
    """With a value for each sampled token, `spans` has the text in pieces, each with its value or None."""
    verdict = rollout.verdict
    reason = verdict.reason if verdict else f"it could not be judged: {rollout.crash}"
    return {
        "format": formats.TRAJECTORY.version,
        "domain": rollout.domain,
        "effort": rollout.effort,
        "harness": rollout.harness.name,
        "score": verdict and verdict.score,
        "reason": "cut off" if rollout.cut_off and verdict and verdict.unreadable else reason,
        "tokens": rollout.spent,
        "stop": str(rollout.stop),
        "text": redacted("\n\n".join(renderer.text(segment.tokens) for segment in rollout.segments)),
    } | ({} if values is None else {"spans": _spans(rollout, renderer, iter(values))})


def _spans(rollout: Rollout, renderer: Renderer, values: Iterator[float]) -> list[list[Any]]:
    spans: list[list[Any]] = []
    for number, segment in enumerate(rollout.segments):
        spans += [["\n\n", None]] * bool(number)
        for kind, text in zip(segment.kinds, renderer.texts(segment.tokens), strict=True):
            if kind:
                spans.append([text, round(next(values), 3)])
            elif spans and spans[-1][1] is None:
                spans[-1][0] += text
            else:
                spans.append([text, None])
    return [[redacted(text), value] for text, value in spans]


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w") as file:
        file.writelines(redacted(json.dumps(row)) + "\n" for row in rows)


def read_rollouts(path: Path) -> list[Rollout]:
    with path.open() as file:
        return [Rollout.from_dict(json.loads(line)) for line in file]
