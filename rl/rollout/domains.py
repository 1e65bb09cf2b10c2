"""A domain: its tasks, its limits, and the schedule of its chain of experts."""

from dataclasses import dataclass, field

from ninefold.core.settings import known, setting
from ninefold.envs.sources import Mixed


@dataclass
class ExpertConfig:
    steps: int | None = setting(100, least=1)
    tau: float = setting(1.0, above=0)
    """The budget multiplier that the expert ends on."""
    tau_start: float | None = setting(None, above=0)
    """By default, the previous expert's `tau`."""
    anneal_share: float = setting(0.5, above=0, most=1)
    model: str | None = None
    """A folder or hub model to take as this expert, in place of training one."""


@dataclass
class PartConfig:
    """One environment in a mix. What it leaves unset comes from its domain."""

    weight: float = setting(1.0, above=0)
    file: str | None = None
    """Tasks in place of generated ones."""
    held_out: str | None = None
    """Tasks for evaluation, in place of one in five of `file`."""
    levels: list[int] | None = setting(None, least=1)
    sft_levels: list[int] | None = setting(None, least=1)
    max_tokens: int | None = setting(None, least=1)
    max_reply_tokens: int | None = setting(None, least=1)


@dataclass
class DomainConfig:
    env: str | None = "reasoning"
    """With null, a domain that has no file or mix is left out of the run."""
    mix: dict[str, PartConfig] = field(default_factory=dict)
    """Several environments by name, in place of `env`."""
    file: str | None = None
    held_out: str | None = None
    levels: list[int] = setting([1], least=1)
    sft_levels: list[int] = setting([1], least=1)
    sft_batch: int = setting(8, least=0)
    """Demonstrations in each SFT step."""
    distill_weight: int = setting(1, least=1, most=1000)
    """Multiplies its trajectories, its part of the warm-up's batch, and how often distillation draws it."""
    counts: str = setting("all", among=("all", "thinking"))
    """What the budget counts. In a task with tools it counts every sampled token, since calls can hold reasoning."""
    max_tokens: int | None = setting(None, least=1)
    """The cap on an episode's sampled tokens. With null, it follows the model and the data."""
    max_reply_tokens: int | None = setting(None, least=1)
    budget_percentile: float | None = setting(None, least=0, most=100)
    """In place of `budget.percentile`."""
    experts: dict[str, ExpertConfig] = field(default_factory=dict)

    def caps(self, env: str) -> tuple[int | None, int | None]:
        """The caps on all sampled tokens, and on those outside thinking."""
        part = self.mix.get(env, PartConfig())
        return part.max_tokens or self.max_tokens, part.max_reply_tokens or self.max_reply_tokens

    def cap_key(self, domain: str, env: str, cap: str) -> str:
        """The key that sets an environment's `max_tokens` or `max_reply_tokens`."""
        in_mix = getattr(self.mix.get(env), cap, None) is not None
        return f"domains.{domain}.mix.{env}.{cap}" if in_mix else f"domains.{domain}.{cap}"


@dataclass(frozen=True)
class Domain:
    name: str
    config: DomainConfig
    source: Mixed
    sft_source: Mixed
    with_tools: frozenset[str] = frozenset()
    """The environments whose tasks have tools."""
    file_key: str | None = None
    """The setting that names its first file, if it has one."""

    def counts(self, env: str) -> str:
        """What the budget counts in an environment's tasks."""
        return "all" if env in self.with_tools else self.config.counts


def multiplier(config: ExpertConfig, previous: float, step: int) -> float:
    """A straight line to `tau`, which is reached after `anneal_share` of the steps and then held."""
    start = previous if config.tau_start is None else config.tau_start
    progress = (step + 1) / (config.anneal_share * known(config.steps))
    return config.tau if progress >= 1 else start + (config.tau - start) * progress
