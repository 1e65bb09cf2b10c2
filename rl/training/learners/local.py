"""The backend that keeps the weights in this process.

What is on the device, in bytes for each of the model's parameters, where the compute dtype takes C:

    always            the working copy, C. With no QAT, no LoRA and fp32 matmuls, a learner's is its masters.
    a learner         the masters, 4. From the first update, AdamW's moments, 8, or Muon's momentum, 4.
    during a step     the gradient, 4, which a CPU keeps between steps. Then one micro-batch's activations,
                      one chunk's logits, and one block's gradient, C for each of its own parameters. In fp32, the
                      fused tier's linear layers add theirs in place.
    with LoRA         masters, moments and gradient for the factors alone. A learner also has the base: 2 if bf16 holds
                      it exactly, and otherwise 4. The host keeps that base too, which on a CPU is the same one.
    teachers          from their first use, C each for `teacher_cache.working_copies` of them. With LoRA, also every
                      teacher's factors.

The host holds a whole model in fp32 while it is read. For a GPU, it also holds a working copy on its way to Ray,
and the masters and moments while a checkpoint is written. A GPU's cached blocks are freed after an update and after
scoring.
"""

import contextlib
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ninefold.core.cluster import Cluster
from ninefold.rl.models.hardware import return_freed_memory
from ninefold.rl.models.lora import Adapted, trained_part
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec, Weights
from ninefold.rl.models.predictions import TokenScores
from ninefold.rl.models.storage.store import ModelSource, ModelStore
from ninefold.rl.rollout.weight_sync import WeightHandle, as_bytes
from ninefold.rl.training.learners.base import Learner, LoadedModel, Loss, Scorer
from ninefold.rl.training.learners.gradients import (
    AdapterGradients,
    FlatMasters,
    encoder_gradient_norm,
    gradient_norm,
    leaves_adding_to,
)
from ninefold.rl.training.learners.scoring import backpropagate, kl_sums, read_sums, token_means, trained_tokens
from ninefold.rl.training.learners.teacher_cache import ModelReader, TeacherCache, working_copies
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.optim.updater import Backward, Updater

_WORTH_COLLECTING = 10_000_000
"""With fewer weights than this, a garbage collection costs more than the memory that it could free."""


class LocalModel(LoadedModel):
    """A `LoadedModel` in this process."""

    def __init__(self, policy: Policy, teachers: TeacherCache[Policy] | None = None) -> None:
        self.policy = policy
        self.spec = policy.spec
        self.version = 0
        self._teachers = teachers

    def publish(self) -> WeightHandle:
        return WeightHandle(self, self.version)

    def share_weights(self, cluster: Cluster) -> Any:
        return cluster.share(as_bytes(self.policy.flat))

    def with_working_copy(self, action: Callable[[Policy], None]) -> None:
        action(self.policy)
        self.policy.free_cached_memory()

    def scores(
        self,
        samples: Sequence[TrainingSample],
        temperature: float = 1.0,
        teacher: Scorer | None = None,
        *,
        top_k: int = 0,
        replay: bool = False,
    ) -> list[TokenScores]:
        policy = self._teacher(teacher) if teacher else self.policy
        scores = policy.scores(samples, temperature, top_k, replay)
        policy.free_cached_memory()
        return scores

    @torch.no_grad()
    def kl(self, samples: Sequence[TrainingSample], teacher: Scorer) -> float:
        total = 0.0
        for batch in self.policy.micro_batches(samples):
            total = sum(kl_sums(self.policy, self._teacher(teacher), batch), total)
        self.policy.free_cached_memory()
        return total / max(1, trained_tokens(samples))

    def _teacher(self, source: Scorer) -> Policy:
        assert self._teachers is not None
        return self._teachers[source]


