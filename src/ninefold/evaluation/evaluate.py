"""Scoring a model on held-out tasks, with no token budget."""

import contextlib
import itertools
import json
import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from ninefold.core import formats, seeds
from ninefold.core.errors import ServiceLost
from ninefold.core.settings import setting
from ninefold.distill.teachers import Teacher, kl_to_teacher, log_ratios
from ninefold.envs.types import Task
from ninefold.evaluation.results import EpisodeResult, EvalResult
from ninefold.harnesses.demonstrations import DemonstrationSpec, Demonstrator, SolverFailed
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.storage.store import OutsideModel
from ninefold.rl.rollout.buffer import in_groups
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.rollout.records import SAMPLES, record, write_lines
from ninefold.rl.rollout.types import Rollout, Stop, scored
from ninefold.rl.training.learners.base import LoadedModel

_FILE = "exams.json"
_SAMPLES_PER_CELL = 4
_log = logging.getLogger(__name__)


@dataclass
class EvalConfig:
    """Evaluation of each model on held-out tasks."""

    tasks: int = setting(256, at_least=1)
    """Held-out tasks for each domain."""
    side_tasks: int | None = setting(None, at_least=1)
    """The warm-up, the export and held-out harnesses get only the first so many tasks. With null, all."""
    samples: int = setting(1, at_least=1)
    """Rollouts of each task. More than one adds pass@k."""
    frontier_samples: int = setting(8, at_least=0)
    """The starting model's rollouts of each task, from which its frontier of score against tokens is found. With 0,
    the results have none."""
    greedy: bool = True
    """Whether each task is also run with greedy decoding."""
    kl_tasks: int = setting(128, at_least=1)
    """Tasks on which a merged model's KL to its teacher is measured."""
    loss_tasks: int = setting(64, at_least=0)
    """Tasks on which the starting model's loss on the scripted solution is measured."""
    expert_harnesses: bool = False
    """Whether the experts are evaluated under held-out harnesses too."""
    teacher: bool = True
    """Whether `mopd.teacher` is sampled and scored too."""


@dataclass(frozen=True)
class EvalOptions:
    """What one evaluation measures, beside the sampled score. The names are stored in fingerprints."""

    greedy: bool = False
    loss: bool = False
    held_out_harnesses: bool = False
    side: bool = False
    """Take only `side_tasks`."""


