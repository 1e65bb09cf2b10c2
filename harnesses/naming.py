"""Generated dialects: the same tools under other names. Dialect 0 keeps the environment's own."""

import functools
from collections.abc import Iterable, Sequence
from importlib import resources

import yaml

from ninefold import seeds
from ninefold.envs.types import Tool

THESAURUS: dict[str, list[str]] = yaml.safe_load(
    resources.files("ninefold.harnesses").joinpath("data/thesaurus.yaml").read_text()
)
SPELLINGS = tuple(spelling for word, others in THESAURUS.items() for spelling in (word, *others))


@functools.cache
def spell(dialect: int, names: tuple[str, ...]) -> dict[str, str]:
    """The dialect's spelling of each name. Names that would collide all keep their own."""
    spelt = {name: "_".join(_spell_word(dialect, word) for word in name.split("_")) for name in names}
    return spelt if len(set(spelt.values())) == len(spelt) else {name: name for name in names}


def names_in(tools: Iterable[Tool]) -> tuple[str, ...]:
    return tuple(name for tool in tools for name in (tool.name, *tool.parameters))


def rename(dialect: int, tools: Sequence[Tool]) -> list[Tool]:
    new = spell(dialect, names_in(tools))
    return [
        Tool(
            new[tool.name],
            tool.description,
            {new[name]: schema for name, schema in tool.parameters.items()},
            tuple(new[name] for name in tool.optional),
        )
        for tool in tools
    ]


def _spell_word(dialect: int, word: str) -> str:
    options = [word, *THESAURUS.get(word, [])]
    return options[seeds.derive("dialect", dialect, word) % len(options)] if dialect else word
