"""Reading and writing the models that a run's stages hand to one another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch.distributed.device_mesh import DeviceMesh

from ninefold.rl.models.lora import ADAPTER, Lora
from ninefold.rl.models.policy import PolicySpec, Weights
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import load_weights, save_checkpoint


@dataclass(frozen=True)
class OutsideModel:
    """A model that the run only reads, such as a larger teacher. It has its own architecture and quantisation."""

    folder: Path
    spec: PolicySpec = field(compare=False)
    weights: Callable[[DeviceMesh | None], Weights] = field(compare=False)


ModelSource = Path | OutsideModel | None
"""The folder of a model that a stage saved, an outside model, or None for the model that the run starts from."""


@dataclass(frozen=True)
class ModelStore:
    """A run's models on disk: whole transformers folders, or LoRA adapters over the starting model.

    It holds no weights until it is asked for some, so it can be sent to the ranks.
    """

    base: StartingModel
    lora: Lora | None = None
    quantized: bool = False
    """Whether the run trains with QAT, which its checkpoints record."""
    weights_only: bool = False
    """Whether that leaves activations unrounded."""

    def load(self, source: ModelSource, mesh: DeviceMesh | None = None) -> Weights:
        """Return a model's master weights. With a `mesh`, this rank's rows of each, though an adapter stays whole."""
        if source is None:
            return self.lora.start(mesh) if self.lora else self.base.load(mesh)
        if isinstance(source, OutsideModel):
            return source.weights(mesh)
        if self.lora and self.has_adapter(source):
            return self.lora.load(source, mesh)
        return load_weights(source, mesh)

    def has_adapter(self, folder: Path) -> bool:
        """Tell whether a stage saved an adapter there, and not a whole model."""
        return self.lora is not None and (folder / ADAPTER).exists()

    def save(self, folder: Path, trained: Weights) -> None:
        """Write what a learner trains: all the weights, or with LoRA the adapter's factors."""
        if self.lora:
            self.lora.save(folder, trained)
        else:
            self.save_whole(folder, trained)

    def save_whole(self, folder: Path, weights: Weights) -> None:
        """Write a transformers folder. An adapter is merged in."""
        base = self.base
        save_checkpoint(
            folder,
            base.config,
            weights,
            base.renderer,
            base.sampling,
            quantized=self.quantized,
            weights_only=self.weights_only,
        )
