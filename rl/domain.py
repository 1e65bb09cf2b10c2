"""A domain: its tasks, its limits, and the schedule of its chain of experts."""

from dataclasses import dataclass, field
from typing import Any

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.sources import Source
from ninefold.settings import setting


@dataclass
class ExpertConfig:
    steps: int = setting(100, least=1)
    tau: float = setting(1.0, above=0)
    """The budget multiplier that the expert ends on."""
    tau_start: float | None = setting(None, above=0)
    """By default, the previous expert's `tau`."""
    anneal_share: float = setting(0.5, above=0, most=1)


@dataclass
class DomainConfig:
    env: str = setting("reasoning", among=FAMILIES)
    levels: list[int] = setting([1], least=1)
    sft_levels: list[int] = setting([1], least=1)
    sft_batch: int = setting(8, least=0)
    """Demonstrations in each SFT step."""
    counts: str = setting("all", among=("all", "thinking"))
    max_tokens: int = setting(1024, least=1)
    max_reply_tokens: int | None = setting(None, least=1)
    budget_percentile: float | None = setting(None, least=0, most=100)
    """In place of `budget.percentile`."""
    experts: dict[str, ExpertConfig] = field(default_factory=dict)


@dataclass(frozen=True)
class Domain:
    name: str
    config: DomainConfig
    source: Source
    sft_source: Source
    file_digest: str | None = None

    def task_settings(self) -> list[Any]:
        """What rollouts in this domain depend on. The experts' schedule is not part of it."""
        config = self.config
        return [
            self.name,
            self.file_digest or [config.env, config.levels],
            config.counts,
            config.max_tokens,
            config.max_reply_tokens,
        ]

    def sft_settings(self) -> list[Any]:
        return [self.name, self.file_digest or [self.config.env, self.config.sft_levels], self.config.sft_batch]


def multiplier(config: ExpertConfig, previous: float, step: int) -> float:
    """A straight line to `tau`, which is reached after `anneal_share` of the steps and then held."""
    start = previous if config.tau_start is None else config.tau_start
    progress = (step + 1) / (config.anneal_share * config.steps)
    return config.tau if progress >= 1 else start + (config.tau - start) * progress
