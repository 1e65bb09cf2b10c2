"""Seconds and memory that the harness takes for a scripted episode, at several lengths and with no model."""

import time
import tracemalloc

from ninefold.core import seeds
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import ContextPolicy, Harness
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.inference.engine import Completion
from ninefold.rl.rollout.episode import Episode
from ninefold.rl.rollout.types import Rollout, TokenLimits

SETTINGS = {"keep all": (ContextPolicy(), 10**7), "clear and compact": (ContextPolicy(0.5, "head_summary_tail"), 4096)}


def play(calls: int, context: ContextPolicy, window: int) -> None:
    renderer, family = byte_renderer(), FAMILIES["relay"]
    task, harness = family.generate(seeds.stream("long"), 1), Harness("long", "", context=context)
    rollout = Rollout(task, harness, "", "", "", TokenLimits(10**9, window), 0, 0)
    call, summary = FORMATS[harness.format].render([Call("status", {"person": "ada"})]), ("Nothing yet.",)
    episode, state = Episode(rollout, family, renderer), rollout.state
    while state.turns - state.compactions < calls:
        tokens = renderer.turn(summary if state.agents[-1].summarizing else call)
        episode.request(0)
        episode.accept(Completion(0, tokens, [0.0] * len(tokens), [0] * len(tokens)))
    if rollout.stop or state.malformed_calls:
        raise RuntimeError(f"the episode went wrong: {rollout.stop} {rollout.crash}")


def main() -> None:
    for name, settings in SETTINGS.items():
        play(100, *settings)
        for calls in (500, 2000, 8000):
            start = time.perf_counter()
            play(calls, *settings)
            seconds = time.perf_counter() - start
            tracemalloc.start()
            play(calls, *settings)
            print(f"{name:18}{calls:6} calls{seconds:7.2f} s{tracemalloc.get_traced_memory()[1] / 1e6:7.1f} MB")
            tracemalloc.stop()


if __name__ == "__main__":
    main()
