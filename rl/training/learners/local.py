"""The backend that keeps the weights in this process."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ninefold.core.cluster import Cluster
from ninefold.rl.models.flat import FlatLayout
from ninefold.rl.models.lora import Adapted, trained_part
from ninefold.rl.models.packing import MicroBatch, TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec, Weights
from ninefold.rl.models.storage.store import ModelSource, ModelStore
from ninefold.rl.rollout.weight_sync import WeightHandle, as_bytes
from ninefold.rl.training.learners.base import Learner, Loss
from ninefold.rl.training.learners.scoring import kl_sums, loss_chunks, token_means, trained_tokens
from ninefold.rl.training.learners.teacher_cache import TeacherCache
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.optim.updater import Backward, Updater

_WORTH_COLLECTING = 10_000_000
"""With fewer weights than this, a garbage collection costs more than the memory that it could free."""


class LocalModel:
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

    def logprobs(
        self, samples: Sequence[TrainingSample], temperature: float = 1.0, teacher: Path | None = None
    ) -> list[Tensor]:
        policy = self._teacher(teacher) if teacher else self.policy
        return policy.logprobs(samples, temperature)

    @torch.no_grad()
    def kl(self, samples: Sequence[TrainingSample], teacher: Path) -> float:
        total = 0.0
        for batch in self.policy.micro_batches(samples):
            total = sum(kl_sums(self.policy, self._teacher(teacher), batch), total)
        return total / max(1, trained_tokens(samples))

    def _teacher(self, folder: Path) -> Policy:
        assert self._teachers is not None
        return self._teachers[folder]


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

        initial = trained_part(weights)
        layout = policy.layout
        if isinstance(weights, Adapted):
            layout = FlatLayout({name: factor.shape for name, factor in initial.items()}, str)
        flat = torch.zeros(layout.size, dtype=policy.master_dtype, device=policy.device)
        self.masters = layout.named(flat)
        self._gradient = torch.empty_like(flat)
        self._gradient_blocks = layout.blocks(self._gradient)
        for name, gradient in layout.named(self._gradient).items():
            self.masters[name].copy_(initial[name])
            self.masters[name].grad = gradient

        self.weights = replace(weights, factors=self.masters) if isinstance(weights, Adapted) else self.masters
        self._updater = Updater(config, policy.spec.config, self.masters, steps)
        self._backward: Backward | None = None
        policy.load(self.weights)

    def backward(self, samples: Sequence[TrainingSample], loss: Loss) -> None:
        # Dividing by the whole batch's count makes the result the same under any split into micro-batches.
        tokens = trained_tokens(samples)
        self._backward = None
        if not tokens:
            return
        stats = self._updater.new_stats()
        sums: list[dict[str, float]] = []
        self._gradient.zero_()
        with self.policy.streaming_gradients(self._accumulate):
            for batch in self.policy.micro_batches(samples, replay=True):
                batch.stats = stats
                sums += self._backward_micro_batch(batch, loss, tokens)
        # In pieces, since one fp32 sum over a whole model loses digits.
        norm = torch.nn.utils.get_total_norm(self._gradient.split(1 << 20))
        self._backward = Backward(token_means(sums, tokens), float(norm), stats)

    def update(self) -> dict[str, float]:
        metrics = self._updater.step(self._backward)
        self._backward = None
        if "grad_norm" in metrics:
            self.policy.load(self.weights)
            self.version += 1
        return metrics

    def save_state(self, folder: Path) -> None:
        self._updater.save(folder)

    def load_state(self, folder: Path, version: int) -> None:
        self._updater.load(folder)
        self.policy.load(self.weights)
        self.version = version

    def save_model(self, store: ModelStore, folder: Path) -> None:
        store.save(folder, trained_part(self.weights))

    def _backward_micro_batch(self, batch: MicroBatch, loss: Loss, tokens: int) -> list[dict[str, float]]:
        features = self.policy.network.features(batch)
        feature_gradients = []
        sums = []
        # Except on the plain path, the head runs forward and backward in here, so only a chunk's logits exist at once.
        for chunk in loss_chunks(self.policy, batch):
            chunk_features = features[chunk.span].detach().requires_grad_()
            values = chunk.sums(self.policy, loss, self._temperature, chunk_features)
            (values["loss"] / tokens).backward()
            assert chunk_features.grad is not None
            feature_gradients.append(chunk_features.grad)
            sums.append({name: float(value.detach()) for name, value in values.items()})
        features.backward(torch.cat(feature_gradients))
        return sums

    def _accumulate(self, block: str, gradient: Tensor) -> None:
        """Add the gradient of one block of the working copy to the masters'."""
        if isinstance(self.weights, Adapted):
            for name, part in self.policy.layout.members(block, gradient.to_dense()).items():
                self.weights.accumulate(name, part)
            return
        total = self._gradient_blocks[block]
        if gradient.is_sparse:
            total.index_add_(0, gradient._indices()[0], gradient._values().to(total.dtype))
        elif gradient.is_cpu:
            # A CPU first converts the whole addend to the total's type, so pieces keep that copy in its cache.
            total_pieces = total.reshape(-1).split(1 << 18)
            for into, piece in zip(total_pieces, gradient.reshape(-1).split(1 << 18), strict=True):
                into += piece
        else:
            total += gradient


class LocalBackend:
    """A `Backend` in this process."""

    def __init__(self, store: ModelStore, resident_teachers: int = 1) -> None:
        self._store = store
        self._resident_teachers = resident_teachers

    def load(self, source: ModelSource, spec: PolicySpec) -> LocalModel:
        policy = _new_policy(spec)
        policy.load(self._store.load(source))
        return LocalModel(policy, self._teacher_cache(spec, capacity=1))

    def learner(
        self, source: ModelSource, spec: PolicySpec, optim: OptimConfig, steps: int, temperature: float = 1.0
    ) -> LocalLearner:
        policy = _new_policy(spec)
        teachers = self._teacher_cache(spec, self._resident_teachers)
        return LocalLearner(policy, self._store.load(source), optim, steps, temperature, teachers)

    def run(self, job: Callable[[], None]) -> None:
        job()

    def start(self) -> None:
        """There is nothing to start."""

    def shutdown(self) -> None:
        """There is nothing to stop."""

    def _teacher_cache(self, spec: PolicySpec, capacity: int) -> TeacherCache[Policy]:
        def load(folder: Path) -> Policy:
            teacher = Policy(spec)
            reload(teacher, folder)
            return teacher

        def reload(teacher: Policy, folder: Path) -> bool:
            teacher.load(self._store.load(folder))
            return True

        return TeacherCache(capacity, load, reload)


def _new_policy(spec: PolicySpec) -> Policy:
    """Return a policy with no weights yet, after freeing earlier stages' that linger in reference cycles."""
    policy = Policy(spec, weightless=True)
    if policy.layout.size >= _WORTH_COLLECTING:
        gc.collect()
    return policy
