"""The task families, by name."""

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
from ninefold.envs.custom.family import customized
from ninefold.envs.general.analysis import Analysis
from ninefold.envs.general.gym import Gym, GymConfig
from ninefold.envs.general.reasoning import Reasoning
from ninefold.envs.general.research import Research
from ninefold.envs.general.word_problems import WordProblems
from ninefold.envs.sandboxes.shells import SandboxConfig, Shells
from ninefold.envs.types import Task, TaskFamily


def families(
    config: SandboxConfig,
    gym: GymConfig | None = None,
    relay: RelayConfig | None = None,
    repair: RepairConfig | None = None,
    custom: Mapping[str, Any] | None = None,
) -> dict[str, TaskFamily]:
    """`custom` is the config's `envs`."""
    shells = Shells(config)
    every: list[TaskFamily] = [Reasoning(), WordProblems(), Research(), Analysis(), Gym(gym or GymConfig(), shells)]
    every += [Relay(relay or RelayConfig()), *map(Scenarios, DEPARTMENTS), Writing()]
    every += [Repair(repair or RepairConfig()), Functions(shells), Programs(shells), Repository(shells), Harbor(shells)]
    every += [BlackBox(shells), Ledger(shells), Factor(shells), Web()]
    every += [Kernels("kernel", "cpu"), Kernels("cuda_kernel", "cuda")]
    return customized({family.name: family for family in every}, custom or {})


def can_solve(family: TaskFamily, task: Task | None = None) -> bool:
    return family.can_solve(task)


def can_be_shown(family: TaskFamily, task: Task) -> bool:
    return family.can_be_shown(task)


def has_bare_answer(family: TaskFamily, task: Task | None = None) -> bool:
    return family.has_bare_answer(task)


FAMILIES = families(SandboxConfig())
