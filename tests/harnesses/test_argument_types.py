"""An argument reaches its tool with the value that the policy meant, whatever its schema and the call format."""

import copy
import functools
import json
import random
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

from ninefold import Call, Env, tool
from ninefold.envs.custom.methods import run_tool, tools_of
from ninefold.envs.types import Tool, ToolError
from ninefold.harnesses.chat.turn_formats import turn_format
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.formats.values import declared_value_schemas, read_untyped
from ninefold.harnesses.harness import NATIVE, ToolStyle
from ninefold.harnesses.messages import Message
from ninefold.harnesses.recorded_tools import read_tools
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tools.naming import renamable_paths
from ninefold.harnesses.tools.toolbox import Toolbox

# It writes no types, and writes values as Python does.
UNTYPED_TEMPLATE = (
    "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|{{ 'user' if m.role == 'tool' else m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %}<key>{{ key }}</key><value>{{ value }}</value>{% endfor %}"
    "</tool_call>{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
EVERY_FORMAT = [*FORMATS, NATIVE, "native, untyped"]
INTEGER = {"type": "integer"}
STRING = {"type": "string"}


class Van(BaseModel):
    kind: Literal["van"]
    doors: int
    colour: str | None = "white"


class Bike(BaseModel):
    kind: Literal["bike"]
    gears: int


class Crate(BaseModel):
    inside: list["Crate"]


class Depot(Env):
    @tool
    def clear(self, state, value: int | list[int]):
        return repr(value)

    @tool
    def light(self, state, value: Literal[1, 2, "all", "3"]):
        return repr(value)

    @tool
    def park(self, state, value: Annotated[Van | Bike, Field(discriminator="kind")]):
        return repr(value.model_dump())

    @tool
    def paint(self, state, value: Van):
        return repr(value.model_dump())

    @tool
    def label(self, state, value: str | None = None):
        return repr(value)

    @tool
    def sign(self, state, value: str):
        return repr(value)

    @tool
    def limit(self, state, value: int | None = 5):
        return repr(value)

    @tool
    def count(self, state, value: int = 5):
        return repr(value)

    @tool
    def lock(self, state, value: Literal["None", "front"] | None):
        return repr(value)

    @tool
    def weigh(self, state, value: list[float | None]):
        return repr(value)

    @tool
    def find(self, state, value: str | int):
        return repr(value)

    @tool
    def store(self, state, value: Any):
        return repr(value)

    @tool
    def pack(self, state, value: Crate):
        return repr(value.model_dump())


@functools.cache
def format_named(name):
    if name != "native, untyped":
        return turn_format(name, byte_renderer())
    tokenizer = copy.deepcopy(byte_renderer().tokenizer)
    tokenizer.chat_template = UNTYPED_TEMPLATE
    return turn_format(NATIVE, Renderer(tokenizer))


def received(format_name, toolbox, name, arguments):
    """Write a call as the policy would, and return the arguments that the harness makes of it."""
    turns = format_named(format_name)
    _, tokens = turns.sft_turn([Message("assistant", calls=(toolbox.to_shown(Call(name, arguments)),))])
    (call,) = turns.parse(tokens, toolbox.shown_tools).calls
    if isinstance(call, ToolError):
        raise call
    return toolbox.resolve(call)[1]


def result(format_name, name, value, dialect=0):
    toolbox = Toolbox(ToolStyle(dialect=dialect), tools_of(Depot()))
    return run_tool(Depot(), name, {}, received(format_name, toolbox, name, {"value": value}))


@pytest.mark.parametrize("format_name", EVERY_FORMAT)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("clear", [[4, 5], 4]),
        ("light", [2, "all", "3"]),
        ("park", [{"kind": "van", "doors": 3, "colour": "it's red"}, {"kind": "bike", "gears": 1}]),
        ("paint", [{"kind": "van", "doors": 3, "colour": None}]),
        ("label", [None, "12", "[1]", '"quoted"', ""]),
        ("sign", ["null", "None", "12", "{}"]),
        ("limit", [None, 3]),
        ("lock", ["None", "front"]),
        ("weigh", [[1.5, None]]),
        ("find", [7, "seven", "007", "true", "1.5", " 7"]),
        ("store", [{"a": [True, None]}, 1.5, False, None, "text", "[not a list"]),
        ("pack", [{"inside": [{"inside": [{"inside": []}]}]}]),
    ],
)
def test_a_value_arrives_as_it_was_meant(format_name, name, values):
    for dialect in (0, 3):
        assert [result(format_name, name, value, dialect) for value in values] == list(map(repr, values))


@pytest.mark.parametrize("format_name", EVERY_FORMAT)
def test_null_leaves_out_an_optional_argument_that_cannot_be_null(format_name):
    assert result(format_name, "count", None) == "5"


@pytest.mark.parametrize("format_name", EVERY_FORMAT)
@pytest.mark.parametrize(("name", "value"), [("clear", None), ("clear", "x"), ("light", True), ("limit", 1.5)])
def test_a_value_that_does_not_fit_is_the_agents_mistake(format_name, name, value):
    with pytest.raises(ToolError):
        result(format_name, name, value)


def test_declarations_name_no_definition_and_say_where_null_means_something():
    toolbox = Toolbox(ToolStyle(), tools_of(Depot()))
    assert "$" not in toolbox.schemas + toolbox.signatures
    assert "label(value?: string)" in toolbox.signatures
    assert "limit(value?: integer|null)" in toolbox.signatures


