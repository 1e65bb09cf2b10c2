"""What one rank does with its rows of a stage's models: score, train, save and publish.

What is on a rank's device, in bytes for each parameter, where the compute dtype takes C. Divided among the ranks:

    a model that is only run    the working copy, C
    a learner                   the masters, 4, which are also the working rows of the weights that QAT leaves alone.
                                For those that it rounds, 4 more, as FSDP keeps gradients in its weights' dtype.
                                From the first update, AdamW's moments, 8, or Muon's momentum, 4.
    during a step               the gradient, 4
    a learner with LoRA         the working copy, C, and the base: 2 if bf16 holds it exactly, and otherwise 4
    teachers                    from their first use, C each for `teacher_cache.working_copies` of them. With LoRA,
                                also each teacher's factors, but with one side of a plain matrix's whole.

Whole, on every rank:

    during a call               the embeddings and the head, C. Two layers, C, as one is fetched while another runs.
                                One micro-batch's activations, and one chunk's logits.
    during a step               the gradient of the embeddings and the head, 4, and one layer's, C and 4.
                                With Muon, one matrix's update. Experts' are made where their rows are.
    with expert parallelism     of each of those layers' experts, only the home ones, and copies of up to as many more.
    a learner with LoRA         the factors' masters and moments, and during a step their gradient and a copy in C.
                                The embeddings and the head then have no gradient in fp32.

The host holds the rank's rows of a model in fp32 while they are read, and for a GPU the masters and moments while a
checkpoint is written. The first rank's holds the whole working copy to publish it, and the whole masters to save them.
A GPU's cached blocks are freed after every call.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from ninefold.core.settings import not_none
from ninefold.rl.models.lora import Adapted
from ninefold.rl.models.packing import MicroBatch, TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec, Weights
from ninefold.rl.models.storage.store import ModelSource, ModelStore
from ninefold.rl.training.learners.base import Loss, Scorer
from ninefold.rl.training.learners.expert_parallel import ExpertRanks, RankLoads, load_metrics
from ninefold.rl.training.learners.fsdp import FsdpModel, ReplicatedModel, RowSharding, teacher_on_ranks
from ninefold.rl.training.learners.gradients import AdapterGradients, FlatMasters, encoder_gradient_norm, gradient_norm
from ninefold.rl.training.learners.scoring import backpropagate, kl_sums, read_sums, token_means
from ninefold.rl.training.learners.teacher_cache import ModelReader, TeacherCache
from ninefold.rl.training.optim.optimizers import WHOLE, OptimConfig
from ninefold.rl.training.optim.updater import Backward, Updater

Share = Sequence[Sequence[TrainingSample] | None]
"""One rank's micro-batches. Ranks gather each layer together, so one that has too few is padded with None."""
_PADDING = [TrainingSample([0, 0], [1])]


@dataclass(frozen=True)
class Training:
    """How a stage trains its model."""

    optim: OptimConfig
    steps: int
    temperature: float = 1.0
    resident_teachers: int | None = None
    """How many teachers' working copies are kept. With None, all."""


