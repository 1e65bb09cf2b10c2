"""The stages that score a model on held-out tasks."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from ninefold.evaluation.evaluate import EvalOptions, Evaluator, save_results
from ninefold.pipeline.cache.fingerprint import section_entries, value_entries
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.stages.common import load_for_sampling
from ninefold.pipeline.stages.teachers import Teachers
from ninefold.rl.algorithms.judging.tournament import with_judge
from ninefold.rl.models.storage.store import OutsideModel
from ninefold.rl.rollout.prompts import Cell


def evaluation_stage(
    plan: Plan,
    parts: Fingerprints,
    name: str,
    model: Stage | OutsideModel,
    cells: Sequence[Cell],
    options: EvalOptions,
    teachers: Teachers | None = None,
    *,
    served: bool = False,
    samples: int | None = None,
) -> Stage:
    """A model's scores in some cells, and its KL to each cell's teacher if there are `teachers`.

    `served` runs the weights as transformers will: as they are stored, with no rounding of activations.
    `samples` stands in for `eval.samples`.
    """
    config = plan.config
    settings = replace(config.eval, samples=samples or config.eval.samples)

    def build(job: StageJob) -> None:
        if isinstance(model, OutsideModel):
            loaded, generate = load_for_sampling(plan, job, model, model.spec)
        else:
            spec = replace(plan.spec, quantize=False) if served else plan.evaluation_spec
            loaded, generate = load_for_sampling(plan, job, job.model_of(model), spec)
        evaluator = Evaluator(
            settings,
            plan.prompts,
            plan.base.renderer,
            loaded,
            with_judge(generate, plan.judge),
            teachers=teachers.to_score(job, cells) if teachers else {},
        )
        save_results(job.folder, evaluator.evaluate(cells, options))

    is_own = isinstance(model, Stage)
    domains = [domain for domain, _ in cells]
    fingerprint = parts.stage("eval") | parts.episodes(domains, of_policy=is_own, held_out=True)
    fingerprint |= section_entries("eval", settings, without=["teacher", "frontier_samples"])
    fingerprint |= value_entries({"the cells examined": cells, "precision": plan.spec.precision})
    if is_own:
        fingerprint |= value_entries({"quant": config.quant}) | parts.activations(plan.evaluation_spec)
    fingerprint |= value_entries({f"the option {option}": True for option, is_on in asdict(options).items() if is_on})
    if teachers or not is_own:
        fingerprint |= parts.outside_teacher()
    inputs = [model] if isinstance(model, Stage) else []
    inputs += teachers.inputs(cells) if teachers else []
    return Stage(f"eval-{name}", inputs, fingerprint, build, on_main_thread=options.loss)


def frontier_stage(plan: Plan, parts: Fingerprints, start: Stage) -> Stage:
    """Several samples of the starting model on each task, at the highest effort, for its frontier."""
    highest = next(iter(plan.config.efforts))
    cells = [(domain, highest) for domain in plan.domains]
    options = EvalOptions(greedy=True, held_out_harnesses=True)
    return evaluation_stage(plan, parts, "frontier", start, cells, options, samples=plan.config.eval.frontier_samples)
