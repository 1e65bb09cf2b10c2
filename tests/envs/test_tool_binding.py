import json
from typing import Annotated, Literal

import pytest

from ninefold.envs.custom.methods import tools_of
from ninefold.envs.files import EDIT, READ, FileEnvironment
from ninefold.envs.tools import Schema, declaration, tool
from ninefold.envs.types import Call, ToolError

Waits = Annotated[list[float], Schema(type="array", items={"type": "number", "unit": "seconds"})]


class Kitchen(FileEnvironment):
    @tool
    def boil(self, eggs: int, *, waits: Waits | None = None, pan: Literal["big", "small"]):
        """Boil some
        eggs."""
        return {"boiled": eggs, "in": pan}

    @tool(name="close", description="Shut the door.")
    def shut(self):
        pass


def test_a_signature_declares_a_tool_and_a_schema_keeps_its_order():
    boil = declaration(Kitchen.boil)
    assert (boil.name, boil.description, boil.optional) == ("boil", "Boil some eggs.", ("waits",))
    assert json.dumps(boil.parameters) == json.dumps(
        {
            "eggs": {"type": "integer"},
            "waits": {"type": "array", "items": {"type": "number", "unit": "seconds"}},
            "pan": {"enum": ["big", "small"], "type": "string"},
        }
    )


def test_inherited_tools_come_first_and_are_the_same_objects():
    assert Kitchen().tools == (READ, EDIT, declaration(Kitchen.boil), declaration(Kitchen.shut))


def test_a_call_runs_the_method_under_its_declared_name():
    kitchen = Kitchen()
    assert kitchen.call(Call("boil", {"eggs": 2, "pan": "big"})) == '{"boiled": 2, "in": "big"}'
    assert kitchen.call(Call("close")) == "Done."
    assert kitchen.tools[-1].description == "Shut the door."
    with pytest.raises(ToolError, match="no tool named shut"):
        kitchen.call(Call("shut"))


def test_a_users_tool_must_take_state():
    with pytest.raises(TypeError, match="read must take `state` first"):
        tools_of(Kitchen())
