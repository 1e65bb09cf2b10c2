"""Does a model gather facts from windows longer than any that it was trained on? `k3_mini`, beside a RoPE model.

Both are pretrained on generated windows of at most 1,024 tokens, each by the schedule that suits it.
"""

import argparse
import copy
import functools
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.studies.findings import Table
from benchmarks.study import RESULTS, save_compact
from ninefold.core import seeds
from ninefold.core.settings import not_none
from ninefold.envs.general import gathering
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.scratch_tokenizer import train_tokenizer
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.algorithms.pretraining import HOPS, PretrainConfig, PretrainingData, gathering_lines, gathering_window
from ninefold.rl.models.hardware import keep_freed_memory
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec, Weights
from ninefold.rl.models.scratch import ScratchConfig, from_scratch
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig

RESULTS_FILE = "long_context.json"
LENGTHS = (1024, 4096, 16384)
_TRAINED_LENGTH = LENGTHS[0]
_VOCABULARY = 800
"""Enough for every name to be one token."""
_SHARED = ScratchConfig(width=64, layers=4, embedding_scale=3, output_scale=0.3)
_K3_SIZES = {"attention_latent": 64, "shared_key_width": 64, "expert_latent": 32, "dense_width": 64}
SIZES = {
    "k3_mini": replace(_SHARED, heads=1, head_width=64, expert_width=32, **_K3_SIZES),
    # Wider experts make up most of the difference in parameters.
    "tiny_moe": replace(_SHARED, heads=4, head_width=16, expert_width=40),
}
ROPE_THETA = 1e6
_OPTIM = OptimConfig(lr=6e-3, momentum=0.9, weight_decay=0.05, warmup_steps=20, decay_share=0.25)
_PRETRAIN = PretrainConfig(steps=3000, batch_tokens=2048, gathering=1, optim=_OPTIM)
PRETRAIN = {
    "k3_mini": replace(
        _PRETRAIN, contexts=[96, 256, 1024], shares=[3, 4, 3], optim=replace(_OPTIM, lr=1e-2, weight_decay=0.1)
    ),
    # It finds no fact at all unless it starts on windows of a single chain.
    "tiny_moe": replace(_PRETRAIN, contexts=[48, 96, 256, 1024], shares=[13, 6, 6, 5]),
}


def questions(renderer: Renderer, length: int, count: int, seed: int) -> list[TrainingSample]:
    """Return unseen windows with one question each. The scored tokens are the mentors that its working names."""
    samples = []
    for index in range(count):
        tokens = gathering_window(seeds.stream(seed, "held out", length, index), renderer, length, questions=1).tokens
        names = [place for place, token in enumerate(tokens) if renderer.text([token]) in gathering.NAMES]
        mentors = names[1 - 2 * HOPS :: 2]
        chain = not_none(gathering.follow(renderer.text(tokens)))
        if [renderer.text([tokens[place]]) for place in mentors] != chain[1:]:
            raise RuntimeError("a name is not one token")
        samples.append(TrainingSample(tokens, mentors))
    return samples


def accuracy(spec: PolicySpec, weights: Weights, samples: list[TrainingSample]) -> dict[str, float]:
    """Return how often the likeliest token is the right mentor: at one hop, and at all of a question's."""
    policy = Policy(spec)
    policy.load(weights)
    right = []
    for sample, scores in zip(samples, policy.scores(samples, 1.0, top_k=1), strict=True):
        right.append(scores.top_ids[:, 0] == torch.tensor(sample.tokens)[sample.trained])
    return {"hop": float(torch.cat(right).double().mean()), "question": fmean(bool(hops.all()) for hops in right)}


def with_yarn(spec: PolicySpec, length: int) -> PolicySpec:
    """Stretch RoPE to a longer context, as YaRN does with no further training."""
    config = copy.deepcopy(spec.config)
    config.max_position_embeddings = length
    stretch = {"factor": length / _TRAINED_LENGTH, "original_max_position_embeddings": _TRAINED_LENGTH}
    config.rope_parameters |= {"rope_type": "yarn", **stretch}
    return replace(spec, config=config)


def run(model: str, seed: int, count: int) -> list[dict[str, Any]]:
    """Train one model, and return its rows of results."""
    keep_freed_memory()
    pretrain = PRETRAIN[model]
    tokenizer = train_tokenizer([], gathering.NAMES, _VOCABULARY, gathering_lines())
    base = from_scratch(model, SIZES[model], tokenizer, max(LENGTHS), seed)
    if model == "tiny_moe":
        base.config.rope_parameters["rope_theta"] = ROPE_THETA
    spec = PolicySpec(base.config, base.renderer.vocabulary_size, False, "fp32", micro_batch_tokens=4096)
    learner = LocalLearner(Policy(spec), base.load(), pretrain.optim, pretrain.steps)
    data = PretrainingData(pretrain, "", base.renderer, seed)
    start = time.monotonic()
    for step in range(pretrain.steps):
        loss = learner.step(data.take(step), sft_loss)["loss"]
        if step % 100 == 99:
            print(f"{model}, step {step + 1}: loss {loss:.3f} after {time.monotonic() - start:.0f} s", flush=True)
    weights = learner.masters
    rows = []
    for length in LENGTHS:
        samples = questions(base.renderer, length, count, seed)
        specs = {model: spec}
        if model == "tiny_moe":
            specs["tiny_moe with YaRN"] = with_yarn(spec, length)
        for name, own in specs.items():
            row = {"model": name, "parameters": sum(map(torch.numel, weights.values())), "length": length}
            rows.append(row | {"tokens": fmean(len(each.tokens) for each in samples)} | accuracy(own, weights, samples))
            print(json.dumps(rows[-1]), flush=True)
    return rows


def scores_table(results: dict[str, Any]) -> Table:
    """Tabulate the share of questions answered, with the share of single hops in brackets."""
    table = [["Model", "Parameters", *(f"{length:,} tokens" for length in LENGTHS)]]
    for model in dict.fromkeys(row["model"] for row in results["rows"]):
        rows = [row for row in results["rows"] if row["model"] == model]
        scores = [f"{row['question']:.2f} ({row['hop']:.2f})" for row in rows]
        table.append([f"`{model}`".replace(" with YaRN`", "` with YaRN"), f"{rows[0]['parameters']:,}", *scores])
    return table


def main() -> None:
    """Train and test both models, and keep the results."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_context", description=__doc__)
    parser.add_argument("--seed", type=int, default=701)
    parser.add_argument("--questions", type=int, default=50, help="at each length")
    parser.add_argument("--results", type=Path, default=RESULTS / RESULTS_FILE)
    options = parser.parse_args()
    one_model = functools.partial(run, seed=options.seed, count=options.questions)
    # So small a model cannot fill two cores, so each has one.
    with ProcessPoolExecutor(len(SIZES), multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        rows = [row for own in pool.map(one_model, SIZES) for row in own]
    save_compact(json.dumps({"seed": options.seed, "questions": options.questions, "rows": rows}), options.results)


if __name__ == "__main__":
    main()
