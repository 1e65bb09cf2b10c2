"""A run that has been checked and prepared, and the workbenches that it is carried out on."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ninefold.config import Config
from ninefold.data import Data
from ninefold.envs.agents.writing import Writing
from ninefold.harnesses.rotation import Rotation
from ninefold.redaction import redacted
from ninefold.rl.chat.types import Chat
from ninefold.rl.cluster import Cluster
from ninefold.rl.domain import Domain
from ninefold.rl.judging.judge import Judge
from ninefold.rl.learner.sharded import Team
from ninefold.rl.placement import Placement, gpus_for_ray
from ninefold.rl.policy.base import Base
from ninefold.rl.policy.hardware import keep_freed_memory
from ninefold.rl.policy.lora import Lora
from ninefold.rl.policy.model import Policy, PolicySpec
from ninefold.rl.rollout.pool import Pool
from ninefold.rl.rollout.worker import VllmWorker, Worker
from ninefold.rl.stages.workbench import Cell, Workbench
from ninefold.rl.tracking import Tracker
from ninefold.rl.vllm.serving import Shelf
from ninefold.settings import known


@dataclass(frozen=True)
class Plan:
    config: Config
    data: Data
    domains: dict[str, Domain]
    rotation: Rotation
    base: Base
    spec: PolicySpec
    judge: Judge | None
    teacher: Chat | None
    placement: Placement
    lora: Lora | None
    given: dict[Cell, Base]
    """Experts that exist already."""
    sft_context: int
    """The window that the cold start's demonstrations are written for."""

    def trains_experts(self, domain: str) -> bool:
        cells = {(domain, effort) for effort in self.config.efforts}
        return "experts" in self.config.stages and not cells <= self.given.keys()

    def measures_budgets(self, domain: str) -> bool:
        """Whether b0 is needed. The judge limits a text's length by the same samples."""
        trains = "joint" in self.config.stages or self.trains_experts(domain)
        judged = self.judge is not None and Writing.name in self.domains[domain].source.families
        return trains and (self.config.rl.budgets is not False or judged)

    @property
    def examined(self) -> PolicySpec:
        """How models are run in evaluation."""
        return replace(self.spec, quantize=self.config.quant != "none")

    def cluster(self) -> Cluster:
        on_gpu = self.spec.device == "cuda"
        return Cluster(self.config.ray, gpus_for_ray(self.config.placement, "cuda") if on_gpu else None)

    @contextlib.contextmanager
    def workbench(self, cluster: Cluster | None = None, *, weightless: bool = False) -> Iterator[Workbench]:
        """A `weightless` one takes no memory for the model until weights are loaded."""
        config, codec, placement = self.config, self.base.codec, self.placement
        keep_freed_memory()
        with contextlib.ExitStack() as stack:
            cluster, shelf, team = cluster or stack.enter_context(self.cluster()), None, None
            if config.rollout.vllm.urls:
                stack.callback((shelf := Shelf(Path(config.run_dir, "stages", "served"), codec)).clear)
            if config.learner.ranks > 1:
                team = Team(config.learner, cluster, placement.rank, self.spec.device, config.rollout.timeout)
            families = self.data.families
            worker = VllmWorker if shelf else Worker
            bench = Workbench(
                config.seed,
                Policy(self.spec, weightless=weightless),
                codec,
                Pool(config.rollout, cluster, placement.actor, codec, families, shelf, worker, self.rotation.modules),
                self.rotation,
                self.domains,
                config.efforts,
                known(config.max_context),
                config.probe,
                Tracker(config.wandb, Path(config.run_dir), codec, redacted(asdict(config))),
                self.judge,
                config.checkpoint,
                self.lora,
                team,
            )
            stack.callback(bench.dismiss)
            yield bench
