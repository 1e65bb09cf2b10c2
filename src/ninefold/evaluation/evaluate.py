"""Sampling a model on held-out tasks."""

import contextlib
import itertools
import json
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ninefold.core import formats, seeds
from ninefold.core.errors import ServiceLost
from ninefold.core.settings import setting
from ninefold.distill.teachers import Teachers, divergence, log_ratios
from ninefold.envs.catalog import can_be_shown
from ninefold.envs.types import Task
from ninefold.evaluation.results import EpisodeResult, EvalResult
from ninefold.harnesses.demonstrations import DemonstrationSpec, Demonstrator, SolverFailed
from ninefold.harnesses.tokens.segments import Segment
from ninefold.rl.algorithms.workbench import Cell, Workbench
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy
from ninefold.rl.rollout.buffer import in_groups
from ninefold.rl.rollout.records import SAMPLES, record, write_lines
from ninefold.rl.rollout.types import Rollout, Stop, scored

_SAMPLES_PER_CELL = 4


@dataclass
class EvalConfig:
    tasks: int = setting(256, least=1)
    side_tasks: int | None = setting(None, least=1)
    """The warm-up, the export and held-out harnesses get only the first so many."""
    samples: int = setting(1, least=1)
    """For each task. More than one adds pass@k."""
    greedy: bool = True
    kl_tasks: int = setting(128, least=1)
    loss_tasks: int = setting(64, least=0)
    expert_harnesses: bool = False
    """Examine the experts under held-out harnesses too."""


def evaluate(
    bench: Workbench,
    config: EvalConfig,
    cells: Sequence[Cell],
    *,
    temperature: float = 1.0,
    greedy: bool = False,
    loss: bool = False,
    held_out_harnesses: bool = False,
    side: bool = False,
    teachers: Teachers | None = None,
    played: list[Rollout] | None = None,
) -> list[EvalResult]:
    """Examine the bench's policy, with no budget.

    `teachers` adds the KL to each cell's. `played` receives the rollouts behind the scores.
    """
    held_out_harnesses = held_out_harnesses and bench.rotation.holds_out
    exams = []
    for domain, group in itertools.groupby(cells, operator.itemgetter(0)):
        own, tasks = list(group), bench.tasks(domain, "held_out", config.tasks)[: config.side_tasks if side else None]
        seen = _sit(bench, own, tasks, played, temperature=temperature, samples=config.samples)
        best = _sit(bench, own, tasks if greedy and config.greedy else [], temperature=0)
        few = tasks[: config.side_tasks] if held_out_harnesses else []
        unseen = _sit(bench, own, few, played, held_out_harness=True, temperature=temperature, samples=config.samples)
        for cell in own:
            teacher = teachers[cell] if teachers else None
            exams.append(exam := _exam(bench, cell, "seen", seen[cell], teacher))
            exam.greedy = list(map(_attempt, scored(best[cell])))
            if loss:
                exam.loss = _loss(bench, cell, tasks[: config.loss_tasks])
            if teacher:
                firsts = _one_for_each_task(scored(seen[cell]))
                rows = [row for rollout in firsts[: config.kl_tasks] for row in rollout.rows()]
                exam.kl = divergence(bench.policy, teacher, rows)
            if held_out_harnesses:
                exams.append(_exam(bench, cell, "held_out", unseen[cell], teacher))
    return exams


def save_exams(folder: Path, exams: Sequence[EvalResult]) -> None:
    (folder / "exams.json").write_text(
        json.dumps({"format": formats.EVALUATION.version, "exams": [asdict(exam) for exam in exams]})
    )
    write_lines(folder / SAMPLES, (sample for exam in exams for sample in exam.samples))


def load_exams(folder: Path) -> list[EvalResult]:
    return [
        EvalResult(**exam | {key: [EpisodeResult(*attempt) for attempt in exam[key]] for key in ("sampled", "greedy")})
        for exam in json.loads((folder / "exams.json").read_text())["exams"]
    ]


def billed(segments: Sequence[Segment]) -> tuple[int, int, int]:
    """Input, cached and output tokens, as a service would count them if each turn were a request."""
    read = cached = written = 0
    for segment in segments:
        known = position = 0
        for sampled, run in itertools.groupby(segment.kinds, bool):
            length = len(list(run))
            if sampled:
                read, cached, written = read + position - known, cached + known, written + length
                known = position + length
            position += length
    return read, cached, written


def _sit(
    bench: Workbench, cells: list[Cell], tasks: Sequence[Task], sink: list[Rollout] | None = None, **options: Any
) -> dict[Cell, list[Rollout]]:
    """A task's efforts are sampled side by side, so they share a system prompt and wait once for the longest."""
    rollouts = [rollout for cell in cells for rollout in bench.exam(cell, tasks, **options)]
    played = bench.assess(sorted(rollouts, key=lambda rollout: rollout.group)) if rollouts else []
    if sink is not None:
        sink += played
    return {cell: [rollout for rollout in played if (rollout.domain, rollout.effort) == cell] for cell in cells}


def _exam(
    bench: Workbench, cell: Cell, harness: str, played: list[Rollout], teacher: Policy | None = None
) -> EvalResult:
    rollouts = scored(played)
    if not rollouts:
        raise ServiceLost(f"every episode of the evaluation in {cell[0]} lost a service: {played[0].crash}")
    samples = []
    for rollout in _one_for_each_task(rollouts)[:_SAMPLES_PER_CELL]:
        rows = rollout.rows()
        ratios = torch.cat(log_ratios(bench.policy, teacher, rows)).tolist() if teacher and rows else None
        samples.append(record(rollout, bench.renderer, ratios))
    return EvalResult(*cell, harness, list(map(_attempt, rollouts)), samples=samples, lost=len(played) - len(rollouts))


def _one_for_each_task(rollouts: list[Rollout]) -> list[Rollout]:
    return [group[0] for group in in_groups(rollouts)]


def _attempt(rollout: Rollout) -> EpisodeResult:
    task, state, verdict = rollout.task, rollout.state, rollout.verdict
    assert verdict is not None
    return EpisodeResult(
        task.key,
        task.env,
        rollout.harness.style,
        verdict.score,
        verdict.passed,
        rollout.spent,
        rollout.stop not in (Stop.BUDGET, Stop.CAP),
        *billed(rollout.segments),
        state.calls,
        state.malformed_calls,
        state.repeated_calls,
        rollout.unreadable,
        rollout.crashed,
    )


def _loss(bench: Workbench, cell: Cell, tasks: Sequence[Task]) -> float | None:
    """The mean negative log-probability of the solver's tokens, or None with no solver."""
    demonstrator, families = Demonstrator(bench.renderer, bench.max_context), bench.domains[cell[0]].source.families
    rows: list[TrainingSample] = []
    for task in tasks:
        rng = seeds.stream(bench.seed, "loss", task.key)
        if can_be_shown(family := families[task.env], task):
            with contextlib.suppress(SolverFailed):
                brief = DemonstrationSpec(task, bench.rotation.draw(rng), bench.efforts[cell[1]], rng.random(), ())
                rows += [TrainingSample(each.tokens, each.sampled) for each in demonstrator.attempt(family, brief)]
    rows = [row for row in rows if row.trained]
    return -float(torch.cat(bench.policy.logprobs(rows, 1.0)).mean()) if rows else None