class LoadedShards:
    """A rank's rows of one stage's model and teachers."""

    def __init__(self, model: FsdpModel, teachers: TeacherCache[FsdpModel | ReplicatedModel]) -> None:
        self.model = model
        self._teachers = teachers

    @staticmethod
    def read(
        store: ModelStore, source: ModelSource, spec: PolicySpec, mesh: DeviceMesh, expert_ranks: ExpertRanks | None
    ) -> "LoadedShards":
        """Read a model that will not be trained."""
        model = FsdpModel(spec, mesh, expert_ranks)
        reader = ModelReader(store, model.policy.device, trains=False, mesh=mesh)
        model.load(reader.read(source))
        new_teacher = functools.partial(teacher_on_ranks, mesh, expert_ranks)
        return LoadedShards(model, TeacherCache(1, reader, spec, new_teacher))

    @torch.no_grad()
    def scores(
        self, share: Share, temperature: float, teacher: Scorer | None, top_k: int = 0, replay: bool = False
    ) -> list[dict[int, list[NDArray[Any]]]]:
        """Return, for each real micro-batch, the fields of its samples' `TokenScores` by their index in it."""
        model = self._teachers[teacher] if teacher else self.model
        results = []
        with model.ready():
            for batch, is_real in self._micro_batches(share, replay=replay):
                by_sample = model.call(functools.partial(model.policy.batch_scores, batch, temperature, top_k))
                if is_real:
                    results.append({index: [field.numpy() for field in own] for index, own in by_sample.items()})
        return results

    @torch.no_grad()
    def kl_sum(self, share: Share, source: Scorer) -> float:
        teacher = self._teachers[source]
        total = 0.0
        with self.model.ready(), teacher.ready():
            for batch, is_real in self._micro_batches(share):
                compute = functools.partial(kl_sums, self.model.policy, teacher.policy, batch)
                sums = self.model.call(functools.partial(teacher.call, compute))
                if is_real:
                    total += sum(sums)
        return total

    def gather_working_copy(self) -> Tensor | None:
        return self.model.gather_working_copy()

    def with_working_copy(self, action: Callable[[Policy], None]) -> None:
        flat = self.gather_working_copy()
        if flat is not None:
            policy = Policy(replace(self.model.policy.spec, device="cpu"), weightless=True)
            policy.update_weights(flat, 0)
            action(policy)

    def _micro_batches(self, share: Share, *, replay: bool = False) -> Iterator[tuple[MicroBatch, bool]]:
        """Yield each micro-batch with whether it is real, and not padding."""
        for samples in share:
            (batch,) = self.model.policy.micro_batches(samples or _PADDING, replay=replay, whole=True)
            yield batch, samples is not None


class TrainedShards(LoadedShards):
    """A rank's rows of a model that is trained, with their optimiser."""

    def __init__(
        self,
        store: ModelStore,
        source: ModelSource,
        spec: PolicySpec,
        mesh: DeviceMesh,
        expert_ranks: ExpertRanks | None,
        training: Training,
    ) -> None:
        reader = ModelReader(store, torch.device(spec.device), trains=True, mesh=mesh)
        adapter = reader.whole_adapter(source)
        model = FsdpModel(spec, mesh, expert_ranks, has_gradients=adapter is None)
        new_teacher = functools.partial(teacher_on_ranks, mesh, expert_ranks)
        super().__init__(model, TeacherCache(training.resident_teachers, reader, spec, new_teacher))
        self._temperature = training.temperature
        self._masters = _WholeAdapter(model, adapter, mesh) if adapter else _Rows(model, reader.read(source), mesh)
        self._trained = spec.trained(self._masters.named)
        self._updater = Updater(training.optim, spec.config, self._trained, training.steps, self._masters.sharding)
        self._found: Backward | None = None
        model.load(self._masters.own_rows)

    def backward(self, share: Share, tokens: int, loss: Loss, version: int) -> None:
        """`tokens` is the count of trained tokens on all ranks, and `version` is that of the weights."""
        self._found = self._backward(share, tokens, loss, version) if tokens else None

    def update(self, same_step: bool = False) -> dict[str, float]:
        metrics = self._updater.step(self._found, same_step)
        self._found = None
        self._masters.free_gradient()
        if "grad_norm" in metrics:
            self.model.load(self._masters.own_rows)
        return metrics

    def start_saving(self, folder: Path, masters: bool = True) -> Future[None] | None:
        return self._updater.start_saving(folder, masters) if self._masters.is_owner else None

    def load_state(self, folder: Path) -> None:
        self._updater.load(folder)
        self.model.load(self._masters.own_rows)

    def save_model(self, store: ModelStore, folder: Path) -> None:
        is_first = distributed.get_rank() == 0
        trained = {}
        for name, master in self._masters.named.items():
            whole = self._masters.sharding.whole(master, master)
            if is_first:
                trained[name] = whole.to("cpu", copy=True)
        if is_first:
            store.save(folder, trained)

    def _backward(self, share: Share, tokens: int, loss: Loss, version: int) -> Backward:
        """Fill the masters' gradients, and return what all the ranks found."""
        policy = self.model.policy
        own_stats = self._updater.new_stats()
        own_sums = []
        own_loads = RankLoads()
        if self.model.exchange:
            self.model.exchange.loads = own_loads
        with self._masters.summing_gradients():
            for batch, is_real in self._micro_batches(share, replay=True):
                batch.stats = own_stats if is_real else None
                features = self.model.call(functools.partial(policy.network.features, batch))
                if is_real:
                    own_sums += backpropagate(policy, batch, features, loss, self._temperature, tokens, version)
                else:
                    features.backward(torch.zeros_like(features))
        own_norm = self._masters.gradient_norm() if self._masters.is_owner else 0.0

        gathered: list[Any] = [None] * distributed.get_world_size()
        own = (read_sums(own_sums), own_norm**2, own_stats, encoder_gradient_norm(self._trained), own_loads)
        distributed.all_gather_object(gathered, own)
        sums_by_rank, squares, stats_by_rank, encoder_norms, loads = zip(*gathered, strict=True)
        stats = self._updater.new_stats()
        for rank_stats in stats_by_rank:
            stats.merge(rank_stats)
        all_sums = [chunk for sums in sums_by_rank for chunk in sums]
        encoder_norm = None if None in encoder_norms else math.hypot(*encoder_norms)
        return Backward(token_means(all_sums, tokens) | load_metrics(loads), sum(squares) ** 0.5, stats, encoder_norm)


