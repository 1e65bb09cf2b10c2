"""A domain: its tasks, its token limits, and its chain of experts."""

from dataclasses import dataclass, field

from ninefold.core.settings import setting
from ninefold.envs.sources import MixedSource


@dataclass
class ExpertConfig:
    """One expert: a domain at one effort. It starts from the expert of the effort before."""

    steps: int | None = setting(100, at_least=1)
    """RL steps. With null, it follows the size of the data."""
    tau: float = setting(1.0, above=0)
    """The budget multiplier that the expert ends on. A rollout's token budget is tau * b0."""
    tau_start: float | None = setting(None, above=0)
    """The budget multiplier that the expert starts from. With null, the previous expert's `tau`."""
    anneal_share: float = setting(0.5, above=0, at_most=1)
    """The share of the steps over which the multiplier moves from `tau_start` to `tau`."""
    model: str | None = None
    """A folder or hub model to take as this expert, in place of training one."""


@dataclass
class PartConfig:
    """One environment in a domain's mix."""

    weight: float = setting(1.0, above=0)
    """How often this environment is drawn, against the others in the mix."""
    file: str | None = None
    """A file of tasks. With null, the environment generates them."""
    held_out: str | None = None
    """A file of tasks for evaluation. With null, one row in five of `file` is held out."""
    levels: list[int] | None = setting(None, at_least=1)
    """Difficulty levels of generated tasks, for RL and evaluation. With null, the domain's."""
    sft_levels: list[int] | None = setting(None, at_least=1)
    """Difficulty levels of the cold start's demonstrations. With null, the domain's."""
    max_tokens: int | None = setting(None, at_least=1)
    """The cap on an episode's sampled tokens. With null, the domain's."""
    max_reply_tokens: int | None = setting(None, at_least=1)
    """The cap on an episode's sampled tokens outside thinking. With null, the domain's."""


@dataclass
class DomainConfig:
    """One domain: where its tasks come from, and how long their episodes may be."""

    env: str | None = "reasoning"
    """A built-in environment, or one of `envs`. With null, a domain that has no file or mix is left out of the run."""
    mix: dict[str, PartConfig] = field(default_factory=dict)
    """Several environments by name, in place of `env`."""
    file: str | None = None
    """A file, folder or hub dataset of tasks. With null, the environment generates them."""
    held_out: str | None = None
    """A file of tasks for evaluation. With null, one row in five of `file` is held out."""
    levels: list[int] = setting([1], at_least=1)
    """Difficulty levels of generated tasks, for RL and evaluation."""
    sft_levels: list[int] = setting([1], at_least=1)
    """Difficulty levels of the cold start's demonstrations."""
    sft_batch: int = setting(8, at_least=0)
    """Demonstrations in each SFT step."""
    sft_delay: float = setting(0.0, at_least=0, at_most=0.9)
    """The share of the cold start's steps that go by before its demonstrations join. That gives another domain,
    which is slow to learn, a quiet start."""
    distill_weight: int = setting(1, at_least=1, at_most=1000)
    """Multiplies its trajectories, its part of the warm-up's batch, and how often distillation draws it."""
    counts: str = setting("all", choices=("all", "thinking"))
    """What the budget counts. In a task with tools it counts every sampled token, since calls can hold reasoning."""
    max_tokens: int | None = setting(None, at_least=1)
    """The cap on an episode's sampled tokens. With null, it follows the model and the data."""
    max_reply_tokens: int | None = setting(None, at_least=1)
    """The cap on an episode's sampled tokens outside thinking. With null, there is none."""
    budget_percentile: float | None = setting(None, at_least=0, at_most=100)
    """This domain's own `budget.percentile`. With null, the run's."""
    experts: dict[str, ExpertConfig] = field(default_factory=dict)
    """The domain's expert for each effort."""

    def caps(self, env: str) -> tuple[int | None, int | None]:
        """Return an environment's caps on all sampled tokens, and on those outside thinking."""
        part = self.mix.get(env, PartConfig())
        return part.max_tokens or self.max_tokens, part.max_reply_tokens or self.max_reply_tokens

    def cap_key(self, domain: str, env: str, cap: str) -> str:
        """Return the key that sets an environment's `max_tokens` or `max_reply_tokens`."""
        in_mix = getattr(self.mix.get(env), cap, None) is not None
        return f"domains.{domain}.mix.{env}.{cap}" if in_mix else f"domains.{domain}.{cap}"


@dataclass(frozen=True)
class Domain:
    """A domain whose tasks have been read."""

    name: str
    config: DomainConfig
    source: MixedSource
    """The tasks of RL, distillation and evaluation."""
    sft_source: MixedSource
    """The tasks that the cold start is shown."""
    with_tools: frozenset[str] = frozenset()
    """The environments whose tasks have tools."""
    file_key: str | None = None
    """The setting that names its first file, if it has one."""

    def counts(self, env: str) -> str:
        """Return what the budget counts in an environment's tasks."""
        return "all" if env in self.with_tools else self.config.counts
