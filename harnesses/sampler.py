"""Random harnesses: each is a new combination of a prompt, tool names, a call format and the other modules."""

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
    NATIVE,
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
from ninefold.harnesses.prompts import PHRASES
from ninefold.harnesses.tools.toolbox import build_toolbox

SAMPLED = "sampled"
_CANDIDATE_DIALECTS = 10_000
"""How many dialects are searched for ones to hold out."""
_PROBED_DIALECTS = 1000
"""How many of those are tried on one environment's tools, to learn whether any naming of them can be held out."""


def _draw_file_tools(rng: random.Random) -> dict[str, Any]:
    return {
        "files": rng.choice([("read",), ("read", "write"), ("shell",), ("read", "write", "shell")]),
        "options": rng.random() < 0.5,
        "numbered": rng.random() < 0.5,
        "time_unit": rng.choice(["seconds", "milliseconds"]),
    }


def _draw_truncation(rng: random.Random) -> Truncation:
    return Truncation(keep=rng.choice(["head", "head_and_tail", "spill"]), limit=rng.choice([0.1, 0.15, 0.25]))


def _draw_context(rng: random.Random) -> ContextPolicy:
    return ContextPolicy(
        compaction=rng.choice(["none", "user_summary", "head_summary_tail"]),
        clear_at=rng.choice([None, 0.4, 0.6]),
        compact_at=rng.choice([0.5, 0.65, 0.8]),
        tail=rng.choice([0.1, 0.15]),
    )


def _draw_skills(rng: random.Random) -> Skills:
    library = built_in_skills() if rng.random() < 0.4 else ()
    return Skills(library, access=rng.choice(["tool", "file"]))


# Each of these draws some fields of `ToolStyle`.
_TOOL_MODULES: dict[str, Callable[[random.Random], dict[str, Any]]] = {
    "files": _draw_file_tools,
    "todo": lambda rng: {"todo": rng.random() < 0.4},
    "parallel": lambda rng: {"parallel": rng.random() < 0.7},
}
# Each of these draws the field of `Harness` that has its name.
_HARNESS_MODULES: dict[str, Callable[[random.Random], Any]] = {
    "truncation": _draw_truncation,
    "context": _draw_context,
    "memory": lambda rng: rng.choice([None, None, 0.05]),
    "skills": _draw_skills,
    "instructions": lambda rng: Instructions(files=rng.choice([(), ("AGENTS.md",), ("CLAUDE.md", "AGENTS.md")])),
    "subagents": lambda rng: Subagents(depth=rng.choice([0, 0, 0, 1, 2]), count=rng.choice([1, 2, 4])),
}
MODULES = (*_TOOL_MODULES, *_HARNESS_MODULES)


@dataclass
class SamplerConfig:
    """What a `sampled` harness may vary."""

    formats: list[str] = setting(list(FORMATS), choices=(*FORMATS, NATIVE))
    """The tool-call formats to draw from. `native` is the model's own."""
    edits: list[str] = setting(list(get_args(EditStyle)), choices=get_args(EditStyle))
    """The styles of file-editing tool to draw from."""
    modules: list[str] = setting(list(MODULES), choices=MODULES)
    """The parts of a harness that are drawn at random. The others keep their defaults."""
    dialects: int = setting(300, at_least=1, at_most=2000)
    """How many dialects training draws from. A dialect is one choice of synonyms for tool and argument names."""
    held_out_dialects: int = setting(32, at_least=1, at_most=1000)
    """At most how many more dialects are kept for held-out harnesses. Each names the tools as training never does."""