@dataclass(frozen=True)
class Evaluator:
    """Evaluates one loaded model."""

    config: EvalConfig
    prompts: PromptBuilder
    renderer: Renderer
    model: LoadedModel
    generate: Generate
    """Samples from the model, and has the judge score what is left to it."""
    temperature: float = 1.0
    teachers: Mapping[Cell, Teacher] = field(default_factory=dict)
    """With these, each cell's result has the KL to its teacher."""

    def evaluate(self, cells: Sequence[Cell], options: EvalOptions) -> list[EvalResult]:
        """Return each cell's result under the training harnesses, and under held-out ones if that is asked for."""
        results = []
        for domain, own_cells in itertools.groupby(cells, operator.itemgetter(0)):
            tasks = self.prompts.tasks(domain, "held_out", self.config.tasks)
            if options.side:
                tasks = tasks[: self.config.side_tasks]
            results += self._evaluate_domain(list(own_cells), tasks, options)
        return results

    def _evaluate_domain(self, cells: list[Cell], tasks: Sequence[Task], options: EvalOptions) -> list[EvalResult]:
        config = self.config
        greedy_tasks = tasks if options.greedy and config.greedy else []
        # An environment that brings its own agent meets no harness, held out or not.
        families = self.prompts.domains[cells[0][0]].source.families
        harnessed = [task for task in tasks if not families[task.env].brings_agent]
        has_held_out = options.held_out_harnesses and self.prompts.rotation.holds_out and bool(harnessed)
        held_out_tasks = harnessed[: config.side_tasks] if has_held_out else []

        seen = self._sample(cells, tasks, self.temperature, config.samples)
        greedy = self._sample(cells, greedy_tasks, temperature=0, samples=1)
        held_out = self._sample(cells, held_out_tasks, self.temperature, config.samples, held_out_harness=True)

        results = []
        for cell in cells:
            result = self._result(cell, "seen", seen[cell])
            result.greedy = [_episode_result(rollout) for rollout in scored(greedy[cell])]
            if options.loss:
                result.loss = self._solver_loss(cell, tasks[: config.loss_tasks])
            if cell in self.teachers:
                rollouts = _one_for_each_task(scored(seen[cell]))[: config.kl_tasks]
                samples = [sample for rollout in rollouts for sample in rollout.training_samples()]
                if isinstance(self.teachers[cell], OutsideModel):
                    _log.info("Measuring the KL to the teacher, on %d episodes.", len(rollouts))
                result.kl = kl_to_teacher(self.model, self.teachers[cell], samples)
            results.append(result)
            if has_held_out:
                results.append(self._result(cell, "held_out", held_out[cell]))
        return results

    def _sample(
        self, cells: list[Cell], tasks: Sequence[Task], temperature: float, samples: int, held_out_harness: bool = False
    ) -> dict[Cell, list[Rollout]]:
        rollouts = []
        for cell in cells:
            rollouts += self.prompts.for_evaluation(
                cell, tasks, held_out_harness=held_out_harness, temperature=temperature, samples=samples
            )
        # A task's efforts go side by side, so that they share a system prompt and wait once for the longest.
        rollouts.sort(key=lambda rollout: rollout.group)
        finished = self.generate(rollouts) if rollouts else []
        return {cell: [rollout for rollout in finished if (rollout.domain, rollout.effort) == cell] for cell in cells}

    def _result(self, cell: Cell, harness: str, finished: list[Rollout]) -> EvalResult:
        rollouts = scored(finished)
        if not rollouts:
            raise ServiceLost(f"every episode of the evaluation in {cell[0]} lost a service: {finished[0].crash}")
        shown = []
        for rollout in _one_for_each_task(rollouts)[:_SAMPLES_PER_CELL]:
            samples = rollout.training_samples()
            ratios = None
            if samples and cell in self.teachers:
                ratios = torch.cat(log_ratios(self.model, self.teachers[cell], samples)).tolist()
            shown.append(record(rollout, self.renderer, ratios, previews=True))
        episodes = [_episode_result(rollout) for rollout in rollouts]
        return EvalResult(*cell, harness, episodes, samples=shown, lost=len(finished) - len(rollouts))

    def _solver_loss(self, cell: Cell, tasks: Sequence[Task]) -> float | None:
        """Return the mean negative log-probability of the scripted solver's tokens, or None with no solver."""
        domain, effort = cell
        prompts = self.prompts
        demonstrator = Demonstrator(self.renderer, prompts.max_context)
        segments: list[Segment] = []
        for task in tasks:
            rng = seeds.stream(prompts.seed, "loss", task.key)
            family = prompts.domains[domain].source.families[task.env]
            if family.can_be_shown(task):
                spec = DemonstrationSpec(task, prompts.rotation.draw(rng), prompts.efforts[effort], rng.random(), ())
                with contextlib.suppress(SolverFailed):
                    segments += demonstrator.attempt(family, spec)
        samples = [TrainingSample(segment.tokens, segment.sampled) for segment in segments if segment.sampled]
        return -float(torch.cat(self.model.logprobs(samples)).mean()) if samples else None


def save_results(folder: Path, results: Sequence[EvalResult]) -> None:
    """Store an evaluation in its stage's folder."""
    saved = formats.EVALUATION.stamped({"exams": [asdict(result) for result in results]})
    (folder / _FILE).write_text(json.dumps(saved))
    write_lines(folder / SAMPLES, (sample for result in results for sample in result.samples))


def load_results(folder: Path) -> list[EvalResult]:
    """Read what `save_results` stored."""
    saved = json.loads((folder / _FILE).read_text())
    formats.EVALUATION.check(saved, folder)
    results = []
    for fields in saved["exams"]:
        episodes = {key: [EpisodeResult(*episode) for episode in fields[key]] for key in ("sampled", "greedy")}
        results.append(EvalResult(**fields | episodes))
    return results


def billed(segments: Sequence[Segment]) -> tuple[int, int, int]:
    """Count input, cached and output tokens, as a service would if each turn were a request."""
    inputs = 0
    cached = 0
    outputs = 0
    for segment in segments:
        prefix = 0
        position = 0
        for is_sampled, run in itertools.groupby(segment.kinds, bool):
            length = len(list(run))
            if is_sampled:
                inputs += position - prefix
                cached += prefix
                outputs += length
                prefix = position + length
            position += length
    return inputs, cached, outputs


def _one_for_each_task(rollouts: list[Rollout]) -> list[Rollout]:
    return [group[0] for group in in_groups(rollouts)]


def _episode_result(rollout: Rollout) -> EpisodeResult:
    verdict = rollout.verdict
    assert verdict is not None
    return EpisodeResult(
        rollout.task.key,
        rollout.task.env,
        rollout.harness.style,
        verdict.score,
        verdict.passed,
        rollout.spent,
        rollout.stop not in (Stop.BUDGET, Stop.CAP),
        *billed(rollout.segments),
        rollout.state.calls,
        rollout.state.malformed_calls,
        rollout.state.repeated_calls,
        rollout.unreadable,
        rollout.crashed,
    )
