"""CUDA graphs, which replay a decoding step's hundreds of kernels with one call from the host."""

import contextlib
import functools
import gc
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from torch import Tensor, cuda

from ninefold.rl.inference.kv_cache import PassShape

_log = logging.getLogger(__name__)
_SYNC_WARNING = "called a synchronizing CUDA operation"
_MAX_WARM_UPS = 3
"""A first pass may wait for the device while it sets something up. A model that does so this often always will."""

Outputs = tuple[Tensor, ...]


class CudaGraphs:
    """A graph for each static shape. A shape's first pass runs eagerly, its second is captured, and the rest replay."""

    def __init__(self) -> None:
        self._failed_warm_ups: Counter[PassShape] = Counter()
        """By shape, how many in a row have waited for the device."""
        self.clear()

    def clear(self) -> None:
        """Drop the graphs, and with them their memory."""
        self._graphs: dict[PassShape, tuple[cuda.CUDAGraph, Outputs]] = {}
        self._warm: set[PassShape] = set()
        self._addresses: Hashable = None

    def run(self, forward: Callable[[], Outputs], shape: PassShape, addresses: Hashable) -> Outputs:
        """Return what `forward` would. The next call may overwrite it.

        A graph holds addresses, so `addresses` must change whenever a tensor that `forward` reads has moved.
        """
        if self._failed_warm_ups[shape] == _MAX_WARM_UPS:
            return forward()
        if addresses != self._addresses:
            self.clear()
            self._addresses = addresses
        if shape not in self._warm:
            return self._warm_up(forward, shape)
        if shape not in self._graphs:
            self._capture(forward, shape)
        graph, outputs = self._graphs[shape]
        graph.replay()
        return outputs

    def _warm_up(self, forward: Callable[[], Outputs], shape: PassShape) -> Outputs:
        """Run eagerly, which compiles the kernels, and shows whether the pass can be captured."""
        stream = _capture_stream()
        stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream), _watching_syncs() as caught:
            outputs = forward()
        cuda.current_stream().wait_stream(stream)

        syncs = [warning for warning in caught if _SYNC_WARNING in str(warning.message)]
        if not syncs:
            self._warm.add(shape)
            self._failed_warm_ups[shape] = 0
            return outputs
        self._failed_warm_ups[shape] += 1
        if self._failed_warm_ups[shape] == _MAX_WARM_UPS:
            place = f"{syncs[0].filename}:{syncs[0].lineno}"
            _log.warning("Passes of %d tokens run without CUDA graphs: %s waits for the GPU.", shape.rows, place)
        return outputs

    def _capture(self, forward: Callable[[], Outputs], shape: PassShape) -> None:
        # Only one graph runs at a time, so all can keep their activations in the same memory.
        pool = next((graph.pool() for graph, _ in self._graphs.values()), None)
        graph = cuda.CUDAGraph()
        # Other threads, such as NCCL's, may go on calling CUDA meanwhile.
        with _no_garbage_collection(), cuda.graph(graph, pool, _capture_stream(), capture_error_mode="thread_local"):
            outputs = forward()
        self._graphs[shape] = (graph, outputs)


@functools.cache
def _capture_stream() -> cuda.Stream:
    """Return the process's stream for warm-up and capture. cuBLAS keeps a workspace for each stream that it meets."""
    return cuda.Stream()


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could destroy a dropped engine's graph, which CUDA answers by failing the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _watching_syncs() -> Iterator[list[warnings.WarningMessage]]:
    """Collect warnings, among which is one for each time that the host waits for the GPU."""
    previous = cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            cuda.set_sync_debug_mode(previous)