class HarnessSampler:
    """Draws random harnesses, for training or to hold out.

    A held-out harness has a prompt and a dialect that training never draws, made of words that it does.
    """

    def __init__(
        self,
        config: SamplerConfig,
        toolsets: Sequence[tuple[Tool, ...]],
        train_dialects: Collection[int] = (),
        held_out_dialects: Collection[int] = (),
    ) -> None:
        """The two collections have the dialects of the run's presets and files, so that the sides stay apart."""
        for key in ("formats", "edits"):
            if not getattr(config, key):
                raise InputError(f"harness.sampler.{key}: needs at least one entry")
        self._config = config
        self._train_prompts, self._held_out_prompts = _split_prompts()
        self._train_dialects = [dialect for dialect in range(config.dialects) if dialect not in held_out_dialects]
        if not self._train_dialects:
            self._train_dialects = [0]
        self._held_out_dialects = self._find_unseen_dialects([*self._train_dialects, *train_dialects], toolsets)
        if not self._held_out_dialects:
            raise InputError("harness.sampler.dialects: so many leave no naming of the tools to hold out")

    def draw(self, rng: random.Random, form: str, *, held_out: bool = False) -> Harness:
        """Draw one harness, in the form `terse` or `full`."""
        config = self._config
        dialects = self._held_out_dialects if held_out else self._train_dialects
        prompts = self._held_out_prompts if held_out else self._train_prompts
        tool_fields: dict[str, Any] = {"dialect": rng.choice(dialects), "edit": rng.choice(config.edits)}
        fields: dict[str, Any] = {"prompt": rng.choice(prompts), "format": rng.choice(config.formats)}
        for module in config.modules:
            if module in _TOOL_MODULES:
                tool_fields |= _TOOL_MODULES[module](rng)
            else:
                fields[module] = _HARNESS_MODULES[module](rng)
        harness = Harness(f"{SAMPLED}-{fields['format']}", tools=ToolStyle(**tool_fields), **fields)
        if form == "terse":
            return harness
        prompt = "\n\n".join([harness.prompt, *rng.sample(PHRASES["advice"], 3)])
        return replace(harness, prompt=prompt, declarations=rng.choice(["signature", "json"]))

    def _find_unseen_dialects(self, train_dialects: list[int], toolsets: Sequence[tuple[Tool, ...]]) -> list[int]:
        """Return dialects under which no environment's tools are declared as they ever are in training."""
        config = self._config
        seen: set[str] = set()
        for dialect in train_dialects:
            seen |= self._declarations(dialect, toolsets)

        def is_unseen(dialect: int, toolsets: Sequence[tuple[Tool, ...]]) -> bool:
            return seen.isdisjoint(self._declarations(dialect, toolsets))

        candidates = range(config.dialects, config.dialects + _CANDIDATE_DIALECTS)
        # Tools that the thesaurus barely knows have no naming to spare. They differ in the prompt alone.
        probes = candidates[:_PROBED_DIALECTS]
        renamable = [tools for tools in toolsets if any(is_unseen(dialect, [tools]) for dialect in probes)]
        unseen = (dialect for dialect in candidates if is_unseen(dialect, renamable))
        return list(itertools.islice(unseen, config.held_out_dialects))

    def _declarations(self, dialect: int, toolsets: Sequence[tuple[Tool, ...]]) -> set[str]:
        """Return each way in which the toolsets can be declared under a dialect.

        These harnesses have the fewest tools that any can have, since more only add names to differ in.
        """
        readers = ["read", "shell"] if "files" in self._config.modules else ["read"]
        file_tools: Iterable[Any] = itertools.product(readers, self._config.edits)
        declarations = set()
        for reader, edit in file_tools:
            harness = Harness("", "", tools=ToolStyle(dialect=dialect, files=(reader,), edit=edit))
            declarations |= {build_toolbox(harness, tools).signatures for tools in toolsets if tools}
        return declarations


def _split_prompts() -> tuple[list[str], list[str]]:
    """Return the prompts for training and those held out. Each is a role and a rule; the diagonal is held out."""
    train: list[str] = []
    held_out: list[str] = []
    for role_index, role in enumerate(PHRASES["roles"]):
        for rule_index, rule in enumerate(PHRASES["rules"]):
            prompts = held_out if role_index == rule_index else train
            prompts.append(f"{role}\n\n{rule}")
    return train, held_out
