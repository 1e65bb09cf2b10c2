"""Each stage, with exactly the settings and inputs whose change must redo it."""

import gc
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ninefold.core import seeds
from ninefold.core.settings import known
from ninefold.distill.average import run_average
from ninefold.distill.mopd import run_mopd
from ninefold.distill.teachers import Teachers
from ninefold.distill.warmup import run_trajectories, run_warmup
from ninefold.envs.types import Task
from ninefold.evaluation.evaluate import evaluate, save_exams
from ninefold.pipeline.cache.fingerprint import Fingerprint, named, section
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.cache.folders import Artifact, StageFolders
from ninefold.pipeline.cache.migration import FirstRelease
from ninefold.pipeline.cache.stage_cache import SCRATCH, StageCache
from ninefold.pipeline.plan import Plan
from ninefold.rl.algorithms.budgeting import run_budgets
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.policy_gradient import (
    Problems,
    joint_problems,
    joint_schedule,
    joint_steps,
    run_reinforcement,
    schedule,
)
from ninefold.rl.algorithms.pretraining import run_pretraining
from ninefold.rl.algorithms.sft import run_sft
from ninefold.rl.algorithms.stalls import diagnose
from ninefold.rl.algorithms.teacher_episodes import read_episodes, run_teacher
from ninefold.rl.algorithms.workbench import Cell, Workbench
from ninefold.rl.inference.clients.types import LLMClient
from ninefold.rl.models.checkpoint import save_checkpoint
from ninefold.rl.models.export import describe_efforts, export, export_dtype
from ninefold.rl.models.hardware import return_freed_memory
from ninefold.rl.models.policy import Policy

_log = logging.getLogger(__name__)


