"""`ninefold eval`: scoring one model, on every row of a file or on an experiment's held-out tasks."""

import json
import logging
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ninefold.core import formats
from ninefold.core.disk import write_atomically
from ninefold.core.errors import InputError
from ninefold.core.redaction import redacted
from ninefold.core.settings import check_bounds
from ninefold.data.reading.reader import check_source
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.custom.family import check_envs_used
from ninefold.evaluation.evaluate import EvalOptions, Evaluator
from ninefold.evaluation.results import EvalResult, ResultRow, summarize
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import EvaluateConfig, GridConfig
from ninefold.pipeline.memory.fitting import checked_plan
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.workers import cluster_for, open_workers
from ninefold.rl.algorithms.judging.tournament import with_judge
from ninefold.rl.models.scratch import SCRATCH_MODELS
from ninefold.rl.models.storage.declarations import describe_quantization
from ninefold.rl.rollout.domains import DomainConfig, ExpertConfig
from ninefold.rl.rollout.records import record
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.training.rollout_cache import RolloutCache

REPLIES = "replies.jsonl"
_RESULTS = "results.json"
_log = logging.getLogger(__name__)


def evaluate_model(config: EvaluateConfig) -> list[ResultRow]:
    """Score the model, write the results and every reply to `out`, and return the rows."""
    check_bounds(config)
    if config.model in SCRATCH_MODELS:
        raise InputError("model: name a folder or a hub model to evaluate")
    out = _output_folder(config)
    if out and config.tasks and Path(config.tasks).resolve() == (out / REPLIES).resolve():
        raise InputError(f"out: the evaluation would replace its own tasks, {config.tasks}; choose another folder")
    temperature = _temperature(config)
    plan = prepare(_on_every_row(config), training=False)
    checked_plan(plan.memory)
    if out:
        _claim(out)
    spec = plan.evaluation_spec
    weights = f"with {describe_quantization(weights_only=spec.weights_only)}" if spec.quantize else "as it is"
    _log.info("Scoring %s %s, in %s, at temperature %g.", config.model, weights, spec.precision, temperature)
    start = time.perf_counter()
    results, rollouts = _evaluate(plan, config, temperature)
    rows = [summarize(config.model, result, config.price) for result in results]
    if out:
        settings = {key: getattr(config, key) for key in ("model", "tasks", "seed", "quant")}
        settings |= {"temperature": temperature, "precision": spec.precision}
        if spec.weights_only:
            settings["quant_activations"] = "none"
        facts = {"seconds": time.perf_counter() - start, "rows": rows, "stages": {}, "eval": settings}
        replies = "".join(json.dumps(reply) + "\n" for reply in _replies(plan, rollouts))
        write_atomically(out / REPLIES, redacted(replies))
        write_atomically(out / _RESULTS, redacted(json.dumps(formats.RESULTS.stamped(facts), indent=1)))
        _log.info("The results, and every reply with its verdict, are in %s", out)
    return rows


def _evaluate(plan: Plan, config: EvaluateConfig, temperature: float) -> tuple[list[EvalResult], list[Rollout]]:
    """Return the results, and the rollouts behind the sampled scores."""
    is_whole_file = bool(config.tasks or config.env)
    sizes = replace(config.eval, tasks=len(_row_numbers(plan)), side_tasks=None) if is_whole_file else config.eval
    options = EvalOptions(greedy=temperature > 0 and not is_whole_file, loss=True, held_out_harnesses=True)
    kept: list[Rollout] = []
    with cluster_for(plan) as cluster, open_workers(plan, cluster) as workers, tempfile.TemporaryDirectory() as scratch:
        model = workers.backend.load(None, plan.evaluation_spec)
        workers.rollouts.update_weights(model.publish())
        in_batches = RolloutCache(Path(scratch), config.checkpoint.rollouts, workers.rollouts.generate)
        generate = with_judge(in_batches.generate, plan.judge)

        def generate_and_keep(rollouts: Sequence[Rollout]) -> list[Rollout]:
            finished = generate(rollouts)
            kept.extend(rollout for rollout in finished if rollout.temperature == temperature)
            return finished

        evaluator = Evaluator(sizes, plan.prompts, plan.base.renderer, model, generate_and_keep, temperature)
        return evaluator.evaluate(plan.prompts.cells, options), kept


