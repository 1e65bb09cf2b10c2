"""The cold start: imitation of verified demonstrations, and of the user's own conversations."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ninefold.core import seeds
from ninefold.core.cursor import Cursor
from ninefold.core.errors import InputError
from ninefold.core.settings import known, setting
from ninefold.harnesses.conversations import Conversation
from ninefold.harnesses.demonstrations import Demonstrator, draw_demonstration_specs
from ninefold.harnesses.tokens.segments import Segment
from ninefold.rl.algorithms.losses import imitation_loss
from ninefold.rl.algorithms.workbench import Workbench
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Weights
from ninefold.rl.training.learners.base import Loss
from ninefold.rl.training.loop import TrainBatch
from ninefold.rl.training.optim.optimizers import OptimConfig

T = TypeVar("T")


@dataclass
class SftConfig:
    steps: int | None = setting(500, least=1)
    file_batch: int = setting(8, least=1)
    """Conversations from `data.sft` in each step."""
    optim: OptimConfig = field(default_factory=OptimConfig)


class Stream:
    """`count` episodes a step. Only `draws` is random, so that going back to a place in it writes no episode."""

    def __init__(
        self, draws: Iterator[Any], count: int, write: Callable[[Iterator[Any]], Iterator[list[Segment]]] = iter
    ) -> None:
        self.cursor, self.count = Cursor(draws), count
        self.episodes = write(self.cursor)


class SFT:
    def __init__(self, streams: Sequence[Stream]) -> None:
        self.loss: Loss = imitation_loss
        self._streams = streams

    def collect(self, step: int) -> list[TrainingSample]:
        episodes = [episode for stream in self._streams for episode in itertools.islice(stream.episodes, stream.count)]
        if not episodes:
            raise InputError("data.sft: with no file, solution or teacher's episode, the cold start has nothing")
        return [TrainingSample(segment.tokens, segment.sampled) for episode in episodes for segment in episode]

    def weigh(self, batch: list[TrainingSample]) -> TrainBatch:
        return TrainBatch(batch)

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": [stream.cursor.position for stream in self._streams]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stream, position in zip(self._streams, state["drawn"], strict=True):
            stream.cursor.seek(position)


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
    context: int | None = None,
) -> None:
    """`taught` has a teacher's episodes for each domain, and how many of them a step takes.

    Demonstrations are written for a window of `context` tokens, which by default is the bench's.
    """
    efforts, rng = list(bench.efforts.values()), seeds.stream(bench.seed, "sft")
    talks = ((talk, bench.rotation.draw(rng), rng.choice(efforts)) for talk in epochs(conversations, rng))
    streams = [Stream(talks, config.file_batch, lambda drawn: ([t.segment(h, bench.renderer, e)] for t, h, e in drawn))]
    for name, domain in bench.domains.items():
        briefs = draw_demonstration_specs(
            domain.sft_source, bench.rotation, efforts, seeds.stream(bench.seed, "sft", name)
        )
        write = functools.partial(Demonstrator(bench.renderer, context or bench.max_context).stream, domain.sft_source)
        streams.append(Stream(briefs, domain.config.sft_batch, write))
    for number, (episodes, count) in enumerate(taught):
        streams.append(Stream(epochs(episodes, seeds.stream(bench.seed, "taught", number)), count))
    learner = bench.learner(start, config.optim, known(config.steps))
    bench.train("sft", learner, SFT(streams), bench.cells, folder)
