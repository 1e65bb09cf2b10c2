"""Compares the gradients of the named losses with those of TRL's GRPOTrainer, on one batch.

    python -m benchmarks.trl_gradients

TRL samples the batch and works out its own advantages. The weights are then moved, so that some ratios are clipped.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import GRPOConfig, GRPOTrainer

from benchmarks.step.workloads import MODEL
from ninefold.envs.types import Task, Verdict
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.tokens.segments import Segment, TokenKind
from ninefold.rl.algorithms.advantages import advantage_rule
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.algorithms.policy_gradient import PolicyGradient, RlConfig
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.rollout.types import Rollout, Stop, TokenLimits
from ninefold.rl.training.learners.local import LocalBackend
from ninefold.rl.training.optim.optimizers import OptimConfig

_PROMPTS = ["Name a colour.", "Count to three, and then stop.", "Say hello."]
_SAMPLES = 4
_MAX_TOKENS = 12
_CASES: list[tuple[str, LossConfig, dict[str, Any]]] = [
    ("grpo", LossConfig("grpo"), {"loss_type": "dapo"}),
    ("grpo, averaging=sequence", LossConfig("grpo", averaging="sequence"), {"loss_type": "grpo"}),
    ("the same with kl=0.1", LossConfig("grpo", averaging="sequence", kl=0.1), {"loss_type": "grpo", "beta": 0.1}),
    ("dapo", LossConfig("dapo"), {"loss_type": "dapo", "epsilon_high": 0.28}),
    ("dr_grpo", LossConfig("dr_grpo"), {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    ("cispo, clip_high=0.2", LossConfig("cispo", clip_high=0.2), {"loss_type": "cispo", "epsilon_high": 1.2}),
]


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
    return [float(ids[0] % 7) for ids in completion_ids]


def _save_small_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, initializer_range=0.1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _trl_gradient(folder: Path, settings: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return TRL's gradient and its batch, and save the moved weights in `folder`/moved."""
    rollouts = len(_PROMPTS) * _SAMPLES
    sizes = {"num_generations": _SAMPLES, "per_device_train_batch_size": rollouts, "max_completion_length": _MAX_TOKENS}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    # With two iterations, TRL keeps the old log-probabilities.
    options: dict[str, Any] = (
        sizes | plain | {"num_iterations": 2, "model_init_kwargs": {"dtype": "float32"}} | settings
    )
    rows = [{"prompt": prompt} for prompt in _PROMPTS]
    config = GRPOConfig(str(folder / "trl"), **options)
    trainer: Any = GRPOTrainer(str(folder / "start"), _reward, config, Dataset.from_list(rows))
    model = trainer.model.train()
    batch = trainer._generate_and_score_completions([row for row in rows for _ in range(_SAMPLES)])
    # A random model never ends a reply, and the averages differ only if the lengths do.
    for row, mask in enumerate(batch["completion_mask"]):
        mask[3 + row * 5 % 9 :] = 0
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.01 * torch.randn_like(weight)
    model.save_pretrained(folder / "moved")
    trainer.current_gradient_accumulation_steps = 1
    trainer._compute_loss(model, batch).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}, batch


def _rollouts(batch: dict[str, Any]) -> list[Rollout]:
    rollouts = []
    for row, mask in enumerate(batch["completion_mask"].bool()):
        prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
        reply = batch["completion_ids"][row][mask].tolist()
        kinds = [0] * len(prompt) + [int(TokenKind.ANSWER)] * len(reply)
        segment = Segment(prompt + reply, kinds, batch["old_per_token_logps"][row][mask].tolist(), [0] * len(reply))
        limits = TokenLimits(_MAX_TOKENS, 1024)
        rollout = Rollout(Task("", "", "", {}), Harness("", ""), "", "", "", limits, row // _SAMPLES, row)
        rollout.segments = [segment]
        rollout.stop = Stop.FINISHED
        rollout.verdict = Verdict(_reward([reply])[0] or 0.0)
        rollouts.append(rollout)
    return rollouts


def _our_gradient(folder: Path, loss: LossConfig, rollouts: list[Rollout]) -> tuple[dict[str, Tensor], float]:
    """Return the gradient, over several micro-batches, and the share of tokens that were clipped."""
    base = from_pretrained(str(folder / "start"), markers=False)
    spec = PolicySpec(base.config, base.renderer.vocabulary_size, quantize=False, micro_batch_tokens=32)
    learner = LocalBackend(ModelStore(base)).learner(folder / "moved", spec, OptimConfig(), steps=1)
    config = RlConfig(loss=loss)
    objective = Objective(loss, learner, reference=folder / "start")
    advantages = advantage_rule(config.advantage, loss.preset.advantage)
    algorithm = PolicyGradient(config, objective, advantages, {("", ""): [1.0]}, {})
    learner.backward(algorithm.build_batch(rollouts, 0).samples, algorithm.loss)
    gradient = {name: master.grad.clone() for name, master in learner.masters.items() if master.grad is not None}
    return gradient, learner.update()["clip_fraction"]


def main() -> None:
    """Print each case's difference, as a share of the norm of TRL's gradient."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.manual_seed(0)
        _save_small_model(folder / "start")
        for name, loss, settings in _CASES:
            theirs, batch = _trl_gradient(folder, settings)
            ours, clipped = _our_gradient(folder, loss, _rollouts(batch))
            expected = torch.cat([theirs[key].flatten() for key in theirs])
            found = torch.cat([ours[key].flatten() for key in theirs])
            difference = (found - expected).norm() / expected.norm()
            print(f"{name} against {settings}: {difference:.1e}, with {clipped:.0%} of tokens clipped")


if __name__ == "__main__":
    main()
