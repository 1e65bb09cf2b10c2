"""A run that has been checked and prepared."""

import functools
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ninefold.core.redaction import redacted
from ninefold.core.settings import not_none
from ninefold.distill.served_teacher import ServedTeacher
from ninefold.harnesses.rotation import Rotation
from ninefold.pipeline.checks.algorithms import Algorithms
from ninefold.pipeline.config import Config
from ninefold.pipeline.datasets import RunData
from ninefold.pipeline.memory.plan import Setup
from ninefold.rl.algorithms.judging.judge import Judge
from ninefold.rl.inference.clients.types import LLMClient
from ninefold.rl.models.lora import Lora
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.store import ModelStore, OutsideModel
from ninefold.rl.rollout.domains import Domain
from ninefold.rl.rollout.prompts import Cell, PromptBuilder
from ninefold.rl.training.placement import Placement
from ninefold.rl.training.tracking import Tracker


@dataclass(frozen=True)
class Plan:
    """A config with every setting worked out, and the data and models that it names. It holds no policy's weights."""

    config: Config
    data: RunData
    domains: dict[str, Domain]
    rotation: Rotation
    base: StartingModel
    spec: PolicySpec
    """How models are run in training."""
    judge: Judge | None
    teacher: LLMClient | None
    """The model that writes episodes for the cold start."""
    placement: Placement
    lora: Lora | None
    given: dict[Cell, StartingModel]
    """Experts that exist already."""
    sft_context: int
    """The context length that the cold start's demonstrations are written for."""
    memory: Setup
    """What the memory plan is made from."""
    algorithms: Algorithms
    outside_teacher: OutsideModel | ServedTeacher | None
    """`mopd.teacher`."""
    sampled_teacher: OutsideModel | None
    """The same, if the run's engines sample from it."""

    @property
    def evaluation_spec(self) -> PolicySpec:
        """How models are run in evaluation."""
        return replace(self.spec, quantize=self.config.quant != "none")

    @property
    def prompts(self) -> PromptBuilder:
        config = self.config
        return PromptBuilder(config.seed, self.rotation, self.domains, config.efforts, not_none(config.max_context))

    @property
    def models(self) -> ModelStore:
        return ModelStore(self.base, self.lora, self.spec.quantize, self.spec.weights_only)

    @functools.cached_property
    def tracker(self) -> Tracker:
        config = self.config
        return Tracker(config.wandb, Path(config.run_dir), self.base.renderer, redacted(asdict(config)))

    def trains_experts(self, domain: str) -> bool:
        """Tell whether the run trains any of a domain's experts."""
        cells = {(domain, effort) for effort in self.config.efforts}
        return "experts" in self.config.stages and not cells <= self.given.keys()

    def measures_budgets(self, domain: str) -> bool:
        """Tell whether a domain needs b0. The judge limits a text's length by the same samples."""
        trains = "joint" in self.config.stages or self.trains_experts(domain)
        families = self.domains[domain].source.families.values()
        is_judged = self.judge is not None and any(family.uses_judge for family in families)
        return trains and (self.config.rl.budgets is not False or is_judged)
