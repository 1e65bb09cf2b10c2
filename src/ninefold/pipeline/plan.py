"""A run that has been checked and prepared, and the workbenches that it is carried out on."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ninefold.core.cluster import Cluster
from ninefold.core.redaction import redacted
from ninefold.core.settings import known
from ninefold.envs.agents.writing import Writing
from ninefold.harnesses.rotation import Rotation
from ninefold.pipeline.config import Config
from ninefold.pipeline.datasets import Data
from ninefold.rl.algorithms.judging.judge import Judge
from ninefold.rl.algorithms.workbench import Cell, Workbench
from ninefold.rl.inference.clients.types import LLMClient
from ninefold.rl.models.base import StartingModel
from ninefold.rl.models.hardware import keep_freed_memory
from ninefold.rl.models.lora import Lora
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.rollout.domains import Domain
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.rollout.weight_sync import DiskWeightSync
from ninefold.rl.rollout.worker import RolloutWorker, VllmWorker
from ninefold.rl.training.learners.sharded import LearnerGroup
from ninefold.rl.training.placement import Placement, gpus_for_ray
from ninefold.rl.training.tracking import Tracker


@dataclass(frozen=True)
class Plan:
    config: Config
    data: Data
    domains: dict[str, Domain]
    rotation: Rotation
    base: StartingModel
    spec: PolicySpec
    judge: Judge | None
    teacher: LLMClient | None
    placement: Placement
    lora: Lora | None
    given: dict[Cell, StartingModel]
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
        config, renderer, placement = self.config, self.base.renderer, self.placement
        keep_freed_memory()
        with contextlib.ExitStack() as stack:
            cluster, shelf, team = cluster or stack.enter_context(self.cluster()), None, None
            if config.rollout.vllm.urls:
                stack.callback((shelf := DiskWeightSync(Path(config.run_dir, "stages", "served"), renderer)).clear)
            if config.learner.ranks > 1:
                team = LearnerGroup(config.learner, cluster, placement.rank, self.spec.device, config.rollout.timeout)
            families = self.data.families
            worker = VllmWorker if shelf else RolloutWorker
            bench = Workbench(
                config.seed,
                Policy(self.spec, weightless=weightless),
                renderer,
                RolloutManager(
                    config.rollout, cluster, placement.actor, renderer, families, shelf, worker, self.rotation.modules
                ),
                self.rotation,
                self.domains,
                config.efforts,
                known(config.max_context),
                config.probe,
                Tracker(config.wandb, Path(config.run_dir), renderer, redacted(asdict(config))),
                self.judge,
                config.checkpoint,
                self.lora,
                team,
            )
            stack.callback(bench.shutdown)
            yield bench
