"""A stand-in for the CUDA graph API of `torch.cuda`, for the pretend device.

As with a real graph, capture computes nothing and refuses to wait for the device, and replay runs no Python of the
model's: it runs the recorded ops on the memory that they had.
"""

import contextlib
import gc
import warnings
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.counting import Work, flattened


class PretendCuda:
    """Has what `cuda_graphs` uses of `torch.cuda`. It counts captures and replays."""

    def __init__(self):
        self.captures = 0
        self.replays = 0
        self._watching = None

    def CUDAGraph(self):
        return _Graph(self)

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        assert not gc.isenabled(), "destroying another graph would fail this capture"
        self.captures += 1
        graph.neighbours = pool or []
        graph.neighbours.append(graph)
        with Work() as work, graph:
            yield
        assert not work.syncs, "a graph cannot wait for the device"
        graph.undo()

    def get_sync_debug_mode(self):
        return 0

    def set_sync_debug_mode(self, mode):
        if mode == "warn":
            self._watching = Work().__enter__()
            return
        self._watching.__exit__(None, None, None)
        if self._watching.syncs:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    Stream = current_stream = staticmethod(mock.Mock)
    stream = staticmethod(contextlib.nullcontext)


class _Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda
        self._calls = []
        self._overwritten = []
        self._result = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not any(tensor.is_cpu and tensor.ndim for tensor in _tensors(args)), f"{op} reads the host's memory"
        if op._schema.is_mutable:
            self._overwritten.append((args[0], args[0].clone()))
        out = op(*args, **kwargs)
        self._calls.append((op, args, kwargs, out))
        given = {_memory(tensor) for tensor in _tensors(args)}
        for tensor in _tensors(out):
            if tensor.is_floating_point() and _memory(tensor) not in given:
                self._result = tensor
        return out

    def undo(self):
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)
        self._result.fill_(torch.nan)

    def pool(self):
        return self.neighbours

    def replay(self):
        self._cuda.replays += 1
        # Graphs that share a pool may overwrite each other's results.
        for graph in self.neighbours:
            graph._result.fill_(torch.nan)
        for op, args, kwargs, out in self._calls:
            for kept, new in zip(_tensors(out), _tensors(op(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def _tensors(value):
    return [leaf for leaf in flattened(value) if isinstance(leaf, torch.Tensor)]


def _memory(tensor):
    return getattr(tensor, "on_host", tensor).untyped_storage().data_ptr()
