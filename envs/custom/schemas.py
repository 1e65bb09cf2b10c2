"""Generated JSON schemas, in the plain form that harnesses show and parse."""

from typing import Any

_MOST_NESTED = 4


def plain_schema(schema: Any, definitions: Any = None, depth: int = 0) -> Any:
    """References are written out, titles dropped, and "this or null" becomes this."""
    if not isinstance(schema, dict):
        return schema
    definitions = schema.get("$defs", definitions) or {}
    own = {key: value for key, value in schema.items() if key not in ("$defs", "$ref", "title")}
    if "$ref" in schema and depth < _MOST_NESTED:
        return plain_schema(definitions.get(schema["$ref"].rpartition("/")[2], {}) | own, definitions, depth + 1)
    if len(options := [option for option in own.get("anyOf", ()) if option != {"type": "null"}]) == 1:
        rest = {key: value for key, value in own.items() if key != "anyOf" and value is not None}
        return plain_schema(options[0] | rest, definitions, depth)
    if "anyOf" in own:
        own["anyOf"] = [plain_schema(option, definitions, depth) for option in own["anyOf"]]
    if "properties" in own:
        own["properties"] = {key: plain_schema(part, definitions, depth) for key, part in own["properties"].items()}
    return own | {key: plain_schema(own[key], definitions, depth) for key in ("items",) if key in own}