@pytest.mark.parametrize("format_name", EVERY_FORMAT)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"bay": {"$ref": "#/definitions/Bay"}}, "definitions": {"Bay": INTEGER}}, {"bay": 4}),
        ({"properties": {"bay": {"$ref": "#bay"}}, "$defs": {"Bay": STRING | {"$anchor": "bay"}}}, {"bay": "4"}),
        ({"properties": {"bay": {"$ref": "#/$defs/Any"}}, "$defs": {"Any": True}}, {"bay": [4]}),
        ({"properties": {"bay": True, "rows": {"type": "array", "items": True}}}, {"bay": {"a": 1}, "rows": ["b"]}),
        ({"properties": {"bay": {"type": ["integer", "null"]}}, "required": ["bay"]}, {"bay": None}),
        ({"properties": {"bay": {"type": "string", "nullable": True}}, "required": ["bay"]}, {"bay": None}),
        ({"properties": {"bay": {"type": "array", "items": [INTEGER, STRING]}}}, {"bay": [1, "a"]}),
        ({"properties": {"bay": {"type": "object", "properties": {}}}}, {"bay": {"a": 1}}),
        ({"properties": {"bay": {"properties": {"a": STRING}, "additionalProperties": INTEGER}}}, {"bay": {"b": 1}}),
        ({"properties": {"bay": INTEGER, "next": {"$ref": "#"}}, "type": "object"}, {"next": {"next": {"bay": 1}}}),
    ],
)
def test_schemas_that_pydantic_does_not_write_are_followed_too(format_name, schema, arguments):
    from_server = Tool.from_mcp({"name": "open", "inputSchema": schema})
    (from_data,) = read_tools([{"name": "open", "parameters": schema}])
    for declared in (from_server, from_data):
        toolbox = Toolbox(ToolStyle(), [declared])
        assert "$ref" not in toolbox.schemas
        assert repr(received(format_name, toolbox, "open", arguments)) == repr(arguments)


def test_a_definition_is_shown_in_place_of_its_reference():
    schema = {"properties": {"bay": {"$ref": "#/definitions/Bay"}}, "definitions": {"Bay": INTEGER}}
    assert Tool.from_mcp({"name": "open", "inputSchema": schema}).parameters == {"bay": INTEGER}


def test_a_choice_of_objects_takes_the_arguments_of_each():
    by_id = {"properties": {"id": INTEGER, "lot": STRING}, "required": ["id", "lot"]}
    by_name = {"properties": {"name": STRING, "lot": STRING}, "required": ["name", "lot"]}
    declared = Tool.from_mcp({"name": "open", "inputSchema": {"type": "object", "oneOf": [by_id, by_name]}})
    assert declared.parameters == {"id": INTEGER, "lot": STRING, "name": STRING}
    assert declared.optional == ("id", "name")


def test_definitions_that_all_hold_one_another_are_each_shown_once():
    references = {f"to_{name}": {"$ref": f"#/$defs/{name}"} for name in range(12)}
    definitions = {str(name): {"type": "object", "properties": references} for name in range(12)}
    declared = Tool.from_mcp({"name": "query", "inputSchema": {"properties": references, "$defs": definitions}})
    assert json.dumps(declared.parameters).count('"properties"') == 12


def test_a_clients_definitions_decide_how_a_value_is_read():
    properties = {"code": {"$ref": "#/$defs/Code"}, "size": {"$ref": "#/$defs/Size"}}
    schemas = declared_value_schemas({"properties": properties, "$defs": {"Code": STRING, "Size": INTEGER}})
    assert [read_untyped("12", schemas[name]) for name in properties] == ["12", 12]


@pytest.mark.parametrize("text", ["1e999", "NaN", "{1, 2}", "[b'a']", "[1e999]", "['\\ud800']", "[f()]", "[" * 500])
def test_what_json_cannot_hold_is_not_read_as_a_value(text):
    assert read_untyped(text, True) == text
    with pytest.raises(ToolError):
        read_untyped(text, {"type": ["number", "array", "object"]})


def random_schema(rng, depth=0):
    keys = "type enum const anyOf oneOf allOf properties required items $ref $defs default nullable a".split()
    leaves = [True, False, None, 1, "string", "integer", "null", "a", "#", "#/$defs/a", {}, []]
    kind = rng.randrange(4) if depth < 4 else 0
    if kind == 0:
        return rng.choice(leaves)
    if kind == 1:
        return [random_schema(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {key: random_schema(rng, depth + 1) for key in rng.sample(keys, 3)}


def test_no_schema_however_broken_raises_anything_but_a_tool_error():
    rng = random.Random(0)
    outcomes = set()
    for _ in range(1500):
        schema = random_schema(rng)
        parameters = {"properties": {"a": schema}, "$defs": {"a": random_schema(rng)}}
        text = rng.choice(["1", "a", "null", "[1]", '{"a": null}', "{'b': [{}]}", ""])
        declared_value_schemas(schema)
        declared = Tool.from_mcp({"name": "f", "inputSchema": parameters})
        toolbox = Toolbox(ToolStyle(dialect=1), [declared])
        assert toolbox.signatures.startswith("f(")
        assert "f" in set(renamable_paths("f", {"properties": declared.parameters}))
        try:
            read_untyped(text, schema)
            value = read_untyped(text, declared_value_schemas(parameters).get("a"))
            toolbox.resolve(Call("f", {"a": value}))
            outcomes.add(type(value))
        except ToolError:
            outcomes.add(ToolError)
    assert outcomes == {int, str, type(None), list, dict, ToolError}
