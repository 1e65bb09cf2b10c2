"""The baseline of a whole RL step: transformers' `generate`, and policy gradient through peft."""

from typing import Any

import peft
import torch
from torch import Tensor, nn

from benchmarks.step import workloads
from benchmarks.step.workloads import Workload
from ninefold.rl.models.lora import LoraConfig


class PlainTrainer:
    """Trains an adapter with the same micro-batches, optimiser and activation checkpointing as Ninefold is given."""

    def __init__(self, model: Any, lora: LoraConfig, workload: Workload) -> None:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        settings = peft.LoraConfig(r=lora.rank, lora_alpha=int(lora.alpha), target_modules="all-linear")
        # peft would otherwise run the adapters, and so copy their inputs, in fp32.
        self._model: Any = peft.get_peft_model(model, settings, autocast_adapter_dtype=False)
        self._trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, workloads.LEARNING_RATE, fused=True)
        self._workload = workload

    @torch.no_grad()
    def sample(self, prompts: Tensor, new_tokens: int) -> Tensor:
        """Continue each of the prompts [rollouts, tokens] by exactly `new_tokens`, with the adapter merged."""
        self._model.eval().merge_adapter()
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}
        sequences: Tensor = self._model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options)
        self._model.unmerge_adapter()
        return sequences

    def learn(self, sequences: Tensor) -> None:
        """Take one step on what `sample` returned."""
        self._model.train()
        replies = sequences[:, self._workload.prompt_tokens :]
        rewards = torch.tensor([workloads.reward(str(reply)) for reply in replies.tolist()], device=sequences.device)
        groups = rewards.view(-1, self._workload.samples)
        advantages = (groups - groups.mean(1, keepdim=True)).flatten()
        rows = max(1, self._workload.micro_batch_tokens // sequences.shape[1])
        for tokens, targets, own in zip(
            sequences.split(rows), replies.split(rows), advantages.split(rows), strict=True
        ):
            logits = self._model(input_ids=tokens[:, :-1], use_cache=False, logits_to_keep=targets.shape[1]).logits
            losses = nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
            (losses.view_as(targets) * own[:, None]).sum().div(replies.numel()).backward()
        nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
