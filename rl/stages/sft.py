"""The cold start: imitation of verified demonstrations, and of the user's own conversations."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ninefold import seeds
from ninefold.errors import InputError
from ninefold.harnesses.conversations import Conversation
from ninefold.harnesses.demonstrations import Demonstrator
from ninefold.harnesses.tokens.segments import Segment
from ninefold.rl.learner.learner import Learner
from ninefold.rl.learner.losses import Loss, imitation_loss
from ninefold.rl.learner.optim import OptimConfig
from ninefold.rl.loop import Lesson
from ninefold.rl.policy.model import Weights
from ninefold.rl.policy.packing import Row
from ninefold.rl.stages.workbench import Workbench
from ninefold.settings import setting

T = TypeVar("T")


@dataclass
class SftConfig:
    steps: int = setting(500, least=1)
    file_batch: int = setting(8, least=1)
    """Conversations from `data.sft` in each step."""
    optim: OptimConfig = field(default_factory=OptimConfig)


class Imitation:
    """Each step takes a set number of episodes from each stream."""

    def __init__(self, streams: Sequence[tuple[Iterator[list[Segment]], int]]) -> None:
        self.loss: Loss = imitation_loss
        self._streams = streams

    def collect(self, step: int) -> list[Row]:
        episodes = [episode for stream, count in self._streams for episode in itertools.islice(stream, count)]
        if not episodes:
            raise InputError("data.sft: with no file, solution or teacher's episode, the cold start has nothing")
        return [Row(segment.tokens, segment.sampled) for episode in episodes for segment in episode]

    def weigh(self, batch: list[Row]) -> Lesson:
        return Lesson(batch)


def epochs(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    while items:
        yield from rng.sample(items, len(items))


def run_sft(
    bench: Workbench,
    config: SftConfig,
    start: Weights,
    conversations: Sequence[Conversation],
    taught: Sequence[tuple[list[list[Segment]], int]],
    folder: Path,
) -> None:
    """`taught` has a teacher's episodes for each domain, and how many of them a step takes."""
    efforts, rng = list(bench.efforts.values()), seeds.stream(bench.seed, "sft")
    talks, demonstrator = epochs(conversations, rng), Demonstrator(bench.codec, bench.max_context)
    from_file = ([talk.segment(bench.rotation.draw(rng), bench.codec, rng.choice(efforts))] for talk in talks)
    streams: list[tuple[Iterator[list[Segment]], int]] = [(from_file, config.file_batch)]
    for name, domain in bench.domains.items():
        shown = demonstrator.stream(domain.sft_source, bench.rotation, efforts, seeds.stream(bench.seed, "sft", name))
        streams.append((shown, domain.config.sft_batch))
    streams += [(epochs(episodes, rng), count) for episodes, count in taught]
    bench.train(
        "sft", Learner(bench.policy, start, config.optim, config.steps), Imitation(streams), bench.cells, folder
    )
