"""Supervised fine-tuning, and the cold start's data: verified demonstrations, and the user's own conversations."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ninefold.core import seeds
from ninefold.core.cursor import Cursor, epochs
from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.harnesses.conversations import Conversation
from ninefold.harnesses.demonstrations import Demonstrator, Draft, draw_demonstration_specs
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.algorithms.snapshots import SnapshotConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.rollout.prompts import PromptBuilder
from ninefold.rl.training.algorithm import DataSource, TrainBatch
from ninefold.rl.training.learners.base import Loss
from ninefold.rl.training.optim.optimizers import OptimConfig

Segments = list[Segment]
"""One episode's tokens."""
_DRAFTS_FOR_EACH_EPISODE = 2
"""How far the actors write ahead. Some drafts fail, and the driver makes up any shortfall."""
_DRAFTS_BETWEEN_REPEATS = 512


@dataclass
class SftConfig:
    """The cold start: supervised fine-tuning before RL."""

    steps: int | None = setting(500, at_least=1)
    """Optimiser steps. With null, it follows the size of the data."""
    file_batch: int = setting(8, at_least=1)
    """Conversations from `data.sft` in each step."""
    repeats: int = setting(1, at_least=1)
    """How many times each scripted demonstration is trained on. A tiny model reads one faster than it is written."""
    optim: OptimConfig = field(default_factory=OptimConfig)
    snapshots: SnapshotConfig = field(default_factory=SnapshotConfig)


class SFT:
    """The algorithm of the cold start, the warm-up and pretraining: cross-entropy on the given samples."""

    def __init__(self) -> None:
        self.loss: Loss = sft_loss

    def build_batch(self, samples: list[TrainingSample], step: int) -> TrainBatch:
        return TrainBatch(samples)


class EpisodeStream:
    """An endless stream of episodes to imitate, of which each step takes `per_step`."""

    def __init__(
        self, draws: Iterator[Any], per_step: int, render: Callable[[Iterator[Any]], Iterator[Segments]] = iter
    ) -> None:
        """`render` turns `draws` into episodes. Only `draws` is random, so resuming renders no episode again."""
        self.per_step = per_step
        self.first_step = 0
        self.cursor = Cursor(draws)
        self.episodes = render(self.cursor)


class SftData(DataSource[TrainingSample]):
    """The data source of SFT. Each step has some episodes from every stream."""

    def __init__(self, streams: Sequence[EpisodeStream]) -> None:
        self._streams = streams

    def take(self, step: int) -> list[TrainingSample]:
        begun = [stream for stream in self._streams if stream.first_step <= step]
        # A stream waits only while another has something to show.
        episodes = _one_step_of(begun) or _one_step_of(self._streams)
        if not episodes:
            raise InputError("data.sft: with no file, solution or teacher's episode, the cold start has nothing")
        return [TrainingSample(segment.tokens, segment.sampled) for episode in episodes for segment in episode]

    def describe(self, taken: Sequence[TrainingSample]) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": [stream.cursor.position for stream in self._streams]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stream, position in zip(self._streams, state["drawn"], strict=True):
            stream.cursor.seek(position)


def _one_step_of(streams: Sequence[EpisodeStream]) -> list[Segments]:
    return [episode for stream in streams for episode in itertools.islice(stream.episodes, stream.per_step)]


class PrefetchedSftData(SftData):
    """SFT data whose demonstrations the rollout actors write while the learner is at work. The data is the same."""

    def __init__(
        self,
        streams: Sequence[EpisodeStream],
        demonstrations: Sequence[EpisodeStream],
        envs: Collection[str],
        rollouts: RolloutManager,
        context: int,
    ) -> None:
        """`demonstrations` are those of the `streams` that `demonstration_stream` made.

        Only the tasks of `envs` are written ahead, and some of those will never be used.
        """
        super().__init__(streams)
        self._demonstrations = demonstrations
        self._envs = envs
        self._rollouts = rollouts
        self._context = context

    def prefetching(self, step: int) -> contextlib.AbstractContextManager[None]:
        upcoming: list[Draft] = []
        for stream in self._demonstrations:
            upcoming += stream.cursor.peek(_DRAFTS_FOR_EACH_EPISODE * stream.per_step)
        drafts = [draft for draft in upcoming if draft.outcome is None and draft.spec.task.env in self._envs]
        return self._rollouts.demonstrating(drafts, self._context) if drafts else contextlib.nullcontext()


def conversation_stream(
    conversations: Sequence[Conversation], per_step: int, prompts: PromptBuilder, renderer: Renderer
) -> EpisodeStream:
    """Stream the user's conversations, each under a random harness and effort."""
    rng = seeds.stream(prompts.seed, "sft")
    efforts = list(prompts.efforts.values())

    def draws() -> Iterator[tuple[Conversation, Harness, str]]:
        for conversation in epochs(conversations, rng):
            yield conversation, prompts.rotation.draw(rng), rng.choice(efforts)

    def render(drawn: Iterator[tuple[Conversation, Harness, str]]) -> Iterator[Segments]:
        for conversation, harness, effort in drawn:
            yield [conversation.segment(harness, renderer, effort)]

    return EpisodeStream(draws(), per_step, render)


def demonstration_stream(
    name: str, prompts: PromptBuilder, renderer: Renderer, context: int, steps: int, repeats: int = 1
) -> EpisodeStream:
    """Stream a domain's scripted solutions for a stage of so many `steps`, written to fit in `context` tokens."""
    domain = prompts.domains[name]
    rng = seeds.stream(prompts.seed, "sft", name)
    specs = draw_demonstration_specs(domain.sft_source, prompts.rotation, list(prompts.efforts.values()), rng)
    render = functools.partial(Demonstrator(renderer, context).stream, domain.sft_source)
    stream = EpisodeStream(_repeated(map(Draft, specs), repeats), domain.config.sft_batch, render)
    stream.first_step = int(domain.config.sft_delay * steps)
    return stream


def _repeated(drafts: Iterator[Draft], times: int) -> Iterator[Draft]:
    """Yield each draft so many times, far apart. New ones come at an even rate, so the actors always have work."""
    recent: deque[Draft] = deque(maxlen=(times - 1) * _DRAFTS_BETWEEN_REPEATS + 1)
    for draft in drafts:
        recent.appendleft(draft)
        yield from itertools.islice(recent, 0, None, _DRAFTS_BETWEEN_REPEATS)
