"""The same tools under other names, units and enum spellings, and the way back."""

import json
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

import yaml

from ninefold.core import seeds
from ninefold.envs.types import ToolError
from ninefold.harnesses.harness import ToolStyle

THESAURUS: dict[str, list[str]] = yaml.safe_load(
    resources.files("ninefold.harnesses").joinpath("data/thesaurus.yaml").read_text()
)
SPELLINGS = tuple(spelling for word, others in THESAURUS.items() for spelling in (word, *others))
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_MOST_TIME = 1e12


class Translation:
    """Between the values of a JSON schema and those of `shown`, the schema that the agent sees."""

    def __init__(self, style: ToolStyle, path: str, schema: Mapping[str, Any]) -> None:
        self.shown = dict(schema)
        properties = schema.get("properties", {})
        self._parts = {key: Translation(style, f"{path}.{key}", part) for key, part in properties.items()}
        self._items = Translation(style, path, schema["items"]) if isinstance(schema.get("items"), dict) else None
        words = [value for value in schema.get("enum", ()) if isinstance(value, str)]
        self._spelt = spell(style, f"{path}.", [*properties, *words])
        self._own = {new: old for old, new in self._spelt.items()}
        self._scale = 1000 if (schema.get("unit"), style.time_unit) == ("seconds", "milliseconds") else 1
        if properties:
            self.shown["properties"] = {self._spelt[key]: part.shown for key, part in self._parts.items()}
            self.shown["required"] = [self._spelt.get(key, key) for key in schema.get("required", ())]
        if self._items:
            self.shown["items"] = self._items.shown
        if words:
            self.shown["enum"] = [self.outward(value) for value in schema["enum"]]
        if self._scale > 1:
            self.shown["unit"] = style.time_unit

    def outward(self, value: Any) -> Any:
        if self._parts and isinstance(value, Mapping):
            return {self._spelt[key]: self._parts[key].outward(part) for key, part in value.items()}
        if self._items and isinstance(value, list):
            return [self._items.outward(item) for item in value]
        if isinstance(value, str):
            return self._spelt.get(value, value)
        return value * self._scale if self._scale > 1 else value

    def inward(self, value: Any, label: str) -> Any:
        """Raises ToolError, in the agent's own terms, for a value that does not fit."""
        shown = self.shown
        if (types := _TYPES.get(str(shown.get("type")))) and type(value) not in types:
            raise ToolError(f"{label} must be of type {shown['type']}")
        if "enum" in shown and value not in shown["enum"]:
            raise ToolError(f"{label} must be one of {json.dumps(shown['enum'])}")
        if "properties" in shown and isinstance(value, dict):
            if value.keys() - self._own.keys():
                raise ToolError(f"{label} takes {', '.join(self._own) or 'no arguments'}")
            if missing := [key for key in shown.get("required", ()) if key not in value]:
                raise ToolError(f"{missing[0]} is missing")
            return {self._own[key]: self._parts[self._own[key]].inward(part, key) for key, part in value.items()}
        if self._items and isinstance(value, list):
            return [self._items.inward(item, f"each of {label}") for item in value]
        if self._scale > 1 and isinstance(value, int | float):
            return max(-_MOST_TIME, min(value, _MOST_TIME)) / self._scale
        return self._own.get(value, value) if isinstance(value, str) else value


def paths_of(path: str, schema: Mapping[str, Any]) -> Iterator[str]:
    """Everything in a schema that a style can rename."""
    yield path
    yield from (f"{path}.{value}" for value in schema.get("enum", ()))
    yield from paths_of(path, schema["items"]) if "items" in schema else ()
    for key, part in schema.get("properties", {}).items():
        yield from paths_of(f"{path}.{key}", part)


def spell(style: ToolStyle, prefix: str, names: list[str]) -> dict[str, str]:
    """How the style spells some names that stand side by side. A dialect that would make two alike is left out."""
    for dialect in (style.dialect, 0):
        spelt = {name: style.names.get(prefix + name) or _in_dialect(dialect, name) for name in names}
        if len(set(spelt.values())) == len(spelt):
            return spelt
    twice = next(new for new in spelt.values() if list(spelt.values()).count(new) > 1)
    raise ValueError(f"{' and '.join(prefix + old for old in spelt if spelt[old] == twice)} are both spelt {twice}")


def _in_dialect(dialect: int, name: str) -> str:
    words = []
    for word in name.split("_"):
        options = [word, *THESAURUS.get(word, [])]
        words.append(options[seeds.derive("dialect", dialect, word) % len(options)] if dialect else word)
    return "_".join(words)