def _temperature(config: EvaluateConfig) -> float:
    if config.temperature is None:
        return 0.0 if (config.tasks or config.env) and config.eval.samples == 1 else 1.0
    if config.temperature == 0 and config.eval.samples > 1:
        raise InputError("eval.samples: at temperature=0 all samples are the same, so take 1")
    return config.temperature


def _on_every_row(config: EvaluateConfig) -> EvaluateConfig:
    """The config with `tasks`, all of it held out, as its only domain; or with a `verifiers` environment's own."""
    if config.tasks is None and "verifiers" not in (config.envs.get(config.env or "") or {}):
        for key in ("env", "max_tokens"):
            if getattr(config, key) is not None:
                raise InputError(f"{key}: is for `tasks`; for an experiment's own, set domains.NAME.{key}")
        return config
    if config.tasks is not None:
        check_source("tasks", config.tasks)
    if config.env is not None and config.env not in config.envs:
        raise InputError("env: must be defined in `envs`")
    general = config.domains.get("general", DomainConfig())
    env = config.env or (general.env if general.env in config.envs else None)
    check_envs_used(config.envs.keys() - FAMILIES.keys(), [env], "env")
    domain = DomainConfig(
        env=env,
        held_out=config.tasks,
        counts=general.counts,
        max_tokens=config.max_tokens or general.max_tokens,
        max_reply_tokens=general.max_reply_tokens,
        experts={effort: ExpertConfig() for effort in config.efforts},
    )
    return replace(config, domains={"general": domain}, grid=GridConfig(efforts=config.grid.efforts))


def _output_folder(config: EvaluateConfig) -> Path | None:
    if config.out is not None:
        return Path(config.out)
    scored = config.tasks or config.env
    if scored is None:
        return None
    # Exports all have the same name, so a model's is told by the folder that it is in too.
    name = "-".join([*Path(config.model).parts[-2:], Path(scored).name])
    return Path("runs", "eval-" + re.sub(r"[^\w.-]", "-", name))


def _claim(out: Path) -> None:
    """Make the folder. Only an earlier evaluation's files may be replaced."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"out: cannot write to {out}: {error.strerror}") from error
    taken = [name for name in (_RESULTS, REPLIES) if (out / name).exists()]
    if taken and not _is_evaluation(out / _RESULTS):
        raise InputError(f"out: {out} has a {taken[0]} that `ninefold eval` did not write; choose another folder")


def _is_evaluation(results: Path) -> bool:
    try:
        return {"format", "rows", "eval"} <= json.loads(results.read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def _row_numbers(plan: Plan) -> dict[str, int]:
    """Each held-out task's row in its file, by the task's key."""
    return {
        task.key: number
        for table in plan.data.tables
        for number, task in table.numbered()
        if not table.is_trained(number)
    }


def _replies(plan: Plan, rollouts: list[Rollout]) -> list[dict[str, Any]]:
    """In the file's order, and with the `task` and `response` that `ninefold score` reads."""
    numbers = _row_numbers(plan)
    replies = [{"task": numbers.get(rollout.task.key)} | _reply(rollout, plan.base.renderer) for rollout in rollouts]
    return sorted(replies, key=lambda reply: (reply["domain"], reply["effort"], reply["task"] or 0))


def _reply(rollout: Rollout, renderer: Renderer) -> dict[str, Any]:
    sampled = [segment.tokens[place] for segment in rollout.segments for place in segment.sampled]
    return {
        "system": rollout.task.system,
        "prompt": rollout.task.prompt,
        "response": renderer.thinking_prefix
        + renderer.text([token for token in sampled if token not in renderer.stop_ids]),
        "answer": rollout.task.data.get("answer"),
        "cut_off": rollout.cut_off,
        "unreadable": rollout.unreadable,
        "crashed": rollout.crashed,
    } | record(rollout, renderer)
