"""The harnesses that training draws from, and those kept for evaluation."""

import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass

from ninefold.envs.types import Tool
from ninefold.errors import InputError
from ninefold.harnesses import naming
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import PROMPTS, Harness
from ninefold.settings import setting

_CANDIDATE_DIALECTS = 10_000


@dataclass
class HarnessConfig:
    prompts: list[str] = setting(["terse", "full"], among=PROMPTS)
    formats: list[str] = setting(["hermes", "qwen_xml"], among=FORMATS)
    dialects: int = setting(300, least=1, most=2000)
    held_out_prompts: list[str] = setting(["plain"], among=PROMPTS)
    held_out_dialects: int = setting(32, least=1, most=1000)


class Rotation:
    def __init__(self, config: HarnessConfig, toolsets: Iterable[tuple[Tool, ...]]) -> None:
        for key in ("prompts", "formats"):
            if not getattr(config, key):
                raise InputError(f"harness.{key}: needs at least one entry")
        if set(config.prompts) & set(config.held_out_prompts):
            raise InputError("harness.held_out_prompts: a held-out prompt is also in harness.prompts")
        self.formats = config.formats
        self._config = config
        self._held_out_dialects = _unseen_dialects(config, [tools for tools in toolsets if tools])

    def draw(self, rng: random.Random, *, held_out: bool = False) -> Harness:
        config = self._config
        prompts = (held_out and config.held_out_prompts) or config.prompts
        dialects = self._held_out_dialects if held_out else range(config.dialects)
        return Harness(rng.choice(prompts), rng.choice(config.formats), rng.choice(dialects))


def _unseen_dialects(config: HarnessConfig, toolsets: list[tuple[Tool, ...]]) -> list[int]:
    """Dialects that name no environment's tools exactly as a training dialect does."""

    def interfaces(dialect: int) -> set[tuple[str, ...]]:
        return {tuple(naming.spell(dialect, tools).values()) for tools in toolsets}

    seen = set().union(*map(interfaces, range(config.dialects)))
    candidates = range(config.dialects, config.dialects + _CANDIDATE_DIALECTS)
    unseen = list(itertools.islice((d for d in candidates if not interfaces(d) & seen), config.held_out_dialects))
    if not unseen:
        raise InputError("harness.dialects: training would use every naming of the tools, leaving none to hold out")
    return unseen
