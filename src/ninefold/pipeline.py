"""The recipe: which stages there are, and what each depends on."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from ninefold import interrupts, run_folder, seeds
from ninefold.distill.mopd import run_mopd
from ninefold.distill.teachers import Teachers
from ninefold.distill.warmup import run_trajectories, run_warmup
from ninefold.evaluation import evaluate, load_exams, save_exams
from ninefold.plan import Plan
from ninefold.publishing import publish
from ninefold.results import ResultRow, summarize
from ninefold.rl.budgets import Budgets
from ninefold.rl.chat.connect import identity
from ninefold.rl.chat.types import Chat
from ninefold.rl.cluster import Cluster
from ninefold.rl.disk import digest_files
from ninefold.rl.policy.base import Base
from ninefold.rl.policy.checkpoint import save_checkpoint
from ninefold.rl.policy.export import describe_efforts, export
from ninefold.rl.policy.hardware import return_freed_memory
from ninefold.rl.policy.model import Policy
from ninefold.rl.stages.budgeting import run_budgets
from ninefold.rl.stages.expert import run_expert, schedule
from ninefold.rl.stages.pretraining import run_pretraining
from ninefold.rl.stages.sft import run_sft
from ninefold.rl.stages.store import Artifact, Store
from ninefold.rl.stages.teaching import read_episodes, run_teacher
from ninefold.rl.stages.workbench import Cell, Workbench


def run(plan: Plan) -> list[ResultRow]:
    """Bring the run folder up to date with the plan, and return the rows of its `results.json`."""
    folder = run_folder.claimed(Path(plan.config.run_dir), asdict(plan.config))
    with folder, interrupts.deferred(), plan.cluster() as cluster, plan.workbench(cluster) as bench:
        recipe, stages = _Recipe(plan, bench), plan.config.stages
        cold = "sft" in stages
        start = recipe.sft() if cold else recipe.base()
        budgets = {domain: recipe.budgets(domain, start) for domain in bench.domains if plan.trained(domain)}
        if plan.placement.chains > 1:
            bench.dismiss()
            _train_chains_together(plan, cluster, start, budgets)
        experts: dict[Cell, Artifact] = {}
        for domain in bench.domains:
            experts |= recipe.chain(domain, start, budgets.get(domain))
        warmup = student = exported = None
        if "warmup" in stages:
            warmup = recipe.warmup(start, [recipe.trajectories(cell, expert) for cell, expert in experts.items()])
        if "mopd" in stages:
            student = recipe.mopd(warmup or start, experts)
        # Several experts with no student leave no one model to export.
        if student or warmup or len(experts) < 2:
            exported = recipe.export(student or warmup or next(iter(experts.values()), start))

        first = "sft" if cold else "base"
        exams = [(first, recipe.exam(first, start, bench.cells, greedy=True))]
        for cell, expert in experts.items():
            exams.append(("expert", recipe.exam("-".join(("expert", *cell)), expert, [cell], greedy=True)))
        if warmup:
            exams.append(("warmup", recipe.exam("warmup", warmup, bench.cells, experts)))
        if student:
            exam = recipe.exam("student", student, bench.cells, experts, greedy=True, held_out_harnesses=True)
            exams.append(("student", exam))
        if exported:
            exams.append(("export", recipe.exam("export", exported, bench.cells, served=True)))
        limits = {domain: recipe.budgets(domain, start, like) for domain, like in budgets.items()}
        rows = _rows(plan, exams, limits)
        publish(plan.config, bench.tracker, recipe.used, rows, exported, experts)
    return rows


def _rows(plan: Plan, exams: list[tuple[str, Artifact]], budgets: dict[str, Artifact]) -> list[ResultRow]:
    loaded, rows = {domain: Budgets.load(artifact.path) for domain, artifact in budgets.items()}, []
    for model, artifact in exams:
        for exam in load_exams(artifact.path):
            tau = plan.config.domains[exam.domain].experts[exam.effort].tau
            limit = partial(loaded[exam.domain].limit, tau=tau) if exam.domain in loaded else None
            rows.append(summarize(model, exam, limit))
    return rows


def _count_stages(plan: Plan) -> int:
    stages, domains = plan.config.stages, plan.config.domains
    trained = list(map(plan.trained, domains))
    experts, students = sum(trained) + len(plan.given), len({"warmup", "mopd"} & set(stages))
    cold = bool(plan.data.text) + len(domains) * bool(plan.teacher)
    # Each model is also examined, and each domain's budgets are measured on both sides of the split.
    models = 1 + experts + students + bool(students or experts < 2)
    return cold + 2 * models + 2 * sum(map(bool, trained)) + experts * ("warmup" in stages)


def _train_chains_together(plan: Plan, cluster: Cluster, sft: Artifact, budgets: dict[str, Artifact]) -> None:
    """Each domain has a thread, with actors and a learner of its own. If one fails, the others save and stop."""

    def train(domain: str) -> None:
        try:
            with plan.workbench(cluster) as bench:
                _Recipe(plan, bench, stages=len(bench.efforts)).chain(domain, sft, budgets[domain])
        except Exception:
            interrupts.request()
            raise

    cluster.connect()
    with ThreadPoolExecutor(plan.placement.chains) as threads:
        chains = [threads.submit(train, domain) for domain in budgets]
    if errors := [error for chain in chains if (error := chain.exception())]:
        raise min(errors, key=lambda error: isinstance(error, interrupts.Interrupted))


class _Recipe:
    """Each stage, with exactly the settings and inputs whose change must redo it."""

    def __init__(self, plan: Plan, bench: Workbench, stages: int | None = None) -> None:
        self._plan, self._config, self._bench = plan, plan.config, bench
        config = plan.config
        shared = [config.seed, config.quant, config.max_context, config.efforts, config.harness, plan.rotation.named]
        shared.append(plan.lora and config.lora)
        shared += [target.identity for target in plan.rotation.modules.values()]
        self._store = Store(Path(config.run_dir), shared, stages or _count_stages(plan))
        self.used = self._store.used

    def teacher(self, domain: str, chat: Chat) -> Artifact:
        config = self._config.teacher
        settings = [identity(config), config.episodes, config.temperature, config.max_tokens, self._tasks([domain])]
        # The episodes are stored in the student's tokens.
        settings.append(self._tokens())
        build = partial(run_teacher, self._bench, config, chat, domain)
        return self._store.stage(f"teacher-{domain}", settings, [], build)

    def pretrain(self) -> Artifact:
        plan, config = self._plan, self._config

        def build(folder: Path) -> None:
            run_pretraining(self._bench, config.pretrain, plan.base.weights(), plan.data.text, folder)

        settings = [config.scratch, self._tokens(), config.pretrain, digest_files([Path(str(config.data.text))])]
        return self._store.stage("pretrain", settings, [], build)

    def base(self) -> Artifact:
        """The model as it came, with its markers."""
        plan = self._plan

        def build(folder: Path) -> None:
            if plan.lora:
                plan.lora.save(folder / "model", plan.lora.start())
            else:
                save_checkpoint(folder / "model", plan.spec.config, plan.base.weights(), plan.base.codec)

        return self._store.stage("base", self._identity(plan.base), [], build)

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

        return self._store.stage("sft", settings + [config.teacher.batch] * bool(taught), taught + pretrained, build)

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
        return self._store.stage(name, [own, count, self._tasks([domain])], inputs, build)

    def chain(self, domain: str, start: Artifact, budgets: Artifact | None) -> dict[Cell, Artifact]:
        """With no budgets, it has only the experts that were given."""
        experts = {}
        for cell in ((domain, effort) for effort in self._bench.efforts):
            if cell in self._plan.given:
                start = experts[cell] = self.given(cell)
            elif budgets:
                start = experts[cell] = self.expert(cell, start, budgets)
        return experts

    def given(self, cell: Cell) -> Artifact:
        own = self._plan.given[cell]

        def build(folder: Path) -> None:
            save_checkpoint(folder / "model", self._plan.spec.config, own.weights(), self._bench.codec)

        return self._store.stage("-".join(("expert", *cell)), self._identity(own), [], build)

    def expert(self, cell: Cell, start: Artifact, budgets: Artifact) -> Artifact:
        bench, config = self._bench, self._config

        def build(folder: Path) -> None:
            tasks = bench.tasks(cell[0], "train", config.budget.tasks)
            run_expert(bench, config.rl, cell, tasks, Budgets.load(budgets.path), _model(start), folder)

        settings = [config.rl, config.rollout.routing_replay, schedule(bench, cell), self._tasks([cell[0]])]
        return self._store.stage("-".join(("expert", *cell)), settings, [start, budgets], build)

    def trajectories(self, cell: Cell, expert: Artifact) -> Artifact:
        config = self._config.trajectories
        build = partial(run_trajectories, self._bench, config, cell, _model(expert))
        return self._store.stage("-".join(("trajectories", *cell)), [config, self._tasks([cell[0]])], [expert], build)

    def warmup(self, sft: Artifact, trajectories: list[Artifact]) -> Artifact:
        build = partial(run_warmup, self._bench, self._config.warmup, _model(sft), [each.path for each in trajectories])
        return self._store.stage("warmup", self._config.warmup, [sft, *trajectories], build)

    def mopd(self, warmup: Artifact, experts: dict[Cell, Artifact]) -> Artifact:
        config, folders = self._config, {cell: _model(expert) for cell, expert in experts.items()}
        build = partial(run_mopd, self._bench, config.mopd, _model(warmup), folders, config.resident_teachers)
        settings = [config.mopd, config.rollout.routing_replay, self._tasks(list(config.domains))]
        return self._store.stage("mopd", settings, [warmup, *experts.values()], build)

    def export(self, student: Artifact) -> Artifact:
        def build(folder: Path) -> None:
            spec, packed = self._plan.spec, self._config.export.format == "mxfp4"
            bench, source = self._bench, _model(student)
            _make_room(bench)
            if bench.lora:
                save_checkpoint(source := folder / "merged", spec.config, bench.weights(_model(student)), bench.codec)
            _make_room(bench)
            export(source, folder / "model", quantized=spec.quantize, packed=packed)
            shutil.rmtree(folder / "merged", ignore_errors=True)
            prompt = bench.rotation.draw(seeds.stream(bench.seed, "export")).prompt
            describe_efforts(folder / "model", prompt, bench.efforts)

        return self._store.stage("export", self._config.export, [student], build)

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
            bench = self._bench
            if served:
                _make_room(bench)
                bench = replace(bench, policy=Policy(replace(self._plan.spec, quantize=False)))
            bench.policy.load(bench.weights(_model(model)))
            teachers = Teachers(folders, bench.policy.spec, bench.codec, 1, bench.weights) if folders else None
            save_exams(folder, evaluate(bench.saving(folder), config.eval, cells, teachers=teachers, **options))

        settings = [config.eval, options, cells, self._tasks([domain for domain, _ in cells])]
        return self._store.stage(f"eval-{name}", settings, [model, *(experts or {}).values()], build)

    def _identity(self, base: Base) -> Any:
        return digest_files(base.folder.iterdir()) if base.folder else [self._tokens(), self._config.scratch]

    def _tokens(self) -> int:
        return seeds.derive(self._bench.codec.tokenizer.backend_tokenizer.to_str(), self._config.model)

    def _tasks(self, domains: list[str]) -> list[Any]:
        return [self._bench.domains[domain].task_settings() for domain in dict.fromkeys(domains)]


def _make_room(bench: Workbench) -> None:
    """For a whole model in fp32. Earlier stages' teachers and learners may linger in reference cycles."""
    bench.policy.release()
    gc.collect()
    return_freed_memory()


def _model(artifact: Artifact) -> Path:
    return artifact.path / "model"
