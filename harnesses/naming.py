"""Generated dialects: the same tools under other names. Dialect 0 keeps the environment's own."""

import functools
from importlib import resources

import yaml

from ninefold import seeds
from ninefold.envs.types import Tool

THESAURUS: dict[str, list[str]] = yaml.safe_load(
    resources.files("ninefold.harnesses").joinpath("data/thesaurus.yaml").read_text()
)
SPELLINGS = tuple(spelling for word, others in THESAURUS.items() for spelling in (word, *others))


@functools.lru_cache(maxsize=4096)
def spell(dialect: int, tools: tuple[Tool, ...]) -> dict[str, str]:
    """The dialect's spelling of each tool and argument name. If two would collide, all keep their own."""
    names = [name for tool in tools for name in (tool.name, *tool.parameters)]
    spelt = {name: "_".join(_spell_word(dialect, word) for word in name.split("_")) for name in names}
    return spelt if len(set(spelt.values())) == len(spelt) else {name: name for name in names}


@functools.lru_cache(maxsize=4096)
def rename(dialect: int, tools: tuple[Tool, ...]) -> dict[str, Tool]:
    """The tools as the dialect presents them, by their new names."""
    new = spell(dialect, tools)
    return {
        new[tool.name]: Tool(
            new[tool.name],
            tool.description,
            {new[name]: schema for name, schema in tool.parameters.items()},
            tuple(new[name] for name in tool.optional),
        )
        for tool in tools
    }


def _spell_word(dialect: int, word: str) -> str:
    options = [word, *THESAURUS.get(word, [])]
    return options[seeds.derive("dialect", dialect, word) % len(options)] if dialect else word
