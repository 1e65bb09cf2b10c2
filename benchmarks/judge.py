"""Whether a judge prefers a sound text to a corrupted copy. Each pair is shown in both orders."""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable

from ninefold.envs.agents.writing import Writing
from ninefold.rl.algorithms.judging.judge import Judge, JudgeConfig
from ninefold.rl.algorithms.judging.tournament import match
from ninefold.rl.inference.clients.connect import connect

CORRUPTIONS: dict[str, Callable[[list[str], random.Random], list[str]]] = {
    "shuffled": lambda words, rng: rng.sample(words, len(words)),
    "cut short": lambda words, rng: words[: len(words) // 4],
    "misspelt": lambda words, rng: ["".join(rng.sample(w, len(w))) if rng.random() < 0.5 else w for w in words],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.judge", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--url")
    parser.add_argument("--pairs", type=int, default=10, help="for each kind of corruption")
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    config = JudgeConfig(arguments.model, arguments.url, max_tokens=arguments.max_tokens)
    judge, rng, figures = Judge(connect(config, "--"), config), random.Random(0), {}
    for name, corrupt in CORRUPTIONS.items():
        tasks = [Writing().generate(rng, 3) for _ in range(arguments.pairs)]
        pairs = [(t.prompt, t.data["reference"], " ".join(corrupt(t.data["reference"].split(), rng))) for t in tasks]
        scores = judge.score([(task, texts) for task, good, bad in pairs for texts in ((good, bad), (bad, good))])
        counts = Counter({"verdicts": len(scores), "readable": len(scores) - scores.count(None)})
        counts["first_scored_higher"] = sum(first > second for first, second in filter(None, scores))
        counts["second_scored_higher"] = sum(first < second for first, second in filter(None, scores))
        for forward, backward in zip(scores[::2], scores[1::2], strict=True):
            if forward and backward:
                share = match(forward, backward)
                counts["tied" if share == 0.5 else "sound_won" if share > 0.5 else "corrupted_won"] += 1
        figures[name] = counts
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