class Recipe:
    def __init__(self, plan: Plan, bench: Workbench, store: StageCache | None = None) -> None:
        self._plan = plan
        self._config = config = plan.config
        self._bench = bench
        if store is None:
            folders = StageFolders(Path(config.run_dir), Path(config.reuse) if config.reuse else None)
            store = StageCache(folders, FirstRelease(plan, bench, folders).differences)
        self.store = store
        self._parts = Fingerprints(plan, store.folders.digests)
        self.stalls: dict[str, str] = {}
        """Why each RL stage that learnt nothing did so."""

    def teacher(self, domain: str, chat: LLMClient) -> Artifact:
        config = self._config.teacher
        # The episodes are stored in the student's tokens.
        fingerprint = self._parts.chat("teacher", config, without=["batch"]) | self._parts.tokenizer
        fingerprint |= self._parts.episodes([domain], of_policy=False, judged=False)
        build = partial(run_teacher, self._bench, config, chat, domain)
        return self._stage(f"teacher-{domain}", fingerprint, [], build)

    def pretrain(self) -> Artifact:
        plan, config = self._plan, self._config

        def build(folder: Path) -> None:
            run_pretraining(self._bench, config.pretrain, plan.base.weights(), plan.data.text, folder)

        fingerprint = self._parts.policy() | self._parts.model(plan.base) | self._section("pretrain")
        return self._stage("pretrain", fingerprint | self._parts.file("data.text", str(config.data.text)), [], build)

    def base(self) -> Artifact:
        """The model as it came, with its markers."""
        plan = self._plan

        def build(folder: Path) -> None:
            if plan.lora:
                plan.lora.save(folder / "model", plan.lora.start())
            else:
                save_checkpoint(folder / "model", plan.spec.config, plan.base.weights(), plan.base.renderer)

        seed = named({"seed": self._config.seed}) if plan.lora else {}
        return self._stage("base", self._parts.model(plan.base) | self._parts.adapters() | seed, [], build)

    def sft(self) -> Artifact:
        plan, config = self._plan, self._config
        table = plan.data.conversations
        fingerprint = self._parts.policy() | self._parts.model(plan.base) | self._parts.prompts | self._section("sft")
        fingerprint |= self._parts.demonstrations() | named({"max_context": plan.sft_context})
        if table:
            fingerprint |= self._parts.table("data.sft", table)
        if plan.teacher:
            fingerprint |= named({"teacher.batch": config.teacher.batch})
        pretrained = [self.pretrain()] if plan.data.text else []
        taught = [self.teacher(domain, plan.teacher) for domain in plan.domains] if plan.teacher else []

        def build(folder: Path) -> None:
            episodes = [(read_episodes(each.path), config.teacher.batch) for each in taught]
            if pretrained:
                start = self._bench.weights(_model(pretrained[0]))
            else:
                start = plan.lora.start() if plan.lora else plan.base.weights()
            run_sft(self._bench, config.sft, start, list(table or ()), episodes, folder, plan.sft_context)

        return self._stage("sft", fingerprint, taught + pretrained, build)

    def budgets(self, domain: str, sft: Artifact) -> Artifact:
        """b0 for a domain's pool, or else for the problems of its first RL stage."""
        config = self._config
        if pool := self._pool_size(domain):
            tasks = partial(self._bench.tasks, domain, "train", pool)
            return self._measured(f"budgets-{domain}", domain, {"budget.tasks": pool}, tasks, sft)
        spans = self._spans(domain)
        first = next(iter(spans.values())) if spans else range(joint_problems(config.joint, config.rl, config.domains))
        tasks = partial(self._bench.problems, domain, first)
        return self._measured(f"budgets-{domain}", domain, _problems(domain, first), tasks, sft)

    def eval_budgets(self, domain: str, sft: Artifact, like: Artifact) -> Artifact:
        """b0 for the held-out tasks, to report overruns on them."""
        count = self._config.eval.tasks
        tasks = partial(self._bench.tasks, domain, "held_out", count)
        return self._measured(f"eval-budgets-{domain}", domain, {"eval.tasks": count}, tasks, sft, like, held_out=True)

    def _more_budgets(self, stage: str, domain: str, span: range, sft: Artifact, like: Artifact) -> Artifact:
        """`like`, with b0 for a later stage's problems. So a change to that stage's steps redoes no earlier one."""
        if self._pool_size(domain):
            return like
        tasks = partial(self._bench.problems, domain, span)
        return self._measured(f"budgets-{domain}-{stage}", domain, _problems(domain, span), tasks, sft, like)

    def _measured(
        self,
        name: str,
        domain: str,
        which: Mapping[str, object],
        tasks: Callable[[], list[Task]],
        sft: Artifact,
        like: Artifact | None = None,
        *,
        held_out: bool = False,
    ) -> Artifact:
        """A stage that measures b0. `which` stands for `tasks` in its fingerprint."""
        percentile = self._config.domains[domain].budget_percentile
        own = self._config.budget if percentile is None else replace(self._config.budget, percentile=percentile)

        def build(folder: Path) -> None:
            known_already = Budgets.load(like.path) if like else None
            run_budgets(self._bench, own, domain, tasks(), _model(sft), known_already, folder)

        fingerprint = self._parts.episodes([domain], held_out=held_out, judged=False) | named(which)
        fingerprint |= section("budget", own, without=["tasks"])
        return self._stage(name, fingerprint, [sft, like] if like else [sft], build, version="budgets")

    def _pool_size(self, domain: str) -> int | None:
        """Only generated tasks are limited to a pool. RL draws on every row of a file."""
        return None if self._bench.domains[domain].file_key else self._config.budget.tasks

    def _spans(self, domain: str) -> dict[Cell, range]:
        """Each trained expert's stretch of the domain's problems. It begins where the one before ended."""
        spans = {}
        start = 0
        for effort, expert in self._config.domains[domain].experts.items():
            if self._plan.trains_experts(domain) and (domain, effort) not in self._plan.given:
                spans[domain, effort] = range(start, start + known(expert.steps) * self._config.rl.prompts)
                start = spans[domain, effort].stop
        return spans

    def chain(self, domain: str, sft: Artifact, budgets: Artifact | None) -> dict[Cell, Artifact]:
        """A domain's experts, each starting from the one before. Without `experts` in `stages`, only the given ones."""
        experts = {}
        spans = self._spans(domain)
        start = sft
        for effort in self._bench.efforts:
            cell = domain, effort
            if cell in self._plan.given:
                start = experts[cell] = self.given(cell)
            elif cell in spans:
                if budgets and spans[cell].start:
                    budgets = self._more_budgets(effort, domain, spans[cell], sft, budgets)
                taus = {cell: schedule(self._bench, cell)}
                own = {domain: budgets} if budgets else {}
                start = experts[cell] = self._reinforced(f"expert-{domain}-{effort}", taus, spans[cell], start, own)
        return experts

    def given(self, cell: Cell) -> Artifact:
        own = self._plan.given[cell]

        def build(folder: Path) -> None:
            save_checkpoint(folder / "model", self._plan.spec.config, own.weights(), self._bench.renderer)

        fingerprint = self._parts.model(own, f"domains.{cell[0]}.experts.{cell[1]}.model")
        # It is saved with the student's config and tokenizer.
        fingerprint |= self._parts.tokenizer
        return self._stage("-".join(("expert", *cell)), fingerprint, [], build, version="base")

    def joint(self, sft: Artifact, budgets: Mapping[str, Artifact]) -> Artifact:
        config = self._config
        span = range(joint_problems(config.joint, config.rl, config.domains))
        budgets = {domain: self._more_budgets("joint", domain, span, sft, like) for domain, like in budgets.items()}
        return self._reinforced("joint", joint_schedule(self._bench, config.joint), span, sft, budgets)

    def _reinforced(
        self, name: str, taus: Mapping[Cell, list[float]], span: range, start: Artifact, budgets: Mapping[str, Artifact]
    ) -> Artifact:
        """An RL stage. In each domain it draws from the pool, or else takes this `span` of the problems."""
        bench, config = self._bench, self._config
        domains = list(dict.fromkeys(domain for domain, _ in taus))

        def problems(domain: str) -> Problems:
            own = Budgets.load(budgets[domain].path) if domain in budgets else None
            if pool := self._pool_size(domain):
                return Problems(bench.tasks(domain, "train", pool), own)
            return Problems(bench.problems(domain, span), own, in_order=True)

        def build(folder: Path) -> None:
            pools = {domain: problems(domain) for domain in domains}
            run_reinforcement(bench, config.rl, name, pools, taus, _model(start), folder)

        fingerprint = self._parts.episodes(domains) | self._section("rl", without=["steps"]) | self._replay()
        for cell in taus:
            fingerprint |= self._schedule(cell)
        if name == "joint":
            fingerprint |= named({"joint.steps": joint_steps(config.joint, config.domains)})
        for domain in domains:
            pool = self._pool_size(domain)
            fingerprint |= named({"budget.tasks": pool} if pool else _problems(domain, span))
        stage = self._stage(name, fingerprint, [start, *budgets.values()], build)
        domain, effort = list(taus)[-1]
        if not self.store.is_planning and (stall := diagnose(stage.path, bench.domains[domain], effort)):
            self.stalls[name] = f"{name} {stall}"
            _log.warning("%s", self.stalls[name])
        return stage

    def average(self, experts: list[Artifact]) -> Artifact:
        build = partial(run_average, self._bench, list(map(_model, experts)))
        return self._stage("average", self._parts.adapters(), experts, build)

    def trajectories(self, cell: Cell, expert: Artifact) -> Artifact:
        config = self._config.trajectories
        build = partial(run_trajectories, self._bench, config, cell, _model(expert))
        fingerprint = self._parts.episodes([cell[0]], graded=config.keep != "all", judged=False)
        fingerprint |= self._section("trajectories") | self._weights([cell[0]])
        return self._stage("-".join(("trajectories", *cell)), fingerprint, [expert], build)

    def warmup(self, sft: Artifact, experts: dict[Cell, Artifact]) -> Artifact:
        config, trajectories = self._config.warmup, {cell: self.trajectories(cell, e) for cell, e in experts.items()}
        build = partial(run_warmup, self._bench, config, _model(sft), {c: t.path for c, t in trajectories.items()})
        fingerprint = self._parts.policy() | self._section("warmup") | self._weights(self._config.domains)
        return self._stage("warmup", fingerprint, [sft, *trajectories.values()], build)

    def mopd(self, warmup: Artifact, experts: dict[Cell, Artifact]) -> Artifact:
        config, folders = self._config, {cell: _model(expert) for cell, expert in experts.items()}
        build = partial(run_mopd, self._bench, config.mopd, _model(warmup), folders, config.resident_teachers)
        fingerprint = self._parts.episodes(config.domains, graded=False) | self._section("mopd") | self._replay()
        return self._stage("mopd", fingerprint | self._weights(config.domains), [warmup, *experts.values()], build)

    def export(self, student: Artifact) -> Artifact:
        dtype = export_dtype(self._plan.examined)

        def build(folder: Path) -> None:
            spec, packed = self._plan.examined, self._config.export.format == "mxfp4"
            bench, source = self._bench, _model(student)
            _make_room(bench)
            if bench.lora:
                save_checkpoint(source := folder / SCRATCH, spec.config, bench.weights(_model(student)), bench.renderer)
            _make_room(bench)
            export(source, folder / "model", quantized=spec.quantize, packed=packed, dtype=dtype)
            prompt = bench.rotation.draw(seeds.stream(bench.seed, "export")).prompt
            describe_efforts(folder / "model", prompt, bench.efforts)

        fingerprint = self._section("export") | self._parts.adapters() | self._parts.prompts
        fingerprint |= named({"quant": self._config.quant, "seed": self._config.seed})
        fingerprint |= named({"the export's type": str(dtype).removeprefix("torch.")})
        return self._stage("export", fingerprint, [student], build)

    def exam(
        self,
        name: str,
        model: Artifact,
        cells: list[Cell],
        experts: dict[Cell, Artifact] | None = None,
        *,
        served: bool = False,
        **options: Any,
    ) -> Artifact:
        """`served` runs the weights as transformers will: as they are stored, with no activation rounding."""
        config, folders = self._config, {cell: _model(expert) for cell, expert in (experts or {}).items()}

        def build(folder: Path) -> None:
            bench, spec = self._bench, replace(self._plan.spec, quantize=False) if served else self._plan.examined
            if spec.quantize != bench.policy.spec.quantize:
                _make_room(bench)
                bench = replace(bench, policy=Policy(spec))
            bench.policy.load(bench.weights(_model(model)))
            teachers = Teachers(folders, bench.policy.spec, bench.renderer, 1, bench.weights) if folders else None
            save_exams(folder, evaluate(bench.saving(folder), config.eval, cells, teachers=teachers, **options))

        fingerprint = self._parts.episodes([domain for domain, _ in cells], held_out=True) | self._section("eval")
        fingerprint |= named({"quant": config.quant, "the cells examined": cells})
        fingerprint |= named({f"the option {option}": True for option, is_on in options.items() if is_on})
        return self._stage(f"eval-{name}", fingerprint, [model, *(experts or {}).values()], build)

    def _stage(
        self,
        name: str,
        fingerprint: Fingerprint,
        inputs: list[Artifact],
        build: Callable[[Path], None],
        version: str | None = None,
    ) -> Artifact:
        """`version` is the stage's key in `versions.STAGES`, if that is not the first word of its name."""
        own = self._parts.stage(version or name.partition("-")[0])
        return self.store.stage(name, own | fingerprint, inputs, build)

    def _section(self, key: str, without: Collection[str] = ()) -> Fingerprint:
        return section(key, getattr(self._config, key), without=without)

    def _schedule(self, cell: Cell) -> Fingerprint:
        """An expert's steps and multipliers. A `tau_start` that is unset is the `tau` of the expert before."""
        domain, effort = cell
        experts = self._config.domains[domain].experts
        order = list(self._bench.efforts)
        start = experts[effort].tau_start or experts[order[max(order.index(effort) - 1, 0)]].tau
        own = replace(experts[effort], tau_start=start)
        return section(f"domains.{domain}.experts.{effort}", own, without=["model"])

    def _replay(self) -> Fingerprint:
        return named({"rollout.routing_replay": self._config.rollout.routing_replay})

    def _weights(self, domains: Iterable[str]) -> Fingerprint:
        return named({f"domains.{name}.distill_weight": self._config.domains[name].distill_weight for name in domains})


def _problems(domain: str, span: range) -> dict[str, list[int]]:
    """It follows from `rl.prompts`, and the steps of this expert and those before."""
    return {f"its stretch of {domain} problems": [span.start, span.stop]}


def _make_room(bench: Workbench) -> None:
    """For a whole model in fp32. Earlier stages' teachers and learners may linger in reference cycles."""
    bench.policy.release()
    gc.collect()
    return_freed_memory()


def _model(artifact: Artifact) -> Path:
    return artifact.path / "model"
