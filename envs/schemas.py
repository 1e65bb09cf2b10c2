"""Generated JSON schemas, in the plain form that harnesses show and parse."""

from typing import Any
from urllib.parse import unquote

_MOST_SCHEMAS = 10_000
_MOST_NESTED = 64
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = ("properties", "patternProperties")
_SCHEMAS = (
    "items",
    "prefixItems",
    "additionalProperties",
    "propertyNames",
    "contains",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
)
_MAY_BE_NULL = ("default", "const")


def plain_schema(schema: Any) -> Any:
    """Return the schema with references written out, titles dropped, and "this or null" as this.

    A definition that holds itself is shown there by its type alone. A reference that leads nowhere stays as it is.
    Raises ValueError if the result would be huge.
    """
    return _Inliner(schema).inline(schema, {}, ("#",), 0)


class _Inliner:
    """Writes out the references of one schema."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._count = 0

    def inline(self, schema: Any, definitions: dict[str, Any], enclosing: tuple[str, ...], depth: int) -> Any:
        """Write out one part. `definitions` are those in scope, and `enclosing` the references that it is inside."""
        self._count += 1
        if self._count > _MOST_SCHEMAS or depth > _MOST_NESTED:
            raise ValueError("a JSON schema is too large with its references written out")
        if isinstance(schema, list):
            return [self.inline(part, definitions, enclosing, depth + 1) for part in schema]
        if not isinstance(schema, dict):
            return schema
        for key in _DEFINITIONS:
            if isinstance(schema.get(key), dict):
                definitions = definitions | schema[key]

        own: dict[str, Any] = {}
        for key, value in schema.items():
            # JSON that came out of Arrow has a null for each key of the other schemas.
            if key in (*_DEFINITIONS, "title") or (value is None and key not in _MAY_BE_NULL):
                continue
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                parts = {name: part for name, part in value.items() if part is not None}
                own[key] = {name: self.inline(part, definitions, enclosing, depth + 1) for name, part in parts.items()}
            else:
                own[key] = self.inline(value, definitions, enclosing, depth + 1) if key in _SCHEMAS else value

        target = self._target(own.get("$ref"), definitions)
        if target is not None:
            reference = own.pop("$ref")
            if reference in enclosing:
                target = {"type": target["type"]} if "type" in target else {}
            own = _merged(self.inline(target, definitions, (*enclosing, reference), depth + 1), own)
        return _without_wrappers(own)

    def _target(self, reference: Any, definitions: dict[str, Any]) -> dict[str, Any] | None:
        """Return the schema that a `$ref` points to, or None if it leads nowhere."""
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        steps = [unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]]
        target = self._root
        for step in steps:
            children = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
            target = children.get(step) if isinstance(children, dict) else None
        if target is None and steps:
            # A schema that was pasted into another keeps its definitions, and still refers to them from the top.
            target = definitions.get(steps[-1])
        return target if isinstance(target, dict) else None


def _without_wrappers(schema: dict[str, Any]) -> dict[str, Any]:
    """Merge the parts of `allOf` into the schema, and the one option of a choice whose other is null."""
    for key in ("allOf", "anyOf", "oneOf"):
        if not isinstance(schema.get(key), list):
            continue
        parts = [part for part in schema[key] if part != {"type": "null"}]
        if all(isinstance(part, dict) for part in parts) and (key == "allOf" or len(parts) == 1):
            schema = {name: value for name, value in schema.items() if name != key and value is not None}
            for part in reversed(parts):
                schema = _merged(part, schema)
    return schema


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = base | own
    if isinstance(base.get("properties"), dict) and isinstance(own.get("properties"), dict):
        merged["properties"] = base["properties"] | own["properties"]
    if isinstance(base.get("required"), list) and isinstance(own.get("required"), list):
        merged["required"] = base["required"] + [name for name in own["required"] if name not in base["required"]]
    return merged
