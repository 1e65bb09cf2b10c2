"""Printing a run's sample trajectories for a person to read."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ninefold.envs.jsonl import read_rows
from ninefold.errors import InputError
from ninefold.settings import check_bounds, setting

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HEADING = "=== {domain} / {effort} / {harness}: score {score:g}, {tokens} tokens, {stop} ({reason})"


@dataclass
class ShowConfig:
    run_dir: str | None = None
    stage: str | None = None
    """By default the student's evaluation, or in an unfinished run the latest stage."""
    domain: str | None = None
    effort: str | None = None
    count: int = setting(1, least=1)
    """For each domain and effort."""


def trajectories(config: ShowConfig) -> Iterator[str]:
    check_bounds(config)
    if config.run_dir is None:
        raise InputError("run_dir: name the folder of a run")
    files = _sample_files(Path(config.run_dir))
    if not files:
        raise InputError(f"run_dir: {config.run_dir} has no finished stage with trajectories")
    stage = config.stage or ("eval-student" if "eval-student" in files else list(files)[-1])
    if stage not in files:
        raise InputError(f"stage: must be one of {', '.join(files)}")
    samples = read_rows(files[stage], dict)
    for key, wanted in (("domain", config.domain), ("effort", config.effort)):
        present = dict.fromkeys(sample[key] for sample in samples)
        if wanted is not None and wanted not in present:
            raise InputError(f"{key}: {stage} has only {', '.join(present)}")
        samples = [sample for sample in samples if wanted in (None, sample[key])]
    # A training stage's latest samples are its most telling.
    samples.sort(key=lambda sample: -sample.get("step", 0))
    for cell in dict.fromkeys((sample["domain"], sample["effort"]) for sample in samples):
        for sample in [s for s in samples if (s["domain"], s["effort"]) == cell][: config.count]:
            # A model's text must not drive the terminal.
            yield _CONTROL.sub(lambda match: ascii(match[0])[1:-1], f"{_HEADING.format(**sample)}\n{sample['text']}\n")


def _sample_files(run_dir: Path) -> dict[str, Path]:
    """By stage name. Of several versions of a stage, the one behind the results, or else the newest."""
    manifests = sorted(run_dir.glob("stages/*/stage.json"), key=lambda path: path.stat().st_mtime)
    folders = {json.loads(path.read_text())["name"]: path.parent for path in manifests}
    if (results := run_dir / "results.json").exists() and folders:
        stages = json.loads(results.read_text())["stages"]
        folders |= {name: run_dir / "stages" / stage["folder"] for name, stage in stages.items()}
    files = {name: folder / "samples.jsonl" for name, folder in folders.items()}
    return {name: path for name, path in files.items() if path.exists() and path.stat().st_size}
