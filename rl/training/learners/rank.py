"""One Ray worker of the sharded backend: its process group, and the model that it has loaded."""

import datetime
import gc
import logging
import logging.handlers
import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from ninefold.core.cluster import post_note
from ninefold.core.machine import local_cpus
from ninefold.rl.models.hardware import map_large_tensors, return_freed_memory
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.store import ModelSource, ModelStore
from ninefold.rl.rollout.weight_sync import as_bytes
from ninefold.rl.training.learners.expert_parallel import ExpertRanks
from ninefold.rl.training.learners.shards import LoadedShards, TrainedShards, Training

SAVED = "saved"
"""The note of a rank that has written its part of a checkpoint."""


class Rank:
    """One rank. It reads its own rows of each model from disk, and the driver calls all ranks together."""

    def __init__(self, rank: int, ranks: int, threads: int, seconds: float) -> None:
        torch.set_num_threads(threads)
        map_large_tensors()
        self._rank = rank
        self._ranks = ranks
        self._timeout = datetime.timedelta(seconds=seconds)
        self._rendezvous: distributed.TCPStore | None = None
        self._expert_ranks: ExpertRanks | None = None
        self._loaded: LoadedShards | None = None
        self._saving: Future[None] | None = None

    def host(self, address: Callable[[], str]) -> tuple[str, int]:
        """Open the rendezvous store, and return its address. Left to itself, torch would listen on every interface."""
        listener = socket.create_server((address(), 0))
        host, port = listener.getsockname()
        self._rendezvous = distributed.TCPStore(
            host, port, self._ranks, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, host: str, port: int, device: str, expert_parallel: int = 1, copy_experts: bool = True) -> None:
        """Join the process group, and with `expert_parallel` above 1 a group that exchanges experts' rows."""
        if host.startswith("127."):
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        rendezvous = self._rendezvous or distributed.TCPStore(host, port, self._ranks, False, self._timeout)
        backend = "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, None, self._timeout, self._ranks, self._rank, rendezvous)
        self._mesh = init_device_mesh(device, (self._ranks,))
        if expert_parallel > 1:
            self._expert_ranks = ExpertRanks.form(expert_parallel, copy_experts, device, self._timeout)

    def load(self, store: ModelStore, source: ModelSource, spec: PolicySpec, training: Training | None) -> None:
        """Replace whatever is loaded with this rank's rows of a model, which is trained if there is `training`."""
        self._unload()
        if training is None:
            self._loaded = LoadedShards.read(store, source, spec, self._mesh, self._expert_ranks)
        else:
            self._loaded = TrainedShards(store, source, spec, self._mesh, self._expert_ranks, training)
        return_freed_memory()
        self._loaded.model.policy.free_cached_memory()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the loaded model, and then free what it has left in a GPU's cache."""
        assert self._loaded is not None
        result = getattr(self._loaded, method)(*arguments)
        self._loaded.model.policy.free_cached_memory()
        return result

    def share_weights(self) -> tuple[None, NDArray[Any] | None]:
        """Return a copy of the working copy from the first rank. The driver fetches only the None, to see errors."""
        flat = self.call("gather_working_copy")
        return None, None if flat is None else as_bytes(flat)

    def start_saving(self, folder: Path, key: str, masters: bool = True) -> None:
        """Start writing this rank's part of a checkpoint, if it has one. The outcome is posted under `key`."""
        self._saving = self.call("start_saving", folder, masters)
        if self._saving is None:
            post_note(key, SAVED)
            return
        self._saving.add_done_callback(lambda write: post_note(key, "failed" if write.exception() else SAVED))

    def finish_saving(self) -> None:
        """Wait for the write, and raise its error if it failed."""
        saving = self._saving
        self._saving = None
        if saving:
            saving.result()

    def run(self, job: Callable[[], None]) -> list[tuple[int, str]]:
        """Unload the model, and on the first rank run the job. Returns what it logged, for the driver to show."""
        self._unload()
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

    def _unload(self) -> None:
        self._loaded = None
        # FSDP's modules are in reference cycles.
        gc.collect()
        return_freed_memory()
        torch.cuda.empty_cache()
