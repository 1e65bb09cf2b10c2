"""The baseline that merges experts with no training: the mean of their weights."""

from collections.abc import Sequence
from pathlib import Path

from ninefold.rl.algorithms.workbench import Workbench
from ninefold.rl.models.checkpoint import save_checkpoint


def run_average(bench: Workbench, experts: Sequence[Path], folder: Path) -> None:
    """Masters are averaged, and quantised afterwards as any others are."""
    mean = {name: weight / len(experts) for name, weight in bench.weights(experts[0]).items()}
    for expert in experts[1:]:
        for name, weight in bench.weights(expert).items():
            mean[name].add_(weight, alpha=1 / len(experts))
    save_checkpoint(folder / "model", bench.policy.spec.config, mean, bench.renderer)
