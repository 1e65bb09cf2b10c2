"""The baseline that merges experts with no training: the mean of their weights."""

from collections.abc import Sequence
from pathlib import Path

from ninefold.rl.models.storage.store import ModelStore


def save_average(store: ModelStore, experts: Sequence[Path], folder: Path) -> None:
    """Write the mean of the experts' master weights. It is quantised afterwards, as any other model is."""
    mean = {name: weight / len(experts) for name, weight in store.load(experts[0]).items()}
    for expert in experts[1:]:
        for name, weight in store.load(expert).items():
            mean[name].add_(weight, alpha=1 / len(experts))
    store.save_whole(folder, mean)