class _Rows:
    """The masters when every weight is trained: this rank's rows of each."""

    is_owner = True
    """Whether this rank's masters are the ones that count, in a checkpoint and in the gradient's norm."""

    def __init__(self, model: FsdpModel, initial: Weights, mesh: DeviceMesh) -> None:
        self._model = model
        self.named: Weights = {
            name: (torch.empty_like(rows) if model.policy.is_quantized(name) else rows).copy_(initial[name])
            for name, rows in model.rows.items()
        }
        self.own_rows = self.named
        self.sharding = RowSharding(mesh, {master: model.shapes[name] for name, master in self.named.items()})

    @contextlib.contextmanager
    def summing_gradients(self) -> Iterator[None]:
        gradients: dict[str, Tensor] = {}
        with self._model.summing_gradients(gradients):
            yield
        for name, master in self.named.items():
            master.grad = gradients[name]

    def gradient_norm(self) -> float:
        return gradient_norm(*(not_none(master.grad) for master in self.named.values()))

    def free_gradient(self) -> None:
        for master in self.named.values():
            master.grad = None


class _WholeAdapter:
    """The masters with LoRA. Every rank has all the factors, and makes the same update from one all-reduce."""

    sharding = WHOLE

    def __init__(self, model: FsdpModel, initial: Adapted, mesh: DeviceMesh) -> None:
        self._model = model
        self._mesh = mesh
        self._flat = FlatMasters.of_adapter(initial.factors, model.policy)
        self._adapter = replace(initial, factors=self._flat.named)
        self.named: Weights = self._flat.named
        self.is_owner = mesh.get_local_rank() == 0

    @property
    def own_rows(self) -> Weights:
        """This rank's rows of the merged weights."""
        return self._adapter.for_rows(self._mesh)

    @contextlib.contextmanager
    def summing_gradients(self) -> Iterator[None]:
        gradient = self._flat.gradient.zero_()
        exchange = self._model.exchange
        home_experts = exchange.home_experts if exchange else None
        with self._model.ready(AdapterGradients(self._model.policy, self._adapter, home_experts).leaves):
            yield
        distributed.all_reduce(gradient, group=self._mesh.get_group())

    def gradient_norm(self) -> float:
        return gradient_norm(self._flat.gradient)

    def free_gradient(self) -> None:
        self._flat.free_gradient()