class LocalLearner(LocalModel, Learner):
    """A `Learner` in this process. The policy is its working copy, which it keeps equal to the master weights."""

    def __init__(
        self,
        policy: Policy,
        weights: Weights,
        config: OptimConfig,
        steps: int,
        temperature: float = 1.0,
        teachers: TeacherCache[Policy] | None = None,
    ) -> None:
        """Start from a copy of `weights`. With LoRA, only the adapter is copied and trained."""
        super().__init__(policy, teachers)
        self.steps = steps
        self._temperature = temperature

        if isinstance(weights, Adapted):
            self._masters = FlatMasters.of_adapter(weights.factors, policy)
            base = {name: weight.to(policy.device) for name, weight in weights.base.items()}
            self.weights: Weights = replace(weights, base=base, factors=self._masters.named)
        else:
            flat = policy.allocate()
            if policy.spec.quantize or policy.dtype != policy.master_dtype:
                flat = torch.empty_like(flat, dtype=policy.master_dtype)
            self._masters = FlatMasters(policy.layout, flat, weights)
            self.weights = self._masters.named
        self.masters = self._masters.named
        self._trained = policy.spec.trained(self.masters)
        self._updater = Updater(config, policy.spec.config, self._trained, steps)
        self._backward: Backward | None = None
        self._load_working_copy()

    def backward(self, samples: Sequence[TrainingSample], loss: Loss) -> None:
        policy = self.policy
        # Dividing by the whole batch's count makes the result the same under any split into micro-batches.
        tokens = trained_tokens(samples)
        self._backward = None
        if not tokens:
            return
        stats = self._updater.new_stats()
        sums = []
        with self._summing_gradients():
            for batch in policy.micro_batches(samples, replay=True):
                batch.stats = stats
                features = policy.network.features(batch)
                sums += backpropagate(policy, batch, features, loss, self._temperature, tokens, self.version)
        metrics = token_means(read_sums(sums), tokens)
        encoder_norm = encoder_gradient_norm(self._trained)
        self._backward = Backward(metrics, gradient_norm(self._masters.gradient), stats, encoder_norm)

    def update(self, same_step: bool = False) -> dict[str, float]:
        metrics = self._updater.step(self._backward, same_step)
        self._backward = None
        if self.policy.device.type != "cpu":
            self._masters.free_gradient()
        if "grad_norm" in metrics:
            self.policy.load(self.weights)
            self.version += 1
        self.policy.free_cached_memory()
        return metrics

    def start_saving(self, folder: Path, masters: bool = True) -> Future[None]:
        return self._updater.start_saving(folder, masters)

    def load_state(self, folder: Path, version: int) -> None:
        self._updater.load(folder)
        self._load_working_copy()
        self.version = version

    def save_model(self, store: ModelStore, folder: Path) -> None:
        store.save(folder, trained_part(self.weights))

    def _load_working_copy(self) -> None:
        self.policy.load(self.weights)
        self.policy.free_cached_memory()

    def _summing_gradients(self) -> contextlib.AbstractContextManager[None]:
        """Zero the gradient. Within what this returns, backward passes add to it."""
        policy = self.policy
        gradient = self._masters.gradient.zero_()
        if isinstance(self.weights, Adapted):
            return policy.running_on(AdapterGradients(policy, self.weights).leaves(policy.blocks))
        return policy.running_on(leaves_adding_to(policy.layout.blocks(gradient), policy.blocks, policy.spec))


class LocalBackend:
    """A `Backend` in this process."""

    def __init__(self, store: ModelStore, resident_teachers: int | None = None) -> None:
        self._store = store
        self._resident_teachers = working_copies(resident_teachers, 1, store.lora is not None)

    def load(self, source: ModelSource, spec: PolicySpec) -> LocalModel:
        policy = _new_policy(spec)
        reader = ModelReader(self._store, policy.device, trains=False)
        policy.load(reader.read(source))
        policy.free_cached_memory()
        return LocalModel(policy, TeacherCache(1, reader, spec, Policy))

    def learner(
        self, source: ModelSource, spec: PolicySpec, optim: OptimConfig, steps: int, temperature: float = 1.0
    ) -> LocalLearner:
        policy = _new_policy(spec)
        reader = ModelReader(self._store, policy.device, trains=True)
        teachers = TeacherCache(self._resident_teachers, reader, spec, Policy)
        weights = reader.whole_adapter(source) or reader.read(source)
        learner = LocalLearner(policy, weights, optim, steps, temperature, teachers)
        # A step's tensors fit badly in the holes that the weights as read leave in the heap.
        del weights
        return_freed_memory()
        return learner

    def run(self, job: Callable[[], None]) -> None:
        job()

    def shutdown(self) -> None:
        """There is nothing to stop."""


def _new_policy(spec: PolicySpec) -> Policy:
    """Return a policy with no weights yet, after freeing earlier stages' that linger in reference cycles."""
    policy = Policy(spec, weightless=True)
    if policy.layout.size >= _WORTH_COLLECTING:
        gc.collect()
    return policy
