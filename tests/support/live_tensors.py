"""Following how many bytes of tensors are alive, on any device, the meta device included."""

import weakref

from torch import Tensor

from benchmarks.gpu.counting import Work, flattened


class LiveTensors(Work):
    """Within `with LiveTensors(device) as live`, `live.peak` is the most bytes alive of those made on that device."""

    def __init__(self, device):
        super().__init__()
        self.now = 0
        self.peak = 0
        self._device = device
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for tensor in self._dense(*args, *(kwargs or {}).values()):
            self._seen.add(tensor.untyped_storage())
        out = super().__torch_dispatch__(op, types, args, kwargs)
        for tensor in self._dense(out):
            storage = tensor.untyped_storage()
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return out

    def _dense(self, *values):
        tensors = [value for value in flattened(*values) if isinstance(value, Tensor)]
        return [tensor for tensor in tensors if tensor.device.type == self._device and not tensor.is_sparse]

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)
