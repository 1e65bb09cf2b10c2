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
TRAJECTORIES = "trajectories.jsonl"


def record(rollout: Rollout, renderer: Renderer, values: Iterable[float] | None = None) -> dict[str, Any]:
    """Return a rollout as text with its score, for people to read.

    Given a value for each sampled token, it also has `spans`: the text in pieces, each with its value or None.
    """
    verdict = rollout.verdict
    fields = {
        "domain": rollout.domain,
        "effort": rollout.effort,
        "harness": rollout.harness.name,
        "score": verdict and verdict.score,
        "reason": reason_of(rollout),
        "tokens": rollout.spent,
        "stop": str(rollout.stop),
        "text": redacted("\n\n".join(renderer.text(segment.tokens) for segment in rollout.segments)),
    }
    if values is not None:
        fields["spans"] = _spans(rollout, renderer, iter(values))
    return formats.TRAJECTORY.stamped(fields)


def reason_of(rollout: Rollout) -> str:
    """Say why a rollout got its score."""
    if rollout.verdict is None:
        return f"it could not be judged: {rollout.crash}"
    return "cut off" if rollout.cut_off and rollout.verdict.unreadable else rollout.verdict.reason


def _spans(rollout: Rollout, renderer: Renderer, values: Iterator[float]) -> list[list[Any]]:
    spans: list[list[Any]] = []
    for number, segment in enumerate(rollout.segments):
        if number:
            spans.append(["\n\n", None])
        for kind, text in zip(segment.kinds, renderer.texts(segment.tokens), strict=True):
            if kind:
                spans.append([text, round(next(values), 3)])
            elif spans and spans[-1][1] is None:
                spans[-1][0] += text
            else:
                spans.append([text, None])
    return [[redacted(text), value] for text, value in spans]


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write JSON Lines, with secrets hidden."""
    with path.open("w") as file:
        file.writelines(redacted(json.dumps(row)) + "\n" for row in rows)


def write_trajectories(stage: Path, rollouts: Iterable[Rollout]) -> None:
    """Store whole rollouts in a stage's folder, for a later stage to train on."""
    write_lines(stage / TRAJECTORIES, (rollout.to_dict() for rollout in rollouts))


def read_trajectories(stage: Path) -> list[Rollout]:
    """Read what `write_trajectories` stored."""
    with (stage / TRAJECTORIES).open() as file:
        return [Rollout.from_dict(json.loads(line)) for line in file]
