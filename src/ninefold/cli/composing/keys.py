"""Listing every key of a config dataclass."""

import dataclasses
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

PLACEHOLDERS = {"domains": "NAME", "experts": "EFFORT", "mix": "ENV"}
"""What stands for an entry's name, in each mapping whose entries are sections."""


class Key(NamedTuple):
    """One key of a schema: a setting, or a section that holds more keys."""

    path: tuple[str, ...]
    owner: type
    """The dataclass of which it is a field."""
    field: dataclasses.Field[Any]
    annotation: Any

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_mapping(self) -> bool:
        return typing.get_origin(self.annotation) is dict

    @property
    def section(self) -> type | None:
        """The dataclass that the key holds, or that each entry of its mapping does."""
        held = typing.get_args(self.annotation)[1] if self.is_mapping else self.annotation
        return held if isinstance(held, type) and dataclasses.is_dataclass(held) else None


def schema_keys(schema: type, prefix: tuple[str, ...] = ()) -> Iterator[Key]:
    """Yield each key in order, a section before its own keys, as in `domains.NAME.experts.EFFORT.tau`."""
    annotations = typing.get_type_hints(schema)
    for field in dataclasses.fields(schema):
        key = Key((*prefix, field.name), schema, field, annotations[field.name])
        yield key
        if key.section and key.is_mapping:
            yield from schema_keys(key.section, (*key.path, PLACEHOLDERS[field.name]))
        elif key.section:
            yield from schema_keys(key.section, key.path)
