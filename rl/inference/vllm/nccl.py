"""The trainer's end of the NCCL communicator that vLLM's workers join.

They join by a bare NCCL id, which a torch.distributed group cannot do, so this calls NCCL through NVIDIA's bindings.
"""

import importlib
from typing import Any

import torch
from torch import Tensor


class NcclGroup:
    """Rank 0 of a communicator, on this process's current GPU. Each call blocks until the other ranks have made it."""

    def __init__(self) -> None:
        self._nccl: Any = importlib.import_module("nccl.bindings.nccl")
        self._communicator: Any = None
        self._stream = torch.cuda.Stream()
        self.device = self._stream.device
        self.unique_id = bytes(self._nccl.get_unique_id())

    def join(self, world_size: int) -> None:
        nccl = self._nccl
        with torch.cuda.device(self.device):
            self._communicator = nccl.comm_init_rank(world_size, bytearray(self.unique_id), 0)
            # vLLM's workers warm a new communicator up with this all-reduce, and wait for every rank to.
            zero = torch.zeros(1, device=self.device)
            self._run(nccl.all_reduce, zero, nccl.DataType.Float32, nccl.RedOp.Sum)

    def broadcast(self, buffer: Tensor) -> None:
        """Send a flat tensor of bytes."""
        with torch.cuda.device(self.device):
            self._run(self._nccl.broadcast, buffer, self._nccl.DataType.Uint8, 0)

    def abort(self) -> None:
        """Free the communicator. A broadcast that another thread is waiting for ends."""
        if self._communicator is not None:
            self._nccl.comm_abort(self._communicator)
            self._communicator = None

    def _run(self, collective: Any, tensor: Tensor, dtype: int, operator_or_root: int) -> None:
        """Run a collective in place. Its own stream keeps one that hangs from blocking the learner's work."""
        self._stream.wait_stream(torch.cuda.default_stream(self.device))
        address = tensor.data_ptr()
        stream = self._stream.cuda_stream
        collective(address, address, tensor.numel(), dtype, operator_or_root, self._communicator, stream)
        self._stream.synchronize()
