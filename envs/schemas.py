"""JSON schemas: the plain form that harnesses show, and which values a schema admits.

Schemas come from pydantic, MCP servers, data sets and clients, so any part of one may be missing or of the wrong type.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

NULL = {"type": "null"}
_MOST_SCHEMAS = 10_000
_MOST_NESTED = 64
_DEFINITIONS = ("$defs", "definitions")
_CHOICES = ("anyOf", "oneOf")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_SCHEMAS = ("items", "prefixItems", "propertyNames", "contains", *_CHOICES, "allOf", "not", "if", "then", "else")
_SCHEMAS_OR_FLAGS = ("additionalProperties", "unevaluatedProperties", "additionalItems", "unevaluatedItems")
_MAY_BE_NULL = ("default", "const")
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


def plain_schema(schema: Any) -> Any:
    """Return the schema with references written out, titles dropped, and `true` as `{}`.

    "This or null" becomes this where null is the default, since leaving the value out then says the same.
    A definition that holds itself is shown there by its type alone. A reference that leads nowhere stays as it is.
    Raises ValueError if the result would be huge.
    """
    inliner = _Inliner(schema, each_once=False)
    try:
        return inliner.inline(schema, {}, ("#",), 0)
    except ValueError:
        if not inliner.met_recursion:
            raise
    # Definitions that all hold one another can be nested in too many orders.
    return _Inliner(schema, each_once=True).inline(schema, {}, ("#",), 0)


def arguments_of(schema: Any) -> tuple[dict[str, dict[str, Any]], tuple[str, ...]]:
    """Return each argument's schema, and the names of the optional ones, from a plain schema of a tool's arguments.

    Where that is a choice of objects, an argument is required only if all of them require it.
    """
    objects = list(options(schema))
    found: dict[str, list[dict[str, Any]]] = {}
    for option in objects:
        for name, part in properties_of(option).items():
            if part not in found.setdefault(name, []):
                found[name].append(part)
    arguments = {name: parts[0] if len(parts) == 1 else {"anyOf": parts} for name, parts in found.items()}
    optional = tuple(name for name in arguments if any(name not in list_of(option, "required") for option in objects))
    return arguments, optional


def properties_of(schema: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the schema of each property that an object may have."""
    properties = schema.get("properties")
    if not isinstance(properties, Mapping):
        return {}
    return {name: part if isinstance(part, dict) else {} for name, part in properties.items() if part is not False}


def list_of(schema: Mapping[str, Any], key: str) -> list[Any]:
    """Return the list under a key such as `required` or `enum`, or an empty one if there is none."""
    value = schema.get(key)
    return list(value) if isinstance(value, list | tuple) else []


