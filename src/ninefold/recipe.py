"""Each stage, with exactly the settings and inputs whose change must redo it."""

import gc
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ninefold import seeds
from ninefold.distill.average import run_average
from ninefold.distill.mopd import run_mopd
from ninefold.distill.teachers import Teachers
from ninefold.distill.warmup import run_trajectories, run_warmup
from ninefold.envs.types import Task
from ninefold.evaluation import evaluate, save_exams
from ninefold.harnesses.loading import PLAIN
from ninefold.plan import Plan
from ninefold.rl.budgets import Budgets
from ninefold.rl.chat.connect import identity
from ninefold.rl.chat.types import Chat
from ninefold.rl.disk import digest_files
from ninefold.rl.policy.base import Base
from ninefold.rl.policy.checkpoint import save_checkpoint
from ninefold.rl.policy.export import describe_efforts, export, export_dtype
from ninefold.rl.policy.hardware import return_freed_memory
from ninefold.rl.policy.model import Policy
from ninefold.rl.stages.budgeting import run_budgets
from ninefold.rl.stages.expert import Problems, joint_problems, joint_schedule, run_reinforcement, schedule
from ninefold.rl.stages.pretraining import run_pretraining
from ninefold.rl.stages.sft import run_sft
from ninefold.rl.stages.stalls import diagnose
from ninefold.rl.stages.store import Artifact, Store
from ninefold.rl.stages.teaching import read_episodes, run_teacher
from ninefold.rl.stages.workbench import Cell, Workbench
from ninefold.settings import known

_log = logging.getLogger(__name__)


