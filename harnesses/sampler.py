"""New harnesses, as random combinations of the modules."""

import itertools
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.envs.types import Tool
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import (
    ContextPolicy,
    EditStyle,
    Harness,
    Instructions,
    Skills,
    Subagents,
    ToolStyle,
    Truncation,
)
from ninefold.harnesses.loading import built_in_skills
from ninefold.harnesses.prompts import WORDS
from ninefold.harnesses.tools.toolbox import toolbox

SAMPLED = "sampled"
_CANDIDATE_DIALECTS, _TRIED_DIALECTS = 10_000, 1000


def _files(rng: random.Random) -> dict[str, Any]:
    return {
        "files": rng.choice([("read",), ("read", "write"), ("shell",), ("read", "write", "shell")]),
        "options": rng.random() < 0.5,
        "numbered": rng.random() < 0.5,
        "time_unit": rng.choice(["seconds", "milliseconds"]),
    }


def _truncation(rng: random.Random) -> Truncation:
    return Truncation(rng.choice(["head", "head_and_tail", "spill"]), rng.choice([0.1, 0.15, 0.25]))


def _context(rng: random.Random) -> ContextPolicy:
    compaction: Any = rng.choice(["none", "user_summary", "head_summary_tail"])
    return ContextPolicy(
        rng.choice([None, 0.4, 0.6]), compaction, rng.choice([0.5, 0.65, 0.8]), rng.choice([0.1, 0.15])
    )


_TOOL_MODULES: dict[str, Callable[[random.Random], dict[str, Any]]] = {
    "files": _files,
    "todo": lambda rng: {"todo": rng.random() < 0.4},
    "parallel": lambda rng: {"parallel": rng.random() < 0.7},
}
_OTHER_MODULES: dict[str, Callable[[random.Random], Any]] = {
    "truncation": _truncation,
    "context": _context,
    "memory": lambda rng: rng.choice([None, None, 0.05]),
    "skills": lambda rng: Skills(built_in_skills() if rng.random() < 0.4 else (), rng.choice(["tool", "file"])),
    "instructions": lambda rng: Instructions(files=rng.choice([(), ("AGENTS.md",), ("CLAUDE.md", "AGENTS.md")])),
    "subagents": lambda rng: Subagents(rng.choice([0, 0, 0, 1, 2]), rng.choice([1, 2, 4])),
}
MODULES = (*_TOOL_MODULES, *_OTHER_MODULES)


@dataclass
class SamplerConfig:
    formats: list[str] = setting(list(FORMATS), among=FORMATS)
    edits: list[str] = setting(list(get_args(EditStyle)), among=get_args(EditStyle))
    modules: list[str] = setting(list(MODULES), among=MODULES)
    """Those that vary. The others keep their defaults."""
    dialects: int = setting(300, least=1, most=2000)
    held_out_dialects: int = setting(32, least=1, most=1000)


class HarnessSampler:
    """A held-out harness has a prompt and a dialect that training never draws, made of words that it does."""

    def __init__(
        self,
        config: SamplerConfig,
        toolsets: Sequence[tuple[Tool, ...]],
        trained: Collection[int] = (),
        reserved: Collection[int] = (),
    ) -> None:
        """`trained` and `reserved` are the dialects of the named harnesses in training, and of those held out."""
        for key in ("formats", "edits"):
            if not getattr(config, key):
                raise InputError(f"harness.sampler.{key}: needs at least one entry")
        self._config, self._prompts = config, {False: list[str](), True: list[str]()}
        for (one, role), (other, rule) in itertools.product(enumerate(WORDS["roles"]), enumerate(WORDS["rules"])):
            self._prompts[one == other].append(f"{role}\n\n{rule}")
        own = [dialect for dialect in range(config.dialects) if dialect not in reserved] or [0]
        seen = {naming for dialect in (*own, *trained) for naming in self._namings(dialect, toolsets)}
        candidates = range(config.dialects, config.dialects + _CANDIDATE_DIALECTS)
        # Tools that the thesaurus barely knows have no naming to spare. They differ in the prompt alone.
        tried = candidates[:_TRIED_DIALECTS]
        toolsets = [tools for tools in toolsets if any(seen.isdisjoint(self._namings(d, [tools])) for d in tried)]
        unseen = (dialect for dialect in candidates if seen.isdisjoint(self._namings(dialect, toolsets)))
        self._dialects = {False: own, True: list(itertools.islice(unseen, config.held_out_dialects))}
        if not self._dialects[True]:
            raise InputError("harness.sampler.dialects: so many leave no naming of the tools to hold out")

    def draw(self, rng: random.Random, form: str, *, held_out: bool = False) -> Harness:
        config = self._config
        tools: dict[str, Any] = {"dialect": rng.choice(self._dialects[held_out]), "edit": rng.choice(config.edits)}
        parts: dict[str, Any] = {"prompt": rng.choice(self._prompts[held_out]), "format": rng.choice(config.formats)}
        for module in config.modules:
            if module in _TOOL_MODULES:
                tools |= _TOOL_MODULES[module](rng)
            else:
                parts[module] = _OTHER_MODULES[module](rng)
        harness = Harness(f"{SAMPLED}-{parts['format']}", tools=ToolStyle(**tools), **parts)
        if form == "terse":
            return harness
        prompt = "\n\n".join([harness.prompt, *rng.sample(WORDS["advice"], 3)])
        return replace(harness, prompt=prompt, declarations=rng.choice(["signature", "json"]))

    def _namings(self, dialect: int, toolsets: Sequence[tuple[Tool, ...]]) -> set[str]:
        """With the fewest tools that a harness can have, since more only add names to differ in."""
        readers = ["read", "shell"] if "files" in self._config.modules else ["read"]
        choices: Iterable[Any] = itertools.product(readers, self._config.edits)
        harnesses = [Harness("", "", tools=ToolStyle(dialect=dialect, files=(r,), edit=edit)) for r, edit in choices]
        return {toolbox(harness, tools).signatures for harness in harnesses for tools in toolsets if tools}
