"""NCCL's part in vLLM's weight transfer, played by gloo on loopback. It needs only torch, so vLLM can import it."""

import datetime
import os
import secrets

import torch
from torch.distributed import FileStore, ProcessGroupGloo

_ID_BYTES = 128


class GlooGroup:
    """One rank. Its id is the path of a file at which the ranks meet."""

    device = torch.device("cpu")

    def __init__(self, unique_id, rank=0):
        assert len(unique_id) == _ID_BYTES
        self.unique_id = unique_id
        self._rank = rank
        self._group = None

    @classmethod
    def create(cls, folder):
        return cls(os.fsencode(os.path.join(folder, secrets.token_hex(3))).ljust(_ID_BYTES, b"\0"))

    def join(self, world_size):
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = datetime.timedelta(seconds=60)
        store = FileStore(os.fsdecode(self.unique_id.rstrip(b"\0")), world_size)
        self._group = ProcessGroupGloo(store, self._rank, world_size, options)
        self._group.allreduce(torch.zeros(1)).wait()

    def broadcast(self, buffer, src=0):
        self._group.broadcast(buffer, src).wait()

    def abort(self):
        self._group = None

    destroy = abort