class Recipe:
    def __init__(self, plan: Plan, bench: Workbench) -> None:
        self._plan, self._config, self._bench = plan, plan.config, bench
        config = plan.config
        shared: list[Any] = [config.seed, plan.spec.quantize, config.max_context, config.efforts, config.harness]
        shared += [plan.rotation.named, plan.lora and config.lora]
        shared += [target.identity for target in plan.rotation.modules.values()]
        if config.harness.train == [PLAIN]:
            # Only there may the model go without markers.
            shared.append(plan.base.codec.vocabulary_size)
        self.store = Store(Path(config.run_dir), shared, Path(config.reuse) if config.reuse else None)
        self.stalls: dict[str, str] = {}
        """Why each RL stage that learnt nothing did so."""
        # Stages are asked for twice, first to count them, and a model's files are large.
        self._digest = cache(lambda path: digest_files(path.iterdir() if path.is_dir() else [path]))

    def teacher(self, domain: str, chat: Chat) -> Artifact:
        config = self._config.teacher
        settings = [identity(config), config.episodes, config.temperature, config.max_tokens, self._tasks([domain])]
        # The episodes are stored in the student's tokens.
        settings.append(self._tokens())
        build = partial(run_teacher, self._bench, config, chat, domain)
        return self.store.stage(f"teacher-{domain}", settings, [], build)

    def pretrain(self) -> Artifact:
        plan, config = self._plan, self._config

        def build(folder: Path) -> None:
            run_pretraining(self._bench, config.pretrain, plan.base.weights(), plan.data.text, folder)

        settings = [config.scratch, self._tokens(), config.pretrain, self._digest(Path(str(config.data.text)))]
        return self.store.stage("pretrain", settings, [], build)

    def base(self) -> Artifact:
        """The model as it came, with its markers."""
        plan = self._plan

        def build(folder: Path) -> None:
            if plan.lora:
                plan.lora.save(folder / "model", plan.lora.start())
            else:
                save_checkpoint(folder / "model", plan.spec.config, plan.base.weights(), plan.base.codec)

        return self.store.stage("base", self._identity(plan.base), [], build)

    def sft(self) -> Artifact:
        plan, config = self._plan, self._config
        model, table = self._identity(plan.base), plan.data.conversations
        file = table and table.digest()
        settings = [model, config.sft, file, [domain.sft_settings() for domain in plan.domains.values()]]
        pretrained = [self.pretrain()] if plan.data.text else []
        taught = [self.teacher(domain, plan.teacher) for domain in plan.domains] if plan.teacher else []

        def build(folder: Path) -> None:
            episodes = [(read_episodes(each.path), config.teacher.batch) for each in taught]
            if pretrained:
                start = self._bench.weights(_model(pretrained[0]))
            else:
                start = plan.lora.start() if plan.lora else plan.base.weights()
            run_sft(self._bench, config.sft, start, list(table or ()), episodes, folder)

        return self.store.stage("sft", settings + [config.teacher.batch] * bool(taught), taught + pretrained, build)

    def budgets(self, domain: str, sft: Artifact) -> Artifact:
        """b0 for a domain's pool, or else for the problems of its first RL stage."""
        config = self._config
        if pool := self._pool_size(domain):
            tasks = partial(self._bench.tasks, domain, "train", pool)
            return self._measured(f"budgets-{domain}", domain, pool, tasks, sft)
        spans = self._spans(domain)
        first = next(iter(spans.values())) if spans else range(joint_problems(config.joint, config.rl, config.domains))
        tasks = partial(self._bench.problems, domain, first)
        return self._measured(f"budgets-{domain}", domain, [first.start, first.stop], tasks, sft)

    def eval_budgets(self, domain: str, sft: Artifact, like: Artifact) -> Artifact:
        """b0 for the held-out tasks, to report overruns on them."""
        count = self._config.eval.tasks
        tasks = partial(self._bench.tasks, domain, "held_out", count)
        return self._measured(f"eval-budgets-{domain}", domain, count, tasks, sft, like)

    def _more_budgets(self, stage: str, domain: str, span: range, sft: Artifact, like: Artifact) -> Artifact:
        """`like`, with b0 for a later stage's problems. So a change to that stage's steps redoes no earlier one."""
        if self._pool_size(domain):
            return like
        tasks = partial(self._bench.problems, domain, span)
        return self._measured(f"budgets-{domain}-{stage}", domain, [span.start, span.stop], tasks, sft, like)

    def _measured(
        self,
        name: str,
        domain: str,
        which: object,
        tasks: Callable[[], list[Task]],
        sft: Artifact,
        like: Artifact | None = None,
    ) -> Artifact:
        """A stage that measures b0. `which` stands for `tasks` among its settings."""
        percentile = self._config.domains[domain].budget_percentile
        own = self._config.budget if percentile is None else replace(self._config.budget, percentile=percentile)

        def build(folder: Path) -> None:
            known_already = Budgets.load(like.path) if like else None
            run_budgets(self._bench, own, domain, tasks(), _model(sft), known_already, folder)

        return self.store.stage(name, [own, which, self._tasks([domain])], [sft, like] if like else [sft], build)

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
            save_checkpoint(folder / "model", self._plan.spec.config, own.weights(), self._bench.codec)

        return self.store.stage("-".join(("expert", *cell)), self._identity(own), [], build)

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

        # `taus` has the stage's length.
        rl = {key: value for key, value in asdict(config.rl).items() if key != "steps"}
        settings = [rl, config.rollout.routing_replay, list(taus.values()), self._tasks(domains)]
        if not (budgets and all(map(self._pool_size, domains))):
            settings.append([self._pool_size(domain) or span.start for domain in domains])
        stage = self.store.stage(name, settings, [start, *budgets.values()], build)
        domain, effort = list(taus)[-1]
        if stall := diagnose(stage.path, bench.domains[domain], effort):
            self.stalls[name] = f"{name} {stall}"
            _log.warning("%s", self.stalls[name])
        return stage

    def average(self, experts: list[Artifact]) -> Artifact:
        return self.store.stage("average", [], experts, partial(run_average, self._bench, list(map(_model, experts))))

    def trajectories(self, cell: Cell, expert: Artifact) -> Artifact:
        config = self._config.trajectories
        build = partial(run_trajectories, self._bench, config, cell, _model(expert))
        settings = [config, self._tasks([cell[0]]), self._weights()[cell[0]]]
        return self.store.stage("-".join(("trajectories", *cell)), settings, [expert], build)

    def warmup(self, sft: Artifact, experts: dict[Cell, Artifact]) -> Artifact:
        config, trajectories = self._config.warmup, {cell: self.trajectories(cell, e) for cell, e in experts.items()}
        build = partial(run_warmup, self._bench, config, _model(sft), {c: t.path for c, t in trajectories.items()})
        return self.store.stage("warmup", [config, self._weights()], [sft, *trajectories.values()], build)

    def mopd(self, warmup: Artifact, experts: dict[Cell, Artifact]) -> Artifact:
        config, folders = self._config, {cell: _model(expert) for cell, expert in experts.items()}
        build = partial(run_mopd, self._bench, config.mopd, _model(warmup), folders, config.resident_teachers)
        settings = [config.mopd, config.rollout.routing_replay, self._tasks(list(config.domains)), self._weights()]
        return self.store.stage("mopd", settings, [warmup, *experts.values()], build)

    def export(self, student: Artifact) -> Artifact:
        dtype = export_dtype(self._plan.examined)

        def build(folder: Path) -> None:
            spec, packed = self._plan.examined, self._config.export.format == "mxfp4"
            bench, source = self._bench, _model(student)
            _make_room(bench)
            if bench.lora:
                save_checkpoint(source := folder / "merged", spec.config, bench.weights(_model(student)), bench.codec)
            _make_room(bench)
            export(source, folder / "model", quantized=spec.quantize, packed=packed, dtype=dtype)
            shutil.rmtree(folder / "merged", ignore_errors=True)
            prompt = bench.rotation.draw(seeds.stream(bench.seed, "export")).prompt
            describe_efforts(folder / "model", prompt, bench.efforts)

        settings: list[Any] = [self._config.export, self._config.quant]
        if not self._plan.examined.quantize:
            settings.append(str(dtype))
        return self.store.stage("export", settings, [student], build)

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
            teachers = Teachers(folders, bench.policy.spec, bench.codec, 1, bench.weights) if folders else None
            save_exams(folder, evaluate(bench.saving(folder), config.eval, cells, teachers=teachers, **options))

        settings = [config.eval, config.quant, options, cells, self._tasks([domain for domain, _ in cells])]
        return self.store.stage(f"eval-{name}", settings, [model, *(experts or {}).values()], build)

    def _identity(self, base: Base) -> Any:
        return self._digest(base.folder) if base.folder else [self._tokens(), self._config.scratch]

    def _tokens(self) -> int:
        return seeds.derive(self._bench.codec.tokenizer.backend_tokenizer.to_str(), self._config.model)

    def _weights(self) -> dict[str, int]:
        return {name: domain.distill_weight for name, domain in self._config.domains.items()}

    def _tasks(self, domains: list[str]) -> list[Any]:
        return [self._bench.domains[domain].task_settings() for domain in dict.fromkeys(domains)]


def _make_room(bench: Workbench) -> None:
    """For a whole model in fp32. Earlier stages' teachers and learners may linger in reference cycles."""
    bench.policy.release()
    gc.collect()
    return_freed_memory()


def _model(artifact: Artifact) -> Path:
    return artifact.path / "model"