def options(schema: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yield the schemas that a schema is a choice of, or else itself. What is no schema admits everything."""
    if schema is False:
        return
    if not isinstance(schema, Mapping) or depth > _MOST_NESTED:
        yield {}
        return
    own = {key: value for key, value in schema.items() if key not in (*_CHOICES, "allOf")}
    parts = [part for key in _CHOICES for part in list_of(schema, key)]
    if len(list_of(schema, "allOf")) == 1:
        parts = parts or schema["allOf"]
    for part in parts or [None]:
        for option in options(part, depth + 1):
            yield _merged(own, option)
    if schema.get("nullable") is True:
        # OpenAPI's way to say it.
        yield NULL


def admits(schema: Any, value: Any) -> bool:
    """Whether a JSON value has a type that the schema allows, and is listed if it lists values.

    Bounds, patterns and what is inside a list or an object are not looked at.
    """
    for option in options(schema):
        listed = listed_values(option)
        # To Python, True is 1.
        is_listed = any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in listed)
        if has_type(option, value) and (is_listed or not listed):
            return True
    return False


def has_type(option: Mapping[str, Any], value: Any) -> bool:
    """Whether a value is of a schema's `type`. A type that JSON Schema does not have could be any."""
    names = [str(name).lower() for name in list_of(option, "type") or [option.get("type")]]
    return any(name not in _PYTHON_TYPES or type(value) in _PYTHON_TYPES[name] for name in names)


def listed_values(option: Mapping[str, Any]) -> list[Any]:
    """Return the values of a schema's `const` or `enum`."""
    # JSON that came out of Arrow has a null `const` in every schema.
    return [option["const"]] if option.get("const") is not None else list_of(option, "enum")


class _Inliner:
    """Writes out the references of one schema. With `each_once`, only the first use of a definition is whole."""

    def __init__(self, root: Any, *, each_once: bool) -> None:
        self._root = root
        self._each_once = each_once
        self._written: set[str] = set()
        self._count = 0
        self.met_recursion = False

    def inline(self, schema: Any, definitions: dict[str, Any], enclosing: tuple[str, ...], depth: int) -> Any:
        """Write out one part. `definitions` are those in scope, and `enclosing` the references that it is inside."""
        self._count += 1
        if self._count > _MOST_SCHEMAS or depth > _MOST_NESTED:
            raise ValueError("a JSON schema is too large with its references written out")
        if isinstance(schema, list):
            return [self.inline(part, definitions, enclosing, depth + 1) for part in schema]
        if not isinstance(schema, dict):
            return {} if schema is True else schema
        for key in _DEFINITIONS:
            if isinstance(schema.get(key), dict):
                definitions = definitions | schema[key]

        own: dict[str, Any] = {}
        for key, value in schema.items():
            # JSON that came out of Arrow has a null for each key of the other schemas.
            if key in (*_DEFINITIONS, "title") or (value is None and key not in _MAY_BE_NULL):
                continue
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                parts = {name: part for name, part in value.items() if part is not None and part is not False}
                own[key] = {name: self.inline(part, definitions, enclosing, depth + 1) for name, part in parts.items()}
            elif key in _SCHEMAS or (key in _SCHEMAS_OR_FLAGS and value is not True):
                own[key] = self.inline(value, definitions, enclosing, depth + 1)
            elif key == "discriminator" and isinstance(value, dict):
                # Its `mapping` names definitions, which are gone.
                own[key] = {name: part for name, part in value.items() if name != "mapping"}
            else:
                own[key] = value

        target = self._target(own.get("$ref"), definitions)
        if target is not None:
            reference = own.pop("$ref")
            self.met_recursion |= reference in enclosing
            if reference in enclosing or (self._each_once and reference in self._written):
                target = {"type": target["type"]} if "type" in target else {}
            self._written.add(reference)
            own = _merged(self.inline(target, definitions, (*enclosing, reference), depth + 1), own)
        return _without_null_option(_without_all_of(own))

    def _target(self, reference: Any, definitions: dict[str, Any]) -> dict[str, Any] | None:
        """Return the schema that a `$ref` points to, or None if it leads nowhere."""
        if not isinstance(reference, str):
            return None
        if reference != "#" and not reference.startswith("#/"):
            named = (part for part in definitions.values() if isinstance(part, dict))
            return next((part for part in named if reference in (part.get("$id"), f"#{part.get('$anchor')}")), None)
        steps = [unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]]
        target = self._root
        for step in steps:
            children = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
            target = children.get(step) if isinstance(children, dict) else None
        if target is None and steps:
            # A schema that was pasted into another keeps its definitions, and still refers to them from the top.
            target = definitions.get(steps[-1])
        if target is True:
            return {}
        return target if isinstance(target, dict) else None


def _without_all_of(schema: dict[str, Any]) -> dict[str, Any]:
    """Merge the parts of `allOf` into the schema."""
    parts = schema.get("allOf")
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        return schema
    schema = {key: value for key, value in schema.items() if key != "allOf"}
    for part in reversed(parts):
        schema = _merged(part, schema)
    return schema


def _without_null_option(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace a choice of one schema and null by that schema, with null among its types unless it is the default."""
    for key in _CHOICES:
        given = list_of(schema, key)
        parts = [part for part in given if part != NULL]
        if len(parts) != 1 or not isinstance(parts[0], dict):
            continue
        merged = _merged(parts[0], {name: value for name, value in schema.items() if name != key and value is not None})
        if parts == given or schema.get("default", True) is None:
            return merged
        if isinstance(merged.get("type"), str) and "const" not in merged:
            listed = {"enum": [*list_of(merged, "enum"), None]} if "enum" in merged else {}
            return merged | {"type": [merged["type"], "null"]} | listed
    return schema


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = base | own
    if isinstance(base.get("properties"), dict) and isinstance(own.get("properties"), dict):
        merged["properties"] = base["properties"] | own["properties"]
    if isinstance(base.get("required"), list) and isinstance(own.get("required"), list):
        merged["required"] = base["required"] + [name for name in own["required"] if name not in base["required"]]
    return merged
