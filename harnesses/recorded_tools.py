"""Reading the tool declarations, calls and results of a recorded conversation, in the layouts that data sets use."""

import itertools
import json
from typing import Any

from ninefold.data.reading.cells import Row, check_json, first_key, parse_nested
from ninefold.envs.schemas import plain_schema
from ninefold.envs.types import Call, Tool


def read_call(raw: Any) -> Call:
    """Read a tool call in OpenAI's layout, Anthropic's, Llama's or ShareGPT's."""
    function = _unwrap_function(raw)
    arguments = _first_value(function, "arguments", "parameters", "input", "args") or {}
    try:
        # Text that was read as a Python literal may hold what JSON cannot.
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError("a message's tool call needs `function.name`, and a JSON object in `function.arguments`")
    check_json(arguments)
    return Call(function["name"], arguments)


def read_tools(declarations: list[Any]) -> tuple[Tool, ...]:
    """Read tool declarations, with their schemas' references written out. Of two with one name, the first is kept."""
    tools: dict[str, Tool] = {}
    for tool in map(_read_tool, declarations):
        tools.setdefault(tool.name, tool)
    return tuple(tools.values())


def in_call_order(messages: list[Row]) -> list[Row]:
    """Return the messages with each turn's results in the order of its calls. In a prompt, only order pairs them."""
    ordered: list[Row] = []
    calls: list[Any] = []
    for is_assistant, run in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        turn = list(run)
        if is_assistant:
            calls = [call for message in turn for call in message["tool_calls"]]
            ordered += turn
        else:
            results = [message for message in turn if message["role"] == "tool"]
            sorted_results = iter(_sort_results(results, calls))
            ordered += [next(sorted_results) if message["role"] == "tool" else message for message in turn]
    return ordered


def _sort_results(results: list[Row], calls: list[Any]) -> list[Row]:
    """Match each result to a call (by id, else by the tool's name, else as they come) and return them in that order."""
    if not calls and not any(map(_result_id, results)):
        return results
    call_ids = [_read_id(call, "id", "call_id", "tool_call_id") for call in calls]
    call_names = [read_call(call).name for call in calls]
    ids_count = any(call_ids) or not calls

    def usable_id(result: Row) -> str | None:
        return _result_id(result) if ids_count else None

    by_call: dict[int, Row] = {}
    # The results that say most about their call choose first: those with an id, and then those with a name.
    for result in sorted(results, key=lambda result: (not usable_id(result), not result.get("name"))):
        candidates = [index for index in range(len(calls)) if index not in by_call]
        if usable_id(result):
            candidates = [index for index in candidates if call_ids[index] == usable_id(result)]
        elif result.get("name"):
            candidates = [index for index in candidates if call_names[index] == result["name"]]
        if not candidates:
            label = _result_id(result) or result.get("name") or result["content"]
            raise ValueError(f"a tool's message ({label!r:.40}) answers no call of the assistant's message before it")
        by_call[candidates[0]] = result

    for index in range(len(by_call)):
        if index not in by_call:
            raise ValueError(f"no message has the result of a call to {call_names[index]}, though a later call has one")
    return [by_call[index] for index in range(len(by_call))]


def _result_id(result: Row) -> str | None:
    """Return the id of the call that a result says it answers."""
    return _read_id(result, "tool_call_id", "tool_use_id", "call_id")


def _read_id(raw: Any, *keys: str) -> str | None:
    value = raw.get(first_key(raw, *keys)) if isinstance(raw, dict) else None
    return None if value in (None, "") else str(value)


def _first_value(function: Row, *keys: str) -> Any:
    return function.get(first_key(function, *keys) or "")


def _unwrap_function(raw: Any) -> Row:
    """Return the fields of a call or a tool. OpenAI wraps them in `function`, and a list may hold them as JSON text."""
    raw = parse_nested(raw)
    if not isinstance(raw, dict):
        return {}
    function = raw.get("function") or raw
    return function if isinstance(function, dict) else {}


def _read_tool(raw: Any) -> Tool:
    function = _unwrap_function(raw)
    declared = parse_nested(_first_value(function, "parameters", "input_schema", "inputSchema")) or {}
    schema = plain_schema(_as_object_schema(declared))
    name = function.get("name")
    if not isinstance(name, str) or not _is_schema(schema):
        raise ValueError("each of `tools` needs `function.name`, and a JSON schema in `function.parameters`")
    parameters = schema.get("properties", {})
    if not parameters and schema.keys() & {"anyOf", "oneOf"}:
        raise ValueError(f"the tool {name} needs its parameters in `properties`, not in a choice of schemas")
    if _has_reference(schema):
        raise ValueError(f"the tool {name} has a `$ref` to something that its schema does not define")
    optional = tuple(key for key in parameters if key not in schema.get("required", []))
    return Tool(name, str(function.get("description") or ""), parameters, optional)


def _as_object_schema(declared: Any) -> Any:
    """Wrap parameters that are listed with no object schema around them, as in xLAM's data sets."""
    if not isinstance(declared, dict) or declared.keys() & {"properties", "$defs", "definitions"}:
        return declared
    if not all(isinstance(schema, dict) for schema in declared.values()):
        return declared
    properties = {}
    required = []
    for name, schema in declared.items():
        if schema.get("required", "default" not in schema):
            required.append(name)
        # A list under `required` is JSON Schema's own, and names a nested object's fields.
        properties[name] = {key: value for key, value in schema.items() if key != "required" or isinstance(value, list)}
    return {"properties": properties, "required": required}


def _is_schema(raw: Any) -> bool:
    """Whether the parts of a schema that harnesses read have the right types."""
    if not isinstance(raw, dict):
        return False
    properties = raw.get("properties", {})
    required = raw.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list) and isinstance(raw.get("enum", []), list)):
        return False
    children = list(properties.values())
    if isinstance(raw.get("items"), dict):
        children.append(raw["items"])
    return all(isinstance(key, str) for key in required) and all(map(_is_schema, children))


def _has_reference(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("$ref"), str) or any(map(_has_reference, value.values()))
    return isinstance(value, list) and any(map(_has_reference, value))
