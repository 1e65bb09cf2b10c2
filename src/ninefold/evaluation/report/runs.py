"""Reading a finished run's folder for the report."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold.core.errors import InputError, first_line
from ninefold.evaluation.results import ResultRow, headline_models, read_results


@dataclass(frozen=True)
class Run:
    """All that the report shows of one finished run."""

    name: str
    rows: list[ResultRow]
    stages: dict[str, dict[str, Any]]
    """Each stage's folder, seconds and token counts."""
    config: dict[str, Any]
    steps: dict[str, list[dict[str, Any]]]
    """Each training stage's metrics, a record for each step."""
    samples: dict[str, list[dict[str, Any]]]
    """Each model's sample episodes."""

    @property
    def models(self) -> list[str]:
        """The models that the score tables show. The run's final model is last."""
        return headline_models(self.rows)

    def values(self, key: str) -> list[str]:
        """Return the distinct values of a column, such as `domain`, in the order of the rows."""
        return list(dict.fromkeys(row[key] for row in self.rows))

    def row(self, model: str, domain: str, effort: str, harness: str = "seen") -> ResultRow | None:
        """Return the row with these values, if there is one."""
        wanted = {"model": model, "domain": domain, "effort": effort, "harness": harness}
        return next((row for row in self.rows if wanted.items() <= row.items()), None)

    def by_effort(self, model: str, domain: str) -> list[ResultRow]:
        """Return a model's row for each effort in a domain, under seen harnesses."""
        rows = [self.row(model, domain, effort) for effort in self.values("effort")]
        return [row for row in rows if row]


def read_run(folder: Path, name: str, key: str) -> Run:
    """Read the run in `folder`, which the setting `key` named. If its stage folders are gone, it has no samples."""
    results = read_results(folder, key)
    steps = defaultdict(list)
    for step in _read_jsonl(folder / "metrics.jsonl", key):
        steps[step["stage"]].append(step)
    samples: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for stage_name, stage in results["stages"].items():
        if stage_name.startswith("eval-"):
            model = stage_name.split("-")[1]
            samples[model] += _read_jsonl(folder / "stages" / stage["folder"] / "samples.jsonl", key)
    config_path = folder / "config.json"
    try:
        config = json.loads(config_path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot read {config_path}: {first_line(error)}") from error
    return Run(name, results["rows"], results["stages"], config, dict(steps), dict(samples))


def _read_jsonl(path: Path, key: str) -> list[dict[str, Any]]:
    """Return a file's records, or none if it does not exist."""
    try:
        if not path.exists():
            return []
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot read {path}: {first_line(error)}") from error
