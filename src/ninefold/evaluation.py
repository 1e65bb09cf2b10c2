"""Sampling a model on held-out tasks."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ninefold.config import EvalConfig
from ninefold.distill.teachers import Teachers, divergence
from ninefold.errors import InputError
from ninefold.results import Attempt, Exam
from ninefold.rl.rollout.records import SAMPLES, record, write_lines
from ninefold.rl.rollout.types import Rollout, Stop
from ninefold.rl.stages.workbench import Cell, Workbench

FORMAT = 1
_SAMPLES_PER_CELL = 4


def evaluate(
    bench: Workbench,
    config: EvalConfig,
    cells: Sequence[Cell],
    *,
    greedy: bool = False,
    held_out_harnesses: bool = False,
    teachers: Teachers | None = None,
) -> list[Exam]:
    """Examine the bench's policy at temperature 1, with no budget. `teachers` adds the KL to each cell's."""
    exams = []
    for cell in cells:
        tasks = bench.tasks(cell[0], "held_out", config.tasks)
        rollouts = bench.assess(bench.exam(cell, tasks))
        exam = _exam(bench, cell, "seen", rollouts)
        if greedy and config.greedy:
            exam.greedy = _attempts(bench.assess(bench.exam(cell, tasks, temperature=0)))
        if teachers:
            rows = [row for rollout in rollouts[: config.kl_tasks] for row in rollout.rows()]
            exam.kl = divergence(bench.policy, teachers[cell], rows)
        exams.append(exam)
        if held_out_harnesses:
            exams.append(_exam(bench, cell, "held_out", bench.assess(bench.exam(cell, tasks, held_out_harness=True))))
    return exams


def save_exams(folder: Path, exams: Sequence[Exam]) -> None:
    (folder / "exams.json").write_text(json.dumps({"format": FORMAT, "exams": [asdict(exam) for exam in exams]}))
    write_lines(folder / SAMPLES, (sample for exam in exams for sample in exam.samples))


def load_exams(folder: Path) -> list[Exam]:
    return [
        Exam(**exam | {key: [Attempt(*attempt) for attempt in exam[key]] for key in ("sampled", "greedy")})
        for exam in json.loads((folder / "exams.json").read_text())["exams"]
    ]


def _exam(bench: Workbench, cell: Cell, harness: str, rollouts: list[Rollout]) -> Exam:
    if not rollouts:
        raise InputError(f"judge: none of its ratings in {cell[0]} could be read; run the command again to go on")
    samples = [record(rollout, bench.codec) for rollout in rollouts[:_SAMPLES_PER_CELL]]
    return Exam(*cell, harness, _attempts(rollouts), samples=samples)


def _attempts(rollouts: list[Rollout]) -> list[Attempt]:
    return [Attempt(r.task.key, r.harness.style, r.score, r.spent, r.stop is Stop.FINISHED) for r in rollouts]
