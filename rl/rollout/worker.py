"""What runs inside a rollout actor. It owns nothing durable: rollouts come in and go out as data."""

import itertools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ninefold.envs.types import Family
from ninefold.harnesses.codec import Codec
from ninefold.rl.policy.hardware import keep_freed_memory
from ninefold.rl.policy.model import Policy, PolicySpec
from ninefold.rl.rollout.engine import Engine, TorchEngine
from ninefold.rl.rollout.episode import Episode
from ninefold.rl.rollout.types import Rollout


def play(
    rollouts: Sequence[Rollout],
    engine: Engine,
    families: Mapping[str, Family],
    codec: Codec,
    pause_after: int | None = None,
) -> None:
    """Advance the rollouts in place, to their end or for `pause_after` engine steps."""
    episodes = [Episode(rollout, families[rollout.task.env], codec) for rollout in rollouts if rollout.stop is None]
    ready, running = list(range(len(episodes))), 0
    for step in itertools.count():
        for id in ready:
            if episodes[id].rollout.stop is None:
                engine.submit(episodes[id].request(id))
                running += 1
        if not running or step == pause_after:
            break
        completions = engine.step()
        for completion in completions:
            episodes[completion.id].accept(completion)
        ready, running = [completion.id for completion in completions], running - len(completions)
    for completion in engine.abort():
        episodes[completion.id].accept(completion)
    for episode in episodes:
        episode.close()


class Worker:
    def __init__(self, codec: Codec, families: Mapping[str, Family], threads: int) -> None:
        torch.set_num_threads(threads)
        keep_freed_memory()
        self._codec, self._families = codec, families
        self._policy: Policy | None = None

    def load(self, spec: PolicySpec | None, weights: NDArray[np.uint8], version: int) -> None:
        """`spec` is sent only when it changes."""
        self._policy = Policy(spec) if spec else self._policy
        assert self._policy is not None
        # Ray's shared memory is read-only, which torch warns of although it only reads.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self._policy.load_bytes(torch.from_numpy(weights), version)

    def run(self, rollouts: list[Rollout]) -> list[Rollout]:
        assert self._policy is not None
        play(rollouts, TorchEngine(self._policy, self._codec.stop_ids), self._families, self._codec)
        return rollouts
