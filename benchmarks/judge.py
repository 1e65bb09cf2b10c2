"""Whether a judge prefers a sound text to a corrupted copy. Each pair is shown in both orders."""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ninefold.envs.agents.writing import Writing
from ninefold.rl.algorithms.judging.judge import Judge, JudgeConfig
from ninefold.rl.algorithms.judging.tournament import match
from ninefold.rl.inference.clients.connect import connect

CORRUPTIONS: dict[str, Callable[[list[str], random.Random], list[str]]] = {
    "shuffled": lambda words, rng: rng.sample(words, len(words)),
    "cut short": lambda words, rng: words[: len(words) // 4],
    "misspelt": lambda words, rng: ["".join(rng.sample(w, len(w))) if rng.random() < 0.5 else w for w in words],
}


def count_outcomes(scores: Sequence[Any]) -> Counter[str]:
    """Count the judge's verdicts. They come in twos: with the sound text shown first, and then second."""
    readable = [pair for pair in scores if pair]
    counts = Counter({"verdicts": len(scores), "readable": len(readable)})
    counts["first_scored_higher"] = sum(first > second for first, second in readable)
    counts["second_scored_higher"] = sum(first < second for first, second in readable)
    for forward, backward in zip(scores[::2], scores[1::2], strict=True):
        if not forward or not backward:
            continue
        share = match(forward, backward)
        if share == 0.5:
            counts["tied"] += 1
        elif share > 0.5:
            counts["sound_won"] += 1
        else:
            counts["corrupted_won"] += 1
    return counts


def main() -> None:
    """Print the counts for each kind of corruption."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.judge", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--url")
    parser.add_argument("--pairs", type=int, default=10, help="for each kind of corruption")
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    config = JudgeConfig(arguments.model, arguments.url, max_tokens=arguments.max_tokens)
    judge = Judge(connect(config, "--"), config)
    rng = random.Random(0)
    figures = {}
    for name, corrupt in CORRUPTIONS.items():
        tasks = [Writing().generate(rng, 3) for _ in range(arguments.pairs)]
        comparisons = []
        for task in tasks:
            sound = task.data["reference"]
            corrupted = " ".join(corrupt(sound.split(), rng))
            comparisons += [(task.prompt, (sound, corrupted)), (task.prompt, (corrupted, sound))]
        figures[name] = count_outcomes(judge.score(comparisons))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
