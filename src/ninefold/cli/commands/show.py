"""`ninefold show`: print a run's held-out samples or training rollouts, or what a harness presents."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ninefold.cli.commands import show_rollouts
from ninefold.cli.launch import launch
from ninefold.cli.printing import escape_controls
from ninefold.core import seeds
from ninefold.core.disk import read_json
from ninefold.core.errors import InputError, first_line
from ninefold.core.settings import check_bounds, setting
from ninefold.core.user_code.targets import user_code_errors
from ninefold.data.reading.reader import ReadConfig, RowReader, read_rows
from ninefold.envs.catalog import build_families
from ninefold.envs.custom.family import check_envs_used, family_errors
from ninefold.envs.general import answer_format
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.task_files import read_numbered_tasks
from ninefold.envs.types import Task, TaskFamily
from ninefold.harnesses.harness import FORMS

_HEADING = "=== held out: {domain} / {effort} / {harness}: score {score:g}, {tokens} tokens, {stop} ({reason})"


@dataclass
class ShowConfig:
    """The keys of `ninefold show`. It needs either `run_dir` or `harness`."""

    run_dir: str | None = None
    """The folder of the run whose sample trajectories are printed."""
    stage: str | None = None
    """The stage to take them from. With null, the student's evaluation, or else the latest stage that has any."""
    step: int | None = setting(None, at_least=-1)
    """Print the training rollouts of this step, in place of held-out samples. -1 is the last. With null, `failed` and
    `contains` look for the last step that has such a rollout."""
    failed: bool | None = None
    """Print only the training rollouts that failed, or with false only those that passed. With null, both."""
    contains: str | None = None
    """Print only the training rollouts that have this text in their response or reason. With null, any."""
    domain: str | None = None
    """Print only this domain's trajectories. With null, every domain's."""
    effort: str | None = None
    """Print only this effort's trajectories. With null, every effort's."""
    count: int | None = setting(None, at_least=1)
    """How many held-out samples to print for each domain and effort, or how many training groups. With null, one
    sample, or every group."""
    harness: str | None = None
    """The harness whose prompt is printed, in place of `run_dir`: a preset, a YAML file or `sampled`."""
    form: str = setting("terse", choices=FORMS)
    """Which form of the harness's prompt and tool declarations to print."""
    modules: dict[str, Any] = field(default_factory=dict)
    """Your own harness modules by name, as in a run's `harness.modules`. The harness gets them all."""
    envs: dict[str, Any] = field(default_factory=dict)
    """Your own environments by name, as in a run."""
    env: str = "repair"
    """The environment whose task is shown under the harness: a built-in one, or one of `envs`."""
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
        is_training = (config.step, config.failed, config.contains) != (None, None, None)
        texts = list((_training_rollouts if is_training else _trajectories)(config, Path(config.run_dir)))
    else:
        raise InputError("run_dir: name the folder of a run, or else a harness with harness=")
    return [escape_controls(text) for text in texts]


def _harness_text(config: ShowConfig, harness: str) -> str:
    # Showing a run does not need these, and they load transformers.
    from ninefold.cli.commands.show_harness import render_harness
    from ninefold.harnesses.modules import load_modules

    modules, _ = load_modules(config.modules, "modules")
    families = build_families(SandboxConfig(), custom=config.envs)
    if config.env not in families:
        raise InputError(f"env: must be one of {', '.join(families)}, or be defined in `envs`")
    check_envs_used([name for name in config.envs if families[name].reads_rows], [config.env], "env")
    with (
        user_code_errors("modules") if modules else contextlib.nullcontext(),
        family_errors(families[config.env], f"envs.{config.env}"),
    ):
        task = answer_format.with_answer_format(_task(config, families), answer_format.DEFAULT_INSTRUCTION)
        family = families[task.env]
        return render_harness(harness, config.form, config.seed, family, task, modules, solved=config.solved)


