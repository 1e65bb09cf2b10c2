"""A finished run, as the report reads it."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold.core.errors import InputError, first_line
from ninefold.evaluation.results import ResultRow, headline_models, read_results


@dataclass(frozen=True)
class Run:
    name: str
    rows: list[ResultRow]
    stages: dict[str, dict[str, Any]]
    config: dict[str, Any]
    steps: dict[str, list[dict[str, Any]]]
    """Each training stage's metrics."""
    samples: dict[str, list[dict[str, Any]]]
    """By model."""

    @property
    def models(self) -> list[str]:
        return headline_models(self.rows)

    def values(self, key: str) -> list[str]:
        return list(dict.fromkeys(row[key] for row in self.rows))

    def row(self, model: str, domain: str, effort: str, harness: str = "seen") -> ResultRow | None:
        wanted = {"model": model, "domain": domain, "effort": effort, "harness": harness}
        return next((row for row in self.rows if wanted.items() <= row.items()), None)

    def by_effort(self, model: str, domain: str) -> list[ResultRow]:
        return [row for effort in self.values("effort") if (row := self.row(model, domain, effort))]


def read_run(folder: Path, name: str, key: str) -> Run:
    """`key` is the setting that names the folder. Stage folders may have been deleted, which loses only samples."""
    results, steps, samples = read_results(folder, key), defaultdict(list), defaultdict[str, list](list)
    for step in _lines(folder / "metrics.jsonl", key):
        steps[step["stage"]].append(step)
    for stage, facts in results["stages"].items():
        if stage.startswith("eval-"):
            samples[stage.split("-")[1]] += _lines(folder / "stages" / facts["folder"] / "samples.jsonl", key)
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot read {folder / 'config.json'}: {first_line(error)}") from error
    return Run(name, results["rows"], results["stages"], config, dict(steps), dict(samples))


def _lines(path: Path, key: str) -> list[dict[str, Any]]:
    try:
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot read {path}: {first_line(error)}") from error
