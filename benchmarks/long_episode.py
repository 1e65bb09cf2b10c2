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


def run_episode(calls: int, context: ContextPolicy, window: int) -> None:
    """Run an episode that repeats one tool call, and writes a summary whenever it is asked to."""
    renderer = byte_renderer()
    family = FAMILIES["relay"]
    task = family.generate(seeds.stream("long"), 1)
    harness = Harness("long", "", context=context)
    rollout = Rollout(task, harness, "", "", "", TokenLimits(10**9, window), 0, 0)
    call = FORMATS[harness.format].render([Call("status", {"person": "ada"})])
    summary = ("Nothing yet.",)
    episode = Episode(rollout, family, renderer)
    state = rollout.state
    while state.turns - state.compactions < calls:
        tokens = renderer.turn(summary if state.agents[-1].summarizing else call)
        episode.request(0)
        episode.accept(Completion(0, tokens, [0.0] * len(tokens), [0] * len(tokens)))
    if rollout.stop or state.malformed_calls:
        raise RuntimeError(f"the episode went wrong: {rollout.stop} {rollout.crash}")


def main() -> None:
    """Print a line for each setting and length. Memory is traced in a second run, since tracing is slow."""
    for name, settings in SETTINGS.items():
        run_episode(100, *settings)  # To warm up.
        for calls in (500, 2000, 8000):
            start = time.perf_counter()
            run_episode(calls, *settings)
            seconds = time.perf_counter() - start
            tracemalloc.start()
            run_episode(calls, *settings)
            _, peak_bytes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            print(f"{name:18}{calls:6} calls{seconds:7.2f} s{peak_bytes / 1e6:7.1f} MB")


if __name__ == "__main__":
    main()
