"""TRL's GRPOTrainer, with a static cache and no gradient checkpointing. docs/performance.md lists other settings."""

import itertools
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.step import workloads
from benchmarks.step.workloads import Workload
from ninefold.rl.models.hardware import has_fast_bf16, keep_freed_memory


def run(
    workload: Workload,
    steps: int,
    micro_batch: int = 4,
    attention: str = "sdpa",
    weights: str = "float32",
    keep_memory: bool = True,
    **more: Any,
) -> list[dict[str, float]]:
    """Train for some steps, and return the seconds and sampled tokens of each. `more` goes to GRPOConfig."""
    if keep_memory:
        keep_freed_memory()
    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)
    texts = workloads.prompts(tokenizer, workload, steps * workload.prompts)
    sampled_tokens: list[int] = []
    step_ends: list[float] = []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        sampled_tokens.append(sum(map(len, completion_ids)))
        return [workloads.reward(str(tokenizer.decode(ids))) for ids in completion_ids]

    class StepTimer(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "model_init_kwargs": {"dtype": weights, "attn_implementation": attention},
            "use_cpu": not torch.cuda.is_available(),
            "bf16": torch.cuda.is_available() or has_fast_bf16("cpu"),
            "gradient_checkpointing": False,
            "optim": "adamw_torch_fused",
            "learning_rate": workloads.LEARNING_RATE,
            "beta": 0.0,
            "num_generations": workload.samples,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": workload.prompts * workload.samples // micro_batch,
            "max_completion_length": workload.turn_tokens,
            "generation_kwargs": {"min_new_tokens": workload.turn_tokens},
            "cache_implementation": "static",
            "max_steps": steps,
            "save_strategy": "no",
            "report_to": "none",
        }
        GRPOTrainer(
            workloads.MODEL,
            reward,
            GRPOConfig(folder, **settings | more),
            Dataset.from_list([{"prompt": workloads.messages(text)} for text in texts]),
            callbacks=[StepTimer()],
        ).train()
    seconds = [end - start for start, end in itertools.pairwise(step_ends)]
    return [{"seconds": step, "tokens": tokens} for step, tokens in zip(seconds, sampled_tokens, strict=True)]
