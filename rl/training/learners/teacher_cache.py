"""Reading a stage's models for one device, and keeping its teachers in memory beside the student."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from ninefold.rl.models.lora import Adapted, read_adapter
from ninefold.rl.models.policy import PolicySpec, Weights
from ninefold.rl.models.storage.store import ModelSource, ModelStore, OutsideModel
from ninefold.rl.training.learners.base import Scorer


def working_copies(resident_teachers: int | None, ranks: int, has_adapters: bool) -> int | None:
    """Return how many teachers' working copies a learner keeps, or None for all of them.

    Ranks share the cost of keeping all. An adapter is merged again with no disk read, so one working copy will do.
    """
    return resident_teachers or (None if ranks > 1 and not has_adapters else 1)


class ModelReader:
    """Reads the weights of one stage's student and teachers. With LoRA, they all share one base."""

    def __init__(self, store: ModelStore, device: torch.device, trains: bool, mesh: DeviceMesh | None = None) -> None:
        """The base is on `device` if the stage `trains`, since every step merges it. Otherwise it stays on the host."""
        self._store = store
        self._device = device
        self._base_device = device if trains else torch.device("cpu")
        self._mesh = mesh
        self._adapters: dict[ModelSource, Adapted] = {}
        self._start: Adapted | None = None

    def whole_adapter(self, source: ModelSource) -> Adapted | None:
        """Return a model's adapter over this process's rows of the base, or None if the model has no adapter."""
        lora = self._store.lora
        if lora is None or isinstance(source, OutsideModel) or (source and not self._store.has_adapter(source)):
            return None
        if self._start is None:
            start = lora.start(self._mesh)
            self._start = replace(start, base=_moved(start.base, self._base_device))
        return self._start if source is None else replace(self._start, factors=read_adapter(source))

    def read(self, source: ModelSource) -> Weights:
        """Return this process's rows of a model. An adapter is read once, and kept on the device."""
        if source not in self._adapters:
            whole = self.whole_adapter(source)
            if whole is None:
                return self._store.load(source, self._mesh)
            own = whole.for_rows(self._mesh)
            self._adapters[source] = replace(own, factors=_moved(own.factors, self._device, copy=True))
        return self._adapters[source]


class WorkingCopy(Protocol):
    """A model that can be run, or one rank's rows of it."""

    def load(self, masters: Weights) -> None:
        """Merge and quantise these weights, in place of the present ones."""


Model = TypeVar("Model", bound=WorkingCopy)


class TeacherCache(Generic[Model]):
    """The working copies of the most recently used teachers. An outside model always stays."""

    def __init__(
        self, capacity: int | None, reader: ModelReader, spec: PolicySpec, new_model: Callable[[PolicySpec], Model]
    ) -> None:
        """`spec` is the student's. With no `capacity`, every teacher stays."""
        self._capacity = capacity
        self._reader = reader
        self._spec = spec
        self._new_model = new_model
        self._loaded: OrderedDict[Path, Model] = OrderedDict()
        self._outside: dict[OutsideModel, Model] = {}

    def __getitem__(self, source: Scorer) -> Model:
        """Return a teacher. It is valid until another is asked for, which may take its memory."""
        if isinstance(source, OutsideModel):
            if source not in self._outside:
                self._outside[source] = self._read_outside(source)
            return self._outside[source]
        if source not in self._loaded:
            is_full = len(self._loaded) == self._capacity
            teacher = self._loaded.popitem(last=False)[1] if is_full else self._new_model(self._spec)
            teacher.load(self._reader.read(source))
            self._loaded[source] = teacher
        self._loaded.move_to_end(source)
        return self._loaded[source]

    def _read_outside(self, source: OutsideModel) -> Model:
        teacher = self._new_model(source.spec)
        # Only the fused tier is sharded. Every rank has the whole of any other model.
        teacher.load(self._reader.read(source) if source.spec.tier == "fused" else source.weights(None))
        return teacher


def _moved(weights: Weights, device: torch.device, *, copy: bool = False) -> Weights:
    return {name: weight.to(device, copy=copy) for name, weight in weights.items()}
