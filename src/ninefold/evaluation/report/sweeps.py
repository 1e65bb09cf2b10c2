"""A folder of runs, such as `--multirun` leaves: finding them, ranking them, and telling how they differ."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ninefold.core.redaction import leaves_of
from ninefold.evaluation.report.runs import Run


def sweep_points(folder: Path) -> list[Path]:
    """Return the finished runs up to two levels below a folder. A run's own folder has none."""
    if (folder / "results.json").exists():
        return []
    results = sorted([*folder.glob("*/results.json"), *folder.glob("*/*/results.json")])
    return [path.parent for path in results if (path.parent / "stages").is_dir()]


@dataclass(frozen=True)
class Sweep:
    """The table of a sweep's runs."""

    name: str
    runs: list[Run]
    """From the best score down."""
    settings: dict[str, list[str]]
    """Each run's value, for the keys in which any two differ."""

    @classmethod
    def of(cls, name: str, runs: Sequence[Run]) -> "Sweep":
        ranked = sorted(runs, key=lambda run: -cls.final(run, "score"))
        configs = [{leaf.key: json.dumps(leaf.value) for leaf in leaves_of(run.config)} for run in ranked]
        keys = dict.fromkeys(key for config in configs for key in config if key != "run_dir")
        columns = {key: [config.get(key, "") for config in configs] for key in keys}
        return cls(name, ranked, {key: values for key, values in columns.items() if len(set(values)) > 1})

    @staticmethod
    def final(run: Run, field: str) -> float:
        """Return the mean of a field over the domains and efforts of a run's last model."""
        return fmean(row[field] for row in run.rows if row["model"] == run.models[-1] and row["harness"] == "seen")
