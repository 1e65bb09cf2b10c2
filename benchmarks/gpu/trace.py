"""Benchmark G: the real engine and learner at real sizes, on the meta device, which has shapes and no values."""

import math
from collections.abc import Callable
from typing import Any

from benchmarks.gpu import models
from benchmarks.gpu.counting import Work
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.policy import Policy, PolicySpec, meta_model, saved_tensors
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig

Output = tuple[str, tuple[int, ...]]
"""An op, and the shape of one of its outputs."""
MODELS = {"dense": "Qwen3-4B", "moe": "Qwen3-30B-A3B"}
DECODING_CONTEXT = 2048
LONG_CONTEXT = 32768
_QUADRATIC_GROWTH = 3
"""When the context doubles, a linear tensor grows two times and a quadratic one four."""


def figures() -> dict[str, float]:
    """Return the launches and syncs of a decoding step, and the sizes of the tensors of a long context."""
    found: dict[str, float] = {}
    for label, name in MODELS.items():
        config = models.model_config(name)
        step = decoding_step(config)
        found[f"{label}_decode_launches"] = step.launches.total()
        found[f"{label}_decode_matmuls"] = step.launches["mm"]
        found[f"{label}_decode_syncs"] = step.syncs.total()
        for part, trace in (("prefill", prefill), ("learner", learning)):
            work, largest, quadratic = growth(trace, config, LONG_CONTEXT)
            found[f"{label}_{part}_launches"] = work.launches.total()
            found[f"{label}_{part}_largest_growing"] = largest
            found[f"{label}_{part}_largest_quadratic"] = quadratic
    return found


def decoding_step(config: Any, shared_tokens: int = 0) -> Work:
    """Count one whole `step` of the engine, with QAT, and with routing replay if there are experts.

    The rollouts' contexts have their first `shared_tokens` in common, which shortens only the prefill.
    """
    prefix = models.random_tokens(config, shared_tokens, seed=-1)
    own_tokens = DECODING_CONTEXT - shared_tokens
    contexts = [prefix + models.random_tokens(config, own_tokens, seed) for seed in range(models.ROLLOUTS)]
    with Work():
        engine = models.decoding_engine(_policy(config), contexts, record_routes=hasattr(config, "num_experts"))
        # The first decoding step makes the buffers that later ones reuse.
        engine.step()
    with Work() as work:
        engine.step()
    return work


def prefill(config: Any, context: int) -> Work:
    """Count the engine's work on one prompt, up to its first token."""
    policy = _policy(config)
    with Work() as work:
        models.decoding_engine(policy, [models.random_tokens(config, context, seed=0)])
    return work


def learning(config: Any, context: int) -> Work:
    """Count the forward and backward passes of one sequence, with QAT and activation checkpointing."""
    learner = LocalLearner(_policy(config), saved_tensors(meta_model(config).requires_grad_(False)), OptimConfig(), 1)
    with Work() as work:
        learner.backward(models.random_samples(config, 1, context), sft_loss)
    return work


def growth(trace: Callable[[Any, int], Work], config: Any, context: int) -> tuple[Work, int, int]:
    """Trace at a context and at half of it. Return the work at the whole one, and the elements in two of its tensors.

    Those are the largest that the shorter trace lacks, and the largest that it has no linear match for, or 0.
    """
    work = trace(config, context)
    short = set(trace(config, context // 2).outputs)
    sizes = {(op, shape): math.prod(shape) for op, shape in set(work.outputs) - short}
    quadratic = [size for output, size in sizes.items() if not any(_grew_linearly(each, output) for each in short)]
    return work, max(sizes.values(), default=0), max(quadratic, default=0)


def _grew_linearly(before: Output, after: Output) -> bool:
    """Whether two outputs are of one op, and differ in just one axis, by less than a quadratic tensor's would."""
    if before[0] != after[0] or len(before[1]) != len(after[1]):
        return False
    changed = [(old, new) for old, new in zip(before[1], after[1], strict=True) if old != new]
    return len(changed) == 1 and changed[0][1] < _QUADRATIC_GROWTH * changed[0][0]


def _policy(config: Any) -> Policy:
    return Policy(
        PolicySpec(config, config.vocab_size, True, "bf16", "meta", models.MICRO_BATCH_TOKENS, recompute=True)
    )
