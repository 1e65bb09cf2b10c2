"""What runs inside one Ray worker of the sharded backend."""

import datetime
import functools
import gc
import logging
import logging.handlers
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from ninefold.core.cluster import local_cpus
from ninefold.rl.models.hardware import return_freed_memory
from ninefold.rl.models.lora import read_adapter
from ninefold.rl.models.packing import MicroBatch, TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.store import ModelSource, ModelStore
from ninefold.rl.rollout.weight_sync import as_bytes
from ninefold.rl.training.learners.base import Loss
from ninefold.rl.training.learners.fsdp import FsdpModel, RowSharding
from ninefold.rl.training.learners.scoring import kl_sums, loss_chunks, token_means
from ninefold.rl.training.learners.teacher_cache import TeacherCache
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.optim.updater import Backward, Updater

Share = Sequence[Sequence[TrainingSample] | None]
"""One rank's micro-batches. Ranks gather each layer together, so one that has too few is padded with None."""
_PADDING = [TrainingSample([0, 0], [1])]


class Rank:
    """One rank. It reads its own rows of each model from disk, and the driver calls all ranks together."""

    def __init__(self, rank: int, ranks: int, threads: int, seconds: float) -> None:
        torch.set_num_threads(threads)
        self._rank = rank
        self._ranks = ranks
        self._timeout = datetime.timedelta(seconds=seconds)
        self._rendezvous: distributed.TCPStore | None = None
        self._loaded: _LoadedShards | None = None

    def host(self, address: Callable[[], str]) -> tuple[str, int]:
        """Open the rendezvous store, and return its address. Left to itself, torch would listen on every interface."""
        listener = socket.create_server((address(), 0))
        host, port = listener.getsockname()
        self._rendezvous = distributed.TCPStore(
            host, port, self._ranks, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, host: str, port: int, device: str) -> None:
        """Join the process group."""
        if host.startswith("127."):
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        rendezvous = self._rendezvous or distributed.TCPStore(host, port, self._ranks, False, self._timeout)
        backend = "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, None, self._timeout, self._ranks, self._rank, rendezvous)
        self._mesh = init_device_mesh(device, (self._ranks,))

    def load(self, store: ModelStore, source: ModelSource, spec: PolicySpec, resident_teachers: int) -> None:
        """Replace whatever is loaded with this rank's rows of a model."""

        def load_model(source: ModelSource) -> FsdpModel:
            # Models that were dropped linger in FSDP's reference cycles.
            gc.collect()
            return FsdpModel(spec, store.load(source, self._mesh), self._mesh)

        def reload(teacher: FsdpModel, folder: Path) -> bool:
            if teacher.has_adapter != store.has_adapter(folder):
                return False
            if teacher.has_adapter:
                teacher.load_adapter(read_adapter(folder))
            else:
                teacher.load(store.load(folder, self._mesh))
            return True

        self._loaded = None
        self._loaded = _LoadedShards(load_model(source), TeacherCache(resident_teachers, load_model, reload))
        return_freed_memory()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the loaded model."""
        return getattr(self._loaded, method)(*arguments)

    def share_weights(self) -> tuple[None, NDArray[Any] | None]:
        """Return the working copy from the first rank. The driver fetches only the None, to see errors."""
        assert self._loaded is not None
        flat = self._loaded.model.gather_working_copy()
        return None, None if flat is None else as_bytes(flat)

    def run(self, job: Callable[[], None]) -> list[tuple[int, str]]:
        """Unload the model, and on the first rank run the job. Returns what it logged, for the driver to show."""
        self._loaded = None
        gc.collect()
        return_freed_memory()
        if self._rank != 0:
            return []
        records = logging.handlers.BufferingHandler(sys.maxsize)
        logger = logging.getLogger("ninefold")
        logger.addHandler(records)
        # The other ranks and the actors are idle, so the job may have their cores.
        own_threads = torch.get_num_threads()
        torch.set_num_threads(local_cpus())
        try:
            job()
        finally:
            torch.set_num_threads(own_threads)
            logger.removeHandler(records)
        return [(record.levelno, record.getMessage()) for record in records.buffer]


class _LoadedShards:
    """A rank's rows of one stage's model and teachers, with their optimiser if the stage trains."""

    def __init__(self, model: FsdpModel, teachers: TeacherCache[FsdpModel]) -> None:
        self.model = model
        self._teachers = teachers
        self._rank = distributed.get_rank()
        self._ranks = distributed.get_world_size()

    @torch.no_grad()
    def logprobs(self, share: Share, temperature: float, teacher: Path | None) -> list[dict[int, NDArray[Any]]]:
        """Return, for each real micro-batch, its samples' log-probabilities by their index in it."""
        model = self._teachers[teacher] if teacher else self.model
        results = []
        for batch, is_real in self._micro_batches(share):
            by_sample = model.call(functools.partial(model.policy.batch_logprobs, batch, temperature))
            if is_real:
                results.append({index: values.numpy() for index, values in by_sample.items()})
        return results

    @torch.no_grad()
    def kl_sum(self, share: Share, folder: Path) -> float:
        teacher = self._teachers[folder]
        total = 0.0
        for batch, is_real in self._micro_batches(share):
            compute = functools.partial(kl_sums, self.model.policy, teacher.policy, batch)
            sums = self.model.call(functools.partial(teacher.call, compute))
            if is_real:
                total += sum(sums)
        return total

    def with_working_copy(self, action: Callable[[Policy], None]) -> None:
        flat = self.model.gather_working_copy()
        if flat is not None:
            policy = Policy(replace(self.model.policy.spec, device="cpu"), weightless=True)
            policy.update_weights(flat, 0)
            action(policy)

    def begin_training(self, config: OptimConfig, steps: int, temperature: float) -> None:
        self._temperature = temperature
        self._shards = self.model.trained_shards
        self._masters = {name: shard.detach().to_local() for name, shard in self._shards.items()}
        shard_of = {self._masters[name]: shard for name, shard in self._shards.items()}
        sharding = RowSharding(self._rank, self._ranks, shard_of)
        self._updater = Updater(config, self.model.policy.spec.config, self._masters, steps, sharding)
        self._found: Backward | None = None

    def backward(self, share: Share, tokens: int, loss: Loss) -> None:
        """`tokens` is the count of trained tokens on all ranks."""
        self._found = self._backward(share, tokens, loss) if tokens else None

    def update(self) -> dict[str, float]:
        metrics = self._updater.step(self._found)
        self._found = None
        return metrics

    def save_state(self, folder: Path) -> None:
        self._updater.save(folder)

    def load_state(self, folder: Path) -> None:
        self._updater.load(folder)

    def save_model(self, store: ModelStore, folder: Path) -> None:
        trained = self.model.gather_trained()
        if trained is not None:
            store.save(folder, trained)

    def _micro_batches(self, share: Share, *, replay: bool = False) -> Iterator[tuple[MicroBatch, bool]]:
        """Yield each micro-batch with whether it is real, and not padding."""
        for samples in share:
            (batch,) = self.model.policy.micro_batches(samples or _PADDING, replay=replay, whole=True)
            yield batch, samples is not None

    def _backward(self, share: Share, tokens: int, loss: Loss) -> Backward:
        """Fill the masters' gradients, and return what all the ranks found."""
        self.model.zero_grad()
        stats = self._updater.new_stats()
        own_stats = self._updater.new_stats()
        own_sums: list[dict[str, float]] = []
        for batch, is_real in self._micro_batches(share, replay=True):
            batch.stats = own_stats if is_real else None
            total, sums = self.model.call(functools.partial(self._loss, batch, loss if is_real else _padding_loss))
            if is_real:
                own_sums += sums
            # FSDP takes the mean over ranks.
            scale = self._ranks / tokens if is_real else 0.0
            (total * scale).backward()

        own_square = 0.0
        for name, master in self._masters.items():
            gradient = self._shards[name].grad
            master.grad = torch.zeros_like(master) if gradient is None else gradient.to_local()
            own_square += float(torch.linalg.vector_norm(master.grad, dtype=torch.float64)) ** 2

        gathered: list[Any] = [None] * self._ranks
        distributed.all_gather_object(gathered, (own_sums, own_square, own_stats))
        sums_by_rank, squares, stats_by_rank = zip(*gathered, strict=True)
        for rank_stats in stats_by_rank:
            stats.merge(rank_stats)
        all_sums = [chunk for sums in sums_by_rank for chunk in sums]
        return Backward(token_means(all_sums, tokens), sum(squares) ** 0.5, stats)

    def _loss(self, batch: MicroBatch, loss: Loss) -> tuple[Any, list[dict[str, float]]]:
        """Return a micro-batch's summed loss, and each chunk's sums."""
        policy = self.model.policy
        features = policy.network.features(batch)
        # Logits are computed again in the backward pass, so that a batch's never exist all at once.
        chunks = [
            checkpoint(chunk.sums, policy, loss, self._temperature, features[chunk.span], use_reentrant=False)
            for chunk in loss_chunks(policy, batch)
        ]
        sums = [{name: float(value.detach()) for name, value in chunk.items()} for chunk in chunks]
        return sum(chunk["loss"] for chunk in chunks), sums


def _padding_loss(logprobs: Tensor, sampling_logprobs: Tensor, advantages: Tensor) -> Tensor:
    return logprobs
