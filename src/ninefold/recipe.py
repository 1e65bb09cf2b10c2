"""Each stage, with exactly the settings and inputs whose change must redo it."""

import gc
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ninefold import seeds
from ninefold.distill.average import run_average
from ninefold.distill.mopd import run_mopd
from ninefold.distill.teachers import Teachers
from ninefold.distill.warmup import run_trajectories, run_warmup
from ninefold.evaluation import evaluate, save_exams
from ninefold.plan import Plan
from ninefold.rl.budgets import Budgets
from ninefold.rl.chat.connect import identity
from ninefold.rl.chat.types import Chat
from ninefold.rl.disk import digest_files
from ninefold.rl.policy.base import Base
from ninefold.rl.policy.checkpoint import save_checkpoint
from ninefold.rl.policy.export import describe_efforts, export
from ninefold.rl.policy.hardware import return_freed_memory
from ninefold.rl.policy.model import Policy
from ninefold.rl.stages.budgeting import run_budgets
from ninefold.rl.stages.expert import Problems, joint_schedule, run_reinforcement, schedule
from ninefold.rl.stages.pretraining import run_pretraining
from ninefold.rl.stages.sft import run_sft
from ninefold.rl.stages.store import Artifact, Store
from ninefold.rl.stages.teaching import read_episodes, run_teacher
from ninefold.rl.stages.workbench import Cell, Workbench


class Recipe:
    def __init__(self, plan: Plan, bench: Workbench) -> None:
        self._plan, self._config, self._bench = plan, plan.config, bench
        config = plan.config
        shared = [config.seed, plan.spec.quantize, config.max_context, config.efforts, config.harness]
        shared += [plan.rotation.named, plan.lora and config.lora]
        shared += [target.identity for target in plan.rotation.modules.values()]
        self.store = Store(Path(config.run_dir), shared, Path(config.reuse) if config.reuse else None)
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

    def budgets(self, domain: str, sft: Artifact, like: Artifact | None = None) -> Artifact:
        """For the RL pool; or, given that pool's budgets, for the held-out tasks, to report overruns on them."""
        bench, config = self._bench, self._config
        percentile = config.domains[domain].budget_percentile
        own = config.budget if percentile is None else replace(config.budget, percentile=percentile)

        def build(folder: Path) -> None:
            tasks = bench.tasks(domain, "held_out" if like else "train", count)
            run_budgets(bench, own, domain, tasks, _model(sft), Budgets.load(like.path) if like else None, folder)

        count = config.eval.tasks if like else config.budget.tasks
        name, inputs = (f"eval-budgets-{domain}", [sft, like]) if like else (f"budgets-{domain}", [sft])
        return self.store.stage(name, [own, count, self._tasks([domain])], inputs, build)

    def chain(self, domain: str, start: Artifact, budgets: Artifact | None) -> dict[Cell, Artifact]:
        """Without `experts` in `stages`, it has only those that were given."""
        experts = {}
        for cell in ((domain, effort) for effort in self._bench.efforts):
            if cell in self._plan.given:
                start = experts[cell] = self.given(cell)
            elif budgets and self._plan.trains_experts(domain):
                start = experts[cell] = self.expert(cell, start, budgets)
        return experts

    def given(self, cell: Cell) -> Artifact:
        own = self._plan.given[cell]

        def build(folder: Path) -> None:
            save_checkpoint(folder / "model", self._plan.spec.config, own.weights(), self._bench.codec)

        return self.store.stage("-".join(("expert", *cell)), self._identity(own), [], build)

    def expert(self, cell: Cell, start: Artifact, budgets: Artifact) -> Artifact:
        taus = {cell: schedule(self._bench, cell)}
        return self._reinforced("-".join(("expert", *cell)), taus, start, {cell[0]: budgets})

    def joint(self, start: Artifact, budgets: Mapping[str, Artifact]) -> Artifact:
        return self._reinforced("joint", joint_schedule(self._bench, self._config.joint), start, budgets)

    def _reinforced(
        self, name: str, taus: Mapping[Cell, list[float]], start: Artifact, budgets: Mapping[str, Artifact]
    ) -> Artifact:
        bench, config = self._bench, self._config

        def build(folder: Path) -> None:
            pools = {
                domain: Problems(bench.tasks(domain, "train", config.budget.tasks), Budgets.load(own.path))
                for domain, own in budgets.items()
            }
            run_reinforcement(bench, config.rl, name, pools, taus, _model(start), folder)

        settings = [config.rl, config.rollout.routing_replay, list(taus.values()), self._tasks(list(budgets))]
        return self.store.stage(name, settings, [start, *budgets.values()], build)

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
        def build(folder: Path) -> None:
            spec, packed = self._plan.examined, self._config.export.format == "mxfp4"
            bench, source = self._bench, _model(student)
            _make_room(bench)
            if bench.lora:
                save_checkpoint(source := folder / "merged", spec.config, bench.weights(_model(student)), bench.codec)
            _make_room(bench)
            export(source, folder / "model", quantized=spec.quantize, packed=packed)
            shutil.rmtree(folder / "merged", ignore_errors=True)
            prompt = bench.rotation.draw(seeds.stream(bench.seed, "export")).prompt
            describe_efforts(folder / "model", prompt, bench.efforts)

        return self.store.stage("export", [self._config.export, self._config.quant], [student], build)

    def exam(
        self,
        name: str,
        model: Artifact,
        cells: list[Cell],
        experts: dict[Cell, Artifact] | None = None,
        *,
        served: bool = False,
        **options: bool,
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
