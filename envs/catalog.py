"""The built-in task families, by name."""

from ninefold.envs.agents.relay import Relay
from ninefold.envs.coding.repair import Repair
from ninefold.envs.general.reasoning import Reasoning
from ninefold.envs.types import Family

FAMILIES: dict[str, Family] = {"reasoning": Reasoning(), "relay": Relay(), "repair": Repair()}
