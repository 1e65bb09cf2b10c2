"""The timed parts of `make gpu-check`. Each runs in a process of its own, and prints a line of JSON as it has figures.

python -m benchmarks.gpu.timed PART cuda|cpu
"""

import functools
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.gpu import delta_rule, models
from benchmarks.step import workloads
from benchmarks.step.workloads import Workload
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.lora import Lora, LoraConfig
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig

Figures = dict[str, Any]
_LORA = LoraConfig(rank=16)
_SEQUENCES_A_STEP = 2
_KERNELS_SHOWN = 12


@dataclass(frozen=True)
class Sizes:
    """What is timed on one kind of device."""

    device: str
    model: str
    decoding_context: int
    learning_context: int
    rl_step: Workload
    cache_megabytes: int
    kda_tokens: int
    kda_heads: int


SIZES = {
    "cuda": Sizes("cuda", "Qwen3-4B", 2048, 16384, Workload(1024, 1024, micro_batch_tokens=8192), 8000, 8192, 32),
    "cpu": Sizes("cpu", "toy", 16, 64, Workload(48, 8, prompts=1, micro_batch_tokens=256), 8, 64, 2),
}


def decode(sizes: Sizes) -> Iterator[Figures]:
    """Time a decoding step of rollouts that share no prefix, with QAT and without."""
    config = models.model_config(sizes.model)
    contexts = [models.random_tokens(config, sizes.decoding_context, seed) for seed in range(models.ROLLOUTS)]
    for label, quantize in (("qat_", True), ("", False)):
        policy = Policy(
            PolicySpec(config, config.vocab_size, quantize, "bf16", sizes.device, models.MICRO_BATCH_TOKENS)
        )
        policy.load(models.random_weights(config, sizes.device))
        engine = models.decoding_engine(policy, contexts)
        yield {f"{label}step_ms": 1e3 * _median_seconds(engine.step, warm_up=5, repeats=20)}
        if sizes.device == "cuda":
            yield {f"{label}syncs": _host_syncs(engine.step)}
        yield {f"{label}profile": _profile(engine.step, sizes.device)}
        del engine, policy


def learn(sizes: Sizes) -> Iterator[Figures]:
    """Time whole steps of the learner on long sequences: LoRA, AdamW, activation checkpointing and no QAT."""
    config = models.model_config(sizes.model)
    base = StartingModel(config, byte_renderer(), lambda: models.random_weights(config, sizes.device))
    spec = PolicySpec(config, config.vocab_size, False, "bf16", sizes.device, sizes.learning_context, recompute=True)
    adapted = Lora(_LORA, base, sizes.model, seed=0).start()
    learner = LocalLearner(Policy(spec), adapted, OptimConfig("adamw", workloads.LEARNING_RATE), steps=5)
    samples = models.random_samples(config, _SEQUENCES_A_STEP, sizes.learning_context)

    def step() -> None:
        if "grad_norm" not in learner.step(samples, sft_loss):
            raise RuntimeError("the loss or its gradient was not finite")

    yield {"first_step_seconds": _median_seconds(step, warm_up=0, repeats=1)}
    yield {"tokens_per_second": len(samples) * sizes.learning_context / _median_seconds(step, warm_up=0, repeats=2)}
    yield {"profile": _profile(step, sizes.device)}


def rl_step(sizes: Sizes) -> Iterator[Figures]:
    """Time the RL stage's own loop with LoRA: a Ray actor that shares the device, the weight sync and the learner."""
    # Here and in the next part, so that the other parts do not spend their time on these imports.
    from benchmarks.step import ninefold_side

    with tempfile.TemporaryDirectory() as folder:
        models.write_model(models.model_config(sizes.model), sizes.device, Path(folder))
        torch.cuda.empty_cache()
        settings: dict[str, Any] = {"model": folder, "device": sizes.device, "precision": "bf16", "lora": _LORA}
        settings |= {"learner": LearnerConfig(recompute=True), "rollout": {"cache_megabytes": sizes.cache_megabytes}}
        first, timed = ninefold_side.run(sizes.rl_step, steps=2, **settings)
    yield {"first_step_seconds": first["seconds"]}
    yield {"seconds": timed["seconds"], "sampling_seconds": timed["seconds/collect"], "tokens": timed["tokens"]}


def plain_rl_step(sizes: Sizes) -> Iterator[Figures]:
    """Time the same step with transformers' `generate`, and a learner on peft."""
    from benchmarks.gpu.plain_step import PlainTrainer

    config = models.model_config(sizes.model)
    workload = sizes.rl_step
    trainer = PlainTrainer(models.transformers_model(config, sizes.device), _LORA, workload)
    texts = [models.random_tokens(config, workload.prompt_tokens, seed) for seed in range(workload.prompts)]
    prompts = torch.tensor(texts, device=sizes.device).repeat_interleave(workload.samples, 0)
    trainer.learn(trainer.sample(prompts, new_tokens=4))

    start = _clock()
    sequences = trainer.sample(prompts, workload.turn_tokens)
    yield {"sampling_seconds": _clock() - start}
    trainer.learn(sequences)
    yield {"seconds": _clock() - start, "tokens": sequences.numel() - prompts.numel()}


def kda(sizes: Sizes) -> Iterator[Figures]:
    """Check and time KDA's recurrence, in flash-linear-attention and FlashKDA if they are installed."""
    timer = functools.partial(_median_seconds, warm_up=0, repeats=3)
    yield from delta_rule.compare(sizes.kda_tokens, sizes.kda_heads, sizes.device, timer)


PARTS = {part.__name__: part for part in (decode, learn, rl_step, plain_rl_step, kda)}


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _median_seconds(work: Callable[[], object], warm_up: int, repeats: int) -> float:
    seconds = []
    for _ in range(warm_up + repeats):
        start = _clock()
        work()
        seconds.append(_clock() - start)
    return median(seconds[warm_up:])


def _host_syncs(work: Callable[[], object]) -> int:
    """Count the times that PyTorch itself says the host waited for the GPU."""
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as caught:
        work()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)


def _profile(work: Callable[[], object], device: str) -> Figures:
    """Return how many kernels ran, their time, and those that took most of it. On a CPU, ops stand in for kernels."""
    kind = device.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profiler:
        work()
        _clock()
    kernels = [event for event in profiler.key_averages() if event.device_type.name == kind]

    def milliseconds(kernel: Any) -> float:
        return (kernel.self_device_time_total or kernel.self_cpu_time_total) / 1e3

    slowest = sorted(kernels, key=milliseconds, reverse=True)[:_KERNELS_SHOWN]
    return {
        "kernels": sum(kernel.count for kernel in kernels),
        "ms": sum(map(milliseconds, kernels)),
        "slowest": [f"{milliseconds(kernel):.2f} ms in {kernel.count} of {kernel.key[:100]}" for kernel in slowest],
    }


if __name__ == "__main__":
    name, device = sys.argv[1:]
    for figures in PARTS[name](SIZES[device]):
        print(json.dumps({"figures": figures}), flush=True)
    if device == "cuda":
        print(json.dumps({"figures": {"peak_gb": torch.cuda.max_memory_allocated() / 1e9}}))
