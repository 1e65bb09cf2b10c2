"""The tool declarations, calls and results of a recorded conversation."""

import itertools
import json
from typing import Any

from ninefold.data.reading.values import Row, check_json, first_key, nested
from ninefold.envs.custom.schemas import plain_schema
from ninefold.envs.types import Call, Tool


def read_call(raw: Any) -> Call:
    """A call in OpenAI's layout, Anthropic's, Llama's or ShareGPT's."""
    function = _function(raw)
    arguments = function.get(first_key(function, "arguments", "parameters", "input", "args") or "") or {}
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
    """The tools, with their schemas' references written out. Of two with one name, the first is kept."""
    tools: dict[str, Tool] = {}
    for tool in map(_tool, declarations):
        tools.setdefault(tool.name, tool)
    return tuple(tools.values())


def in_call_order(messages: list[Row]) -> list[Row]:
    """The messages, with each turn's results in the order of its calls, which is all that pairs them in a prompt."""
    ordered: list[Row] = []
    calls: list[Any] = []
    for is_assistant, run in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        turn = list(run)
        if is_assistant:
            calls = [call for message in turn for call in message["tool_calls"]]
            ordered += turn
        else:
            results = iter(_paired([message for message in turn if message["role"] == "tool"], calls))
            ordered += [next(results) if message["role"] == "tool" else message for message in turn]
    return ordered


def _paired(results: list[Row], calls: list[Any]) -> list[Row]:
    """Results in the order of their calls: by id, else by the tool's name, else as they come."""
    if not calls and not any(map(_answered_id, results)):
        return results
    ids = [_id(call, "id", "call_id", "tool_call_id") for call in calls]
    names = [read_call(call).name for call in calls]
    has_ids = any(ids) or not calls
    places: dict[int, Row] = {}
    # The results that say most about their call choose first.
    for result in sorted(results, key=lambda result: (not (has_ids and _answered_id(result)), not result.get("name"))):
        free = [place for place in range(len(calls)) if place not in places]
        if has_ids and _answered_id(result):
            free = [place for place in free if ids[place] == _answered_id(result)]
        elif result.get("name"):
            free = [place for place in free if names[place] == result["name"]]
        if not free:
            which = _answered_id(result) or result.get("name") or result["content"]
            raise ValueError(f"a tool's message ({which!r:.40}) answers no call of the assistant's message before it")
        places[free[0]] = result
    for place in range(len(places)):
        if place not in places:
            raise ValueError(f"no message has the result of a call to {names[place]}, though a later call has one")
    return [places[place] for place in range(len(places))]


def _answered_id(result: Row) -> str | None:
    return _id(result, "tool_call_id", "tool_use_id", "call_id")


def _id(holder: Any, *keys: str) -> str | None:
    value = holder.get(first_key(holder, *keys)) if isinstance(holder, dict) else None
    return None if value in (None, "") else str(value)


def _function(raw: Any) -> Row:
    """OpenAI wraps calls and tools in `function`, and others do not. A list may hold each as JSON text."""
    raw = nested(raw)
    function = (raw.get("function") or raw) if isinstance(raw, dict) else None
    return function if isinstance(function, dict) else {}


def _tool(raw: Any) -> Tool:
    function = _function(raw)
    declared = nested(function.get(first_key(function, "parameters", "input_schema", "inputSchema") or "")) or {}
    schema = plain_schema(_as_object(declared))
    if not isinstance(function.get("name"), str) or not _is_schema(schema):
        raise ValueError("each of `tools` needs `function.name`, and a JSON schema in `function.parameters`")
    name = function["name"]
    parameters = schema.get("properties", {})
    if not parameters and schema.keys() & {"anyOf", "oneOf"}:
        raise ValueError(f"the tool {name} needs its parameters in `properties`, not in a choice of schemas")
    if _has_reference(schema):
        raise ValueError(f"the tool {name} has a `$ref` to something that its schema does not define")
    optional = tuple(key for key in parameters if key not in schema.get("required", []))
    return Tool(name, str(function.get("description") or ""), parameters, optional)


def _as_object(declared: Any) -> Any:
    """Some data sets, such as xLAM's, list the parameters with no object around them."""
    if not isinstance(declared, dict) or declared.keys() & {"properties", "$defs", "definitions"}:
        return declared
    if not all(isinstance(part, dict) for part in declared.values()):
        return declared
    required = [key for key, part in declared.items() if part.get("required", "default" not in part)]
    parameters = {
        key: {name: value for name, value in part.items() if name != "required" or isinstance(value, list)}
        for key, part in declared.items()
    }
    return {"properties": parameters, "required": required}


def _is_schema(raw: Any) -> bool:
    """Whether the parts of a schema that harnesses read have the right types."""
    if not isinstance(raw, dict):
        return False
    properties = raw.get("properties", {})
    required = raw.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list) and isinstance(raw.get("enum", []), list)):
        return False
    items = [raw["items"]] if isinstance(raw.get("items"), dict) else []
    return all(isinstance(key, str) for key in required) and all(map(_is_schema, [*properties.values(), *items]))


def _has_reference(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("$ref"), str) or any(map(_has_reference, value.values()))
    return isinstance(value, list) and any(map(_has_reference, value))
