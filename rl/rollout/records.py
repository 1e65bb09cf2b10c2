"""Rollouts in files: whole, for training on, or as text, for people."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ninefold.core import formats
from ninefold.core.redaction import redacted
from ninefold.data.pictures.picture import Picture
from ninefold.data.pictures.storage import loads_with_pictures, picture_table, preview
from ninefold.data.pictures.text import pictures_in
from ninefold.harnesses.tokens.picture_tokens import shown_pictures
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.rollout.types import Rollout

SAMPLES = "samples.jsonl"
TRAJECTORIES = "trajectories.jsonl"
PICTURES = "pictures.json"
_MAX_PREVIEWS = 8


def record(
    rollout: Rollout, renderer: Renderer, values: Iterable[float] | None = None, *, previews: bool = False
) -> dict[str, Any]:
    """Return a rollout as text with its score, for people to read.

    Given a value for each sampled token, it also has `spans`: the text in pieces, each with its value or None.
    With `previews`, it has small copies of its first pictures, if it shows any.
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
    pictures = [picture for segment in rollout.segments if previews for picture in shown_pictures(segment.tokens)]
    if pictures:
        fields["previews"] = list(map(preview, pictures[:_MAX_PREVIEWS]))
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
    pictures: list[Picture] = []

    def rows() -> Iterator[dict[str, Any]]:
        for rollout in rollouts:
            row = rollout.to_dict()
            pictures.extend(pictures_in(json.dumps([row["task"], row["state"]])))
            pictures.extend(picture for segment in rollout.segments for picture in shown_pictures(segment.tokens))
            yield row

    write_lines(stage / TRAJECTORIES, rows())
    if pictures:
        (stage / PICTURES).write_text(json.dumps(formats.TRAJECTORY.stamped(picture_table(pictures))))


def read_trajectories(stage: Path) -> list[Rollout]:
    """Read what `write_trajectories` stored."""
    # The rollouts take the pictures over, and until then this holds them.
    _table = loads_with_pictures((stage / PICTURES).read_bytes()) if (stage / PICTURES).exists() else None
    with (stage / TRAJECTORIES).open() as file:
        return [Rollout.from_dict(json.loads(line)) for line in file]
