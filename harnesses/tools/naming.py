"""Renaming tools, arguments and enum values as a harness's style says, and translating a model's calls back."""

import json
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

import yaml

from ninefold.core import seeds
from ninefold.envs.schemas import admits, has_type, list_of, listed_values, properties_of
from ninefold.envs.types import ToolError
from ninefold.harnesses.harness import ToolStyle

THESAURUS: dict[str, list[str]] = yaml.safe_load(
    resources.files("ninefold.harnesses").joinpath("data/thesaurus.yaml").read_text()
)
SPELLINGS = tuple(spelling for word, synonyms in THESAURUS.items() for spelling in (word, *synonyms))
"""Every word in the thesaurus."""
_MAX_MILLISECONDS = 1e12
"""A time is clamped to this, since dividing a huge integer would overflow."""


class SchemaTranslation:
    """Translates values between a real JSON schema and `shown`, which has the style's names and unit of time."""

    def __init__(self, style: ToolStyle, path: str, schema: Mapping[str, Any]) -> None:
        """`path` is where the schema is, as `ToolStyle.names` writes it."""
        properties = properties_of(schema)
        self._properties = {key: SchemaTranslation(style, f"{path}.{key}", part) for key, part in properties.items()}
        items = schema.get("items")
        self._items = SchemaTranslation(style, path, items) if isinstance(items, dict) else None
        enum_words = [value for value in list_of(schema, "enum") if isinstance(value, str)]
        self._shown_names = rename(style, f"{path}.", [*properties, *enum_words])
        self._real_names = {shown: real for real, shown in self._shown_names.items()}
        self._required = [
            self._shown_names.get(key, key) for key in list_of(schema, "required") if isinstance(key, str)
        ]
        # A tool says that it takes no arguments with `additionalProperties`. Elsewhere, no properties means any.
        self._takes_other_keys = bool(schema.get("patternProperties")) or (
            schema.get("additionalProperties", not properties) is not False
        )
        self._in_milliseconds = schema.get("unit") == "seconds" and style.time_unit == "milliseconds"

        self.shown = dict(schema)
        if properties:
            self.shown["properties"] = {self._shown_names[key]: part.shown for key, part in self._properties.items()}
            self.shown["required"] = self._required
        if self._items:
            self.shown["items"] = self._items.shown
        if enum_words:
            self.shown["enum"] = [self.to_shown(value) for value in schema["enum"]]
        if self._in_milliseconds:
            self.shown["unit"] = style.time_unit

    def to_shown(self, value: Any) -> Any:
        """Translate a value of the real schema into what the model would write."""
        if self._properties and isinstance(value, Mapping):
            shown = {}
            for key, part in value.items():
                translation = self._properties.get(key)
                shown[self._shown_names.get(key, key)] = translation.to_shown(part) if translation else part
            return shown
        if self._items and isinstance(value, list):
            return [self._items.to_shown(item) for item in value]
        if isinstance(value, str):
            return self._shown_names.get(value, value)
        return value * 1000 if self._in_milliseconds and value is not None else value

    def to_real(self, value: Any, label: str) -> Any:
        """Check a value that the model wrote, and translate it to the real schema.

        One that does not fit raises a ToolError that calls it `label`, and uses only names that the model was shown.
        """
        if not admits(self.shown, value):
            raise ToolError(f"{label} must {self._requirement(value)}")
        if isinstance(value, dict):
            return self._object_to_real(value, label)
        if self._items and isinstance(value, list):
            return [self._items.to_real(item, f"each of {label}") for item in value]
        if self._in_milliseconds and isinstance(value, int | float):
            return max(-_MAX_MILLISECONDS, min(value, _MAX_MILLISECONDS)) / 1000
        return self._real_names.get(value, value) if isinstance(value, str) else value

    def _requirement(self, value: Any) -> str:
        """Say what a value that the schema does not admit fails to do."""
        if not has_type(self.shown, value):
            return f"be of type {' or '.join(map(str, list_of(self.shown, 'type') or [self.shown['type']]))}"
        if listed_values(self.shown):
            return f"be one of {json.dumps(listed_values(self.shown))}"
        return "fit one of its declared forms"

    def _object_to_real(self, value: dict[str, Any], label: str) -> dict[str, Any]:
        if value.keys() - self._real_names.keys() and not self._takes_other_keys:
            raise ToolError(f"{label} takes {', '.join(self._real_names) or 'no arguments'}")
        for key in self._required:
            if key not in value:
                raise ToolError(f"{key} is missing")
        real = {}
        for key, part in value.items():
            real_key = self._real_names.get(key, key)
            translation = self._properties.get(real_key)
            if translation is None:
                real[real_key] = part
            # Null for an optional argument that cannot be null is a way of leaving it out.
            elif part is not None or key in self._required or admits(translation.shown, None):
                real[real_key] = translation.to_real(part, key)
        return real


def renamable_paths(path: str, schema: Mapping[str, Any]) -> Iterator[str]:
    """Yield the path of everything in a schema that `ToolStyle.names` can rename."""
    yield path
    for value in list_of(schema, "enum"):
        yield f"{path}.{value}"
    if isinstance(schema.get("items"), dict):
        yield from renamable_paths(path, schema["items"])
    for key, part in properties_of(schema).items():
        yield from renamable_paths(f"{path}.{key}", part)


def rename(
    style: ToolStyle, prefix: str, names: list[str], own_styles: Mapping[str, ToolStyle] | None = None
) -> dict[str, str]:
    """Return the style's name for each of some sibling names, whose paths start with `prefix`.

    A name that is in `own_styles` follows that instead.

    If the dialect would make two of them alike, it is not applied. If `style.names` does, this raises ValueError.
    """
    styles = dict.fromkeys(names, style) | dict(own_styles or {})
    for has_dialect in (True, False):
        renamed = {
            name: own.names.get(prefix + name) or _in_dialect(own.dialect if has_dialect else 0, name)
            for name, own in styles.items()
        }
        if len(set(renamed.values())) == len(renamed):
            return renamed
    new_names = list(renamed.values())
    duplicate = next(name for name in new_names if new_names.count(name) > 1)
    clashing = [prefix + old for old, new in renamed.items() if new == duplicate]
    raise ValueError(f"{' and '.join(clashing)} are both spelt {duplicate}")


def _in_dialect(dialect: int, name: str) -> str:
    """Replace each word of a snake_case name by the dialect's synonym for it."""
    if not dialect:
        return name
    words = []
    for word in name.split("_"):
        options = [word, *THESAURUS.get(word, [])]
        words.append(options[seeds.derive("dialect", dialect, word) % len(options)])
    return "_".join(words)