def _task(config: ShowConfig, families: Mapping[str, TaskFamily]) -> Task:
    if config.tasks is not None:
        reader = RowReader(config.data)
        tasks = read_numbered_tasks(config.tasks, families, reader, config.env, training=False)
        reader.check_columns()
        left_out = reader.left_out.get(config.tasks, {})
        if config.row in left_out:
            raise InputError(f"row: row {config.row} of {config.tasks} is left out: {left_out[config.row]}")
        if config.row not in tasks:
            raise InputError(f"row: {config.tasks} has rows 0 to {len(tasks) + len(left_out) - 1}")
        return tasks[config.row]
    family = families[config.env]
    if config.level > family.max_level:
        raise InputError(f"level: must be at most {family.max_level}")
    return family.generate(seeds.stream(config.seed, "show"), config.level)


def _training_rollouts(config: ShowConfig, run_dir: Path) -> Iterator[str]:
    folders = _stage_folders(run_dir, unfinished=True)
    folders = {name: folder for name, folder in folders.items() if any(folder.glob(show_rollouts.FILES))}
    if not folders:
        raise InputError(f"run_dir: {config.run_dir} has no stored training rollouts")
    if config.stage and config.stage not in folders:
        raise InputError(f"stage: must be one of {', '.join(folders)}, which have training rollouts")

    def keeps(group: dict[str, Any], member: dict[str, Any]) -> bool:
        is_in_cell = config.domain in (None, group["domain"]) and config.effort in (None, group["effort"])
        has_text = any((config.contains or "") in member[key] for key in ("response", "reason"))
        return is_in_cell and has_text and config.failed in (None, not member["passed"])

    stage = config.stage or _latest_in_cell(list(folders), config.domain, config.effort)
    groups = show_rollouts.groups_of(folders[stage], config.step, keeps)
    yield f"{stage}: {'the stored training rollouts that match' if groups else 'no stored training rollout matches'}"
    if groups and config.step is None:
        yield show_rollouts.count_by_step(folders[stage], keeps)
    for group in groups[: config.count]:
        yield from show_rollouts.describe(group)


def _latest_in_cell(stages: list[str], domain: str | None, effort: str | None) -> str:
    """Return the last stage that may have this domain and effort. An expert has only its own."""
    for stage in reversed(stages):
        kind, *cell = stage.split("-")
        if kind != "expert" or (domain in (None, cell[0]) and effort in (None, cell[1])):
            return stage
    return stages[-1]


def _trajectories(config: ShowConfig, run_dir: Path) -> Iterator[str]:
    files = {name: folder / "samples.jsonl" for name, folder in _stage_folders(run_dir).items()}
    files = {name: path for name, path in files.items() if path.exists() and path.stat().st_size}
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
        for sample in cell_samples[: config.count or 1]:
            yield f"{_HEADING.format(**sample)}\n{sample['text']}\n"


def _stage_folders(run_dir: Path, *, unfinished: bool = False) -> dict[str, Path]:
    """Each stage's folder. Of a stage's versions, it takes the one behind the results, or else the newest.

    With `unfinished`, a run that has not ended gives the stages that it has begun since.
    """
    try:
        manifests = sorted(run_dir.glob("stages/*/stage.json"), key=_written)
        folders = {json.loads(path.read_text())["name"]: path.parent for path in manifests}
        results = run_dir / "results.json"
        if results.exists() and folders:
            stages = json.loads(results.read_text())["stages"]
            folders |= {name: run_dir / "stages" / stage["folder"] for name, stage in stages.items()}
        if unfinished and not (read_json(run_dir / "stages/last_config.json") or {}).get("finished"):
            ended = _written(results) if results.exists() else 0
            for begun in sorted(run_dir.glob("stages/*/fingerprint.json"), key=_written):
                if _written(begun) > ended:
                    name = begun.parent.name.rpartition("-")[0]
                    folders.pop(name, None)
                    folders[name] = begun.parent
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"run_dir: cannot read the stages of {run_dir}: {first_line(error)}") from error
    return folders


def _written(path: Path) -> float:
    return path.stat().st_mtime
