"""The cold start: imitation of verified demonstrations, and of the user's own conversations."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ninefold import seeds
from ninefold.harnesses.conversations import Conversation
from ninefold.harnesses.demonstrations import demonstrations
from ninefold.harnesses.messages import Transcript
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
    """Each step takes a set number of rows from each stream."""

    def __init__(self, streams: Sequence[tuple[Iterator[Row], int]]) -> None:
        self.loss: Loss = imitation_loss
        self._streams = streams

    def collect(self, step: int) -> list[Row]:
        return [row for stream, count in self._streams for row in itertools.islice(stream, count)]

    def weigh(self, batch: list[Row]) -> Lesson:
        return Lesson(batch)


def epochs(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    while items:
        yield from rng.sample(items, len(items))


def run_sft(
    bench: Workbench, config: SftConfig, start: Weights, conversations: Sequence[Conversation], folder: Path
) -> None:
    def rows(transcripts: Iterator[Transcript]) -> Iterator[Row]:
        return (Row(tokens, trained) for tokens, trained in map(bench.codec.transcript, transcripts))

    efforts, rng = list(bench.efforts.values()), seeds.stream(bench.seed, "sft")
    from_file = (talk.transcript(bench.rotation.draw(rng), rng.choice(efforts)) for talk in epochs(conversations, rng))
    streams = [(rows(from_file), config.file_batch)]
    for name, domain in bench.domains.items():
        shown = demonstrations(domain.sft_source, bench.rotation, efforts, seeds.stream(bench.seed, "sft", name))
        streams.append((rows(shown), domain.config.sft_batch))
    bench.train(
        "sft", Learner(bench.policy, start, config.optim, config.steps), Imitation(streams), bench.cells, folder
    )
