"""The stages that score a model on held-out tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from ninefold.evaluation.evaluate import EvalOptions, Evaluator, save_results
from ninefold.pipeline.cache.fingerprint import section_entries, value_entries
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.stages.common import load_for_sampling
from ninefold.rl.algorithms.judging.tournament import with_judge
from ninefold.rl.rollout.prompts import Cell


def evaluation_stage(
    plan: Plan,
    parts: Fingerprints,
    name: str,
    model: Stage,
    cells: Sequence[Cell],
    options: EvalOptions,
    teachers: Mapping[Cell, Stage] | None = None,
    *,
    served: bool = False,
) -> Stage:
    """A model's scores in some cells, and its KL to each cell's teacher if there are `teachers`.

    `served` runs the weights as transformers will: as they are stored, with no rounding of activations.
    """
    config = plan.config
    teachers = teachers or {}

    def build(job: StageJob) -> None:
        spec = replace(plan.spec, quantize=False) if served else plan.evaluation_spec
        loaded, generate = load_for_sampling(plan, job, job.model_of(model), spec)
        evaluator = Evaluator(
            config.eval,
            plan.prompts,
            plan.base.renderer,
            loaded,
            with_judge(generate, plan.judge),
            teachers={cell: job.model_of(teacher) for cell, teacher in teachers.items()},
        )
        save_results(job.folder, evaluator.evaluate(cells, options))

    fingerprint = parts.stage("eval") | parts.episodes([domain for domain, _ in cells], held_out=True)
    fingerprint |= section_entries("eval", config.eval) | value_entries(
        {"quant": config.quant, "the cells examined": cells}
    )
    fingerprint |= parts.activations(plan.evaluation_spec)
    fingerprint |= value_entries({f"the option {option}": True for option, is_on in asdict(options).items() if is_on})
    return Stage(f"eval-{name}", [model, *teachers.values()], fingerprint, build, on_main_thread=options.loss)
