"""`ninefold show step=N`: a stage's stored training rollouts, by group."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ninefold.core import formats
from ninefold.core.errors import InputError, first_line

Record = dict[str, Any]
FILES = "rollouts/step-*.jsonl"
_MOST_COUNTS = 20
_GROUP = "=== training step {step}, group {group}: {domain} / {effort} / {harness}"
_MEMBER = "--- reward {reward:g}, advantage {advantage:+.2f}: score {score:g}, {tokens} tokens, {stop} ({reason})"


def groups_of(stage: Path, step: int | None, keeps: Callable[[Record, Record], bool]) -> list[Record]:
    """Return a step's groups, with only the rollouts that `keeps`, which takes a group and a rollout, is true of.

    With no step, it is the last one that has any such. -1 is the last that is stored.
    """
    files = _files(stage)
    if step == -1:
        step = max(files)
    if step is not None and step not in files:
        raise InputError(f"step: {stage.name} has rollouts of steps {min(files)} to {max(files)}, and none of {step}")
    for number in reversed(files) if step is None else [step]:
        groups = []
        for group in _read(files[number]):
            members = [member for member in group["rollouts"] if keeps(group, member)]
            if members:
                groups.append(group | {"rollouts": members, "size": len(group["rollouts"])})
        if groups:
            return groups
    return []


def count_by_step(stage: Path, keeps: Callable[[Record, Record], bool]) -> str:
    """Say how many of each step's stored rollouts `keeps` is true of. A long stage's steps are taken in runs."""
    files = _files(stage)
    steps = list(files)
    size = math.ceil(len(steps) / _MOST_COUNTS)
    counts = []
    for start in range(0, len(steps), size):
        own = steps[start : start + size]
        kept = [keeps(group, member) for step in own for group in _read(files[step]) for member in group["rollouts"]]
        label = f"{own[0]}-{own[-1]}" if len(own) > 1 else own[0]
        counts.append(f"{label}: {sum(kept)}/{len(kept)}")
    return f"matches by step: {', '.join(counts)}"


def describe(group: Record) -> Iterator[str]:
    """Yield a group's heading and prompt, and then each rollout."""
    budget = "" if group["budget"] is None else f", budget {group['budget']}"
    count = f"{len(group['rollouts'])} of {group['size']} rollouts"
    yield f"{_GROUP.format(**group)}{budget}, {count}\n{group['prompt']}"
    if group["answer"]:
        yield f"--- the task's answer: {group['answer']}"
    for member in group["rollouts"]:
        yield f"{_MEMBER.format(**member)}\n{member['response']}"
    yield ""


def _files(stage: Path) -> dict[int, Path]:
    return {int(path.stem.removeprefix("step-")): path for path in sorted(stage.glob(FILES))}


def _read(path: Path) -> list[Record]:
    try:
        groups = [json.loads(line) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        raise InputError(f"run_dir: cannot read {path}: {first_line(error)}") from error
    for group in groups:
        formats.ROLLOUT_LOG.check(group, path)
    return groups
