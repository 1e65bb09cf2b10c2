"""A sample of every step's training rollouts, as text: a file for each step, with a line for each group."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold.core import formats, seeds
from ninefold.core.disk import write_atomically
from ninefold.core.redaction import redacted
from ninefold.core.settings import setting
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.rollout.records import reason_of
from ninefold.rl.rollout.types import Rollout, over_budget, passed
from ninefold.rl.training.algorithm import Graded

FOLDER = "rollouts"
_CUT_TEXTS = ("response", "reason")
_SHORTEST_TEXT = 64

Group = dict[str, Any]
"""One line of a file."""


@dataclass
class RolloutLogConfig:
    """The training rollouts that are kept, for `ninefold show` and wandb."""

    groups: int = setting(8, at_least=0)
    """How many of each step's groups are kept. They are chosen at random, whatever their rewards."""
    kilobytes: float = setting(256.0, at_least=16)
    """The most that is kept of one step. If one group is larger, its texts lose their middles."""


class RolloutLog:
    """Writes one stage's files. A step that is taken again replaces its own."""

    def __init__(self, config: RolloutLogConfig, stage: Path, renderer: Renderer) -> None:
        self._config = config
        self._folder = stage / FOLDER
        self._renderer = renderer

    def write(self, step: int, graded: Sequence[Graded]) -> list[Group]:
        """Store some of a step's groups, and return those."""
        groups = [list(members) for _, members in itertools.groupby(graded, lambda each: each.rollout.group)]
        chosen = seeds.stream("rollout log", step).sample(groups, min(self._config.groups, len(groups)))
        room = int(1000 * self._config.kilobytes)
        kept: list[Group] = []
        for members in chosen:
            group = self._record(step, members)
            if not kept:
                group = _cut_to_fit(group, room)
            room -= len(_line(group))
            if room < 0:
                break
            kept.append(group)
        if kept:
            kept.sort(key=lambda group: group["group"])
            self._folder.mkdir(exist_ok=True)
            write_atomically(self._folder / f"step-{step:06}.jsonl", "".join(map(_line, kept)))
        return kept

    def _record(self, step: int, members: Sequence[Graded]) -> Group:
        first = members[0].rollout
        prompt = _prompt_tokens(first)
        group = {
            "step": step,
            "group": first.group,
            "domain": first.domain,
            "effort": first.effort,
            "env": first.task.env,
            "harness": first.harness.name,
            "budget": first.limits.budget,
            "prompt": redacted(self._renderer.text(prompt)),
            "answer": redacted(str(first.task.data.get("answer", ""))),
            "rollouts": [self._member(each, prompt) for each in members],
        }
        return formats.ROLLOUT_LOG.stamped(group)

    def _member(self, graded: Graded, prompt: list[int]) -> dict[str, Any]:
        rollout = graded.rollout
        assert rollout.verdict is not None
        reason = reason_of(rollout)
        if over_budget(rollout):
            reason = f"{'cut off' if rollout.cut_off else 'over budget'}; the verifier said: {rollout.verdict.reason}"
        contexts = [segment.tokens for segment in rollout.segments]
        # An outside agent's first request may differ between the members of a group.
        if contexts and contexts[0][: len(prompt)] == prompt:
            contexts[0] = contexts[0][len(prompt) :]
        return {
            "reward": graded.reward,
            "advantage": graded.advantage,
            "score": rollout.score,
            "parts": rollout.verdict.parts,
            "passed": passed(rollout),
            "reason": redacted(reason),
            "tokens": rollout.spent,
            "stop": str(rollout.stop),
            "response": redacted("\n\n".join(map(self._renderer.text, contexts))),
        }


def _prompt_tokens(rollout: Rollout) -> list[int]:
    if not rollout.segments:
        return []
    segment = rollout.segments[0]
    return segment.tokens[: min(segment.sampled, default=None)]


def _line(group: Group) -> str:
    return json.dumps(group) + "\n"


def _cut_to_fit(group: Group, room: int) -> Group:
    """Return the group with its longest texts shortened, and failing that with its last members left out."""
    limit = room
    fitted = group
    while len(_line(fitted)) > room and limit > _SHORTEST_TEXT:
        limit = limit * 3 // 4
        members = [each | {key: _cut(each[key], limit) for key in _CUT_TEXTS} for each in group["rollouts"]]
        fitted = group | {key: _cut(group[key], limit) for key in ("prompt", "answer")} | {"rollouts": members}
    while len(_line(fitted)) > room and fitted["rollouts"]:
        fitted["rollouts"].pop()
    return fitted


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters are not kept]\n{text[-half:]}"
