"""The task families, by name. A new built-in environment is listed here."""

from collections.abc import Mapping
from typing import Any

from ninefold.envs.agents.relay import Relay, RelayConfig
from ninefold.envs.agents.scenarios.family import DEPARTMENTS, Scenarios
from ninefold.envs.agents.writing import Writing
from ninefold.envs.coding.autonomous.blackbox import BlackBox
from ninefold.envs.coding.autonomous.factor import Factor
from ninefold.envs.coding.autonomous.ledger import Ledger
from ninefold.envs.coding.functions import Functions
from ninefold.envs.coding.harbor.family import Harbor
from ninefold.envs.coding.kernels.family import Kernels
from ninefold.envs.coding.programs import Programs
from ninefold.envs.coding.repair import Repair, RepairConfig
from ninefold.envs.coding.repository import Repository
from ninefold.envs.coding.web.family import Web
from ninefold.envs.custom.family import with_user_families
from ninefold.envs.general.analysis import Analysis
from ninefold.envs.general.gym import Gym, GymConfig
from ninefold.envs.general.reasoning import Reasoning, ReasoningConfig
from ninefold.envs.general.research import Research, ResearchConfig
from ninefold.envs.general.visual import Visual, VisualConfig
from ninefold.envs.general.word_problems import WordProblems
from ninefold.envs.sandboxes.shells import SandboxConfig, Shells
from ninefold.envs.types import TaskFamily

DEFAULT_ENV = Reasoning.name
"""The environment of a domain that names a file and no `env`."""


def build_families(
    config: SandboxConfig,
    gym: GymConfig | None = None,
    reasoning: ReasoningConfig | None = None,
    relay: RelayConfig | None = None,
    repair: RepairConfig | None = None,
    custom: Mapping[str, Any] | None = None,
    visual: VisualConfig | None = None,
    research: ResearchConfig | None = None,
) -> dict[str, TaskFamily]:
    """Return every family by name: the built-in ones, and those of `custom`, which is the config's `envs`."""
    shells = Shells(config)
    built_in = [
        # general
        Reasoning(reasoning),
        WordProblems(),
        Research(research),
        Analysis(),
        Visual(visual or VisualConfig()),
        Gym(gym or GymConfig(), shells),
        # agents
        Relay(relay or RelayConfig()),
        *map(Scenarios, DEPARTMENTS),
        Writing(),
        # coding
        Repair(repair or RepairConfig()),
        Functions(shells),
        Programs(shells),
        Repository(shells),
        Harbor(shells),
        BlackBox(shells),
        Ledger(shells),
        Factor(shells),
        Web(),
        Kernels("kernel", "cpu"),
        Kernels("cuda_kernel", "cuda"),
    ]
    return with_user_families({family.name: family for family in built_in}, custom or {})


FAMILIES = build_families(SandboxConfig())
"""The built-in families, with their default settings."""
