"""Cold-start episodes from a teacher model. It acts through the harnesses, and what the verifier passes is kept.

The teacher reads and writes text, and its turns are encoded for the student, so any model can teach.
"""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ninefold.core import interrupts, seeds
from ninefold.core.errors import RunError
from ninefold.core.settings import setting
from ninefold.harnesses.tokens.segments import Segment
from ninefold.harnesses.tokens.transcript import Transcriber
from ninefold.rl.algorithms.workbench import Workbench
from ninefold.rl.inference.clients.types import ChatRequest, ClientConfig, LLMClient
from ninefold.rl.inference.engine import Completion
from ninefold.rl.rollout.episode import Episode
from ninefold.rl.rollout.records import SAMPLES, read_rollouts, record, write_lines
from ninefold.rl.rollout.types import Rollout, Stop, over_budget, passed, scored
from ninefold.rl.training.checkpoints import RolloutCache

_FILE = "trajectories.jsonl"
_AT_ONCE = 64
_SAMPLES = 8
_UNANSWERED = "it did not answer, or its turn was cut off"
_log = logging.getLogger(__name__)


@dataclass
class TeacherConfig(ClientConfig):
    episodes: int = setting(256, least=1)
    """Tried in each domain."""
    batch: int = setting(4, least=1)
    """Kept episodes from each domain in each SFT step."""
    temperature: float = setting(0.7, least=0)
    max_tokens: int = setting(1024, least=1)
    """In one turn."""


def run_teacher(bench: Workbench, config: TeacherConfig, chat: LLMClient, domain: str, folder: Path) -> None:
    rng, efforts = seeds.stream(bench.seed, "teacher", domain), itertools.cycle(bench.efforts)
    tasks = itertools.islice(bench.domains[domain].source.draw(rng, "train"), config.episodes)
    tried = [
        bench.rollout((domain, next(efforts)), task, bench.rotation.draw(rng), group, rng.getrandbits(63))
        for group, task in enumerate(tasks)
    ]
    tried = RolloutCache(folder, _AT_ONCE).play(tried, functools.partial(_play, bench, config, chat))
    kept = list(filter(passed, tried))
    counts = {"tried": len(tried), "kept": len(kept), "too_long": sum(map(over_budget, tried))}
    counts["unanswered_or_crashed"] = sum(rollout.crashed for rollout in tried)
    counts["lost"] = sum(rollout.lost for rollout in tried)
    _log.log(logging.INFO if kept else logging.WARNING, "The teacher's %s episodes: %s", domain, json.dumps(counts))
    write_lines(folder / _FILE, (rollout.to_dict() for rollout in kept))
    write_lines(folder / SAMPLES, (record(rollout, bench.renderer) for rollout in (kept or scored(tried))[:_SAMPLES]))


def read_episodes(folder: Path) -> list[list[Segment]]:
    return [rollout.segments for rollout in read_rollouts(folder / _FILE)]


def _play(bench: Workbench, config: TeacherConfig, chat: LLMClient, rollouts: Sequence[Rollout]) -> list[Rollout]:
    renderer = Transcriber(bench.renderer)
    with contextlib.ExitStack() as stack:
        episodes = []
        for rollout in rollouts:
            episodes.append(Episode(rollout, bench.domains[rollout.domain].source.families[rollout.task.env], renderer))
            # An outage leaves no sandbox open, and nothing of this batch is saved.
            stack.callback(episodes[-1].close)
        _converse(config, chat, renderer, episodes)
    bench.pool.review([rollout for rollout in rollouts if rollout.crash != _UNANSWERED])
    if all(rollout.stop is Stop.CRASHED for rollout in rollouts):
        raise RunError(f"the teacher finished no episode of a batch: {rollouts[0].crash}")
    return list(rollouts)


def _converse(config: TeacherConfig, chat: LLMClient, renderer: Transcriber, episodes: Sequence[Episode]) -> None:
    while live := [episode for episode in episodes if episode.rollout.stop is None]:
        interrupts.check()
        asks = [
            ChatRequest(
                *renderer.conversation(e.segment), config.max_tokens, config.temperature, e.request(0).seed, whole=True
            )
            for e in live
        ]
        for episode, reply in zip(live, chat.answer(asks), strict=True):
            if reply is None:
                episode.rollout.fail(_UNANSWERED)
            else:
                given, trained = renderer.shown_turn(reply)
                episode.segment.add(given)
                _say(episode, trained)


def _say(episode: Episode, tokens: list[int]) -> None:
    """As an engine would, so that the student's limits hold. The teacher's probabilities are not the student's."""
    while tokens and episode.rollout.stop is None:
        room = episode.request(0).max_tokens
        part, tokens = tokens[:room], tokens[room:]
        episode.accept(Completion(0, part, [0.0] * len(part), [0] * len(part)))
