"""`ninefold show`: print a run's sample trajectories, or what a harness presents."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ninefold.cli.launch import launch
from ninefold.cli.printing import escape_controls
from ninefold.core import seeds
from ninefold.core.errors import InputError, first_line
from ninefold.core.settings import check_bounds, setting
from ninefold.core.user_code.targets import user_code_errors
from ninefold.data.reading.reader import ReadConfig, RowReader, read_rows
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.general import answer_format
from ninefold.envs.task_files import read_numbered_tasks
from ninefold.envs.types import Task
from ninefold.harnesses.harness import FORMS

_HEADING = "=== {domain} / {effort} / {harness}: score {score:g}, {tokens} tokens, {stop} ({reason})"


@dataclass
class ShowConfig:
    """The keys of `ninefold show`. It needs either `run_dir` or `harness`."""

    run_dir: str | None = None
    """The folder of the run whose sample trajectories are printed."""
    stage: str | None = None
    """The stage to take them from. With null, the student's evaluation, or else the latest stage."""
    domain: str | None = None
    """Print only this domain's trajectories. With null, every domain's."""
    effort: str | None = None
    """Print only this effort's trajectories. With null, every effort's."""
    count: int = setting(1, at_least=1)
    """How many trajectories to print for each domain and effort."""
    harness: str | None = None
    """The harness whose prompt is printed, in place of `run_dir`: a preset, a YAML file or `sampled`."""
    form: str = setting("terse", choices=FORMS)
    """Which form of the harness's prompt and tool declarations to print."""
    modules: dict[str, Any] = field(default_factory=dict)
    """Your own harness modules by name, as in a run's `harness.modules`. The harness gets them all."""
    env: str = setting("repair", choices=FAMILIES)
    """The environment that generates the task shown under the harness."""
    level: int = setting(1, at_least=1)
    """The difficulty of the generated task."""
    seed: int = 0
    """The seed of the generated task, and of a `sampled` harness."""
    tasks: str | None = None
    """A file to take the task from. With null, the task is generated."""
    row: int = setting(0, at_least=0)
    """The row of `tasks` to show, counted from 0."""
    data: ReadConfig = field(default_factory=ReadConfig)
    """How `tasks` is read."""
    solved: bool = False
    """Whether to add the scripted solver's turns after the prompt."""


def main(words: list[str]) -> None:
    """Run the command."""
    launch("plain", ShowConfig, lambda config: print(*show(config), sep="\n"), words)


def show(config: ShowConfig) -> list[str]:
    """Return the texts to print, with their control characters escaped."""
    check_bounds(config)
    if config.harness is not None and config.run_dir is None:
        texts = [_harness_text(config, config.harness)]
    elif config.run_dir is not None and config.harness is None:
        texts = list(_trajectories(config, Path(config.run_dir)))
    else:
        raise InputError("run_dir: name the folder of a run, or else a harness with harness=")
    return [escape_controls(text) for text in texts]


def _harness_text(config: ShowConfig, harness: str) -> str:
    # Showing a run does not need these, and they load transformers.
    from ninefold.cli.commands.show_harness import render_harness
    from ninefold.harnesses.modules import load_modules

    modules, _ = load_modules(config.modules, "modules")
    with user_code_errors("modules") if modules else contextlib.nullcontext():
        task = answer_format.with_answer_format(_task(config), answer_format.DEFAULT_INSTRUCTION)
        return render_harness(harness, config.form, config.seed, task, modules, solved=config.solved)


def _task(config: ShowConfig) -> Task:
    if config.tasks is not None:
        reader = RowReader(config.data)
        tasks = read_numbered_tasks(config.tasks, reader=reader, training=False)
        reader.check_columns()
        left_out = reader.left_out.get(config.tasks, {})
        if config.row in left_out:
            raise InputError(f"row: row {config.row} of {config.tasks} is left out: {left_out[config.row]}")
        if config.row not in tasks:
            raise InputError(f"row: {config.tasks} has rows 0 to {len(tasks) + len(left_out) - 1}")
        return tasks[config.row]
    family = FAMILIES[config.env]
    if config.level > family.max_level:
        raise InputError(f"level: must be at most {family.max_level}")
    return family.generate(seeds.stream(config.seed, "show"), config.level)


def _trajectories(config: ShowConfig, run_dir: Path) -> Iterator[str]:
    try:
        files = _sample_files(run_dir)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"run_dir: cannot read the stages of {run_dir}: {first_line(error)}") from error
    if not files:
        raise InputError(f"run_dir: {config.run_dir} has no finished stage with trajectories")
    default_stage = "eval-student" if "eval-student" in files else list(files)[-1]
    stage = config.stage or default_stage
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
    by_cell = defaultdict(list)
    for sample in samples:
        by_cell[sample["domain"], sample["effort"]].append(sample)
    for cell_samples in by_cell.values():
        for sample in cell_samples[: config.count]:
            yield f"{_HEADING.format(**sample)}\n{sample['text']}\n"


def _sample_files(run_dir: Path) -> dict[str, Path]:
    """Each stage's file of samples. Of a stage's versions, it takes the one behind the results, or else the newest."""
    manifests = sorted(run_dir.glob("stages/*/stage.json"), key=lambda path: path.stat().st_mtime)
    folders = {json.loads(path.read_text())["name"]: path.parent for path in manifests}
    results = run_dir / "results.json"
    if results.exists() and folders:
        stages = json.loads(results.read_text())["stages"]
        folders |= {name: run_dir / "stages" / stage["folder"] for name, stage in stages.items()}
    files = {name: folder / "samples.jsonl" for name, folder in folders.items()}
    return {name: path for name, path in files.items() if path.exists() and path.stat().st_size}
