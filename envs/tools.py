"""`@tool`: a function's signature and docstring declare a tool, and its body runs it."""

import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, overload

from PIL import Image
from pydantic import TypeAdapter

from ninefold.data.pictures.picture import picture_from_image
from ninefold.data.pictures.text import illustrated
from ninefold.envs.schemas import NULL, plain_schema
from ninefold.envs.types import Call, Environment, Tool, ToolError

F = TypeVar("F", bound=Callable[..., Any])
_MARK = "_ninefold_tool"
_HINTS = "_ninefold_hints"
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Schema:
    """An argument's exact JSON schema, as in `Annotated[float, Schema(type="number", unit="seconds")]`."""

    def __init__(self, **keys: Any) -> None:
        self.keys = keys


class BoundTool(NamedTuple):
    """A tool's declaration, and the function that runs it."""

    declaration: Tool
    function: Callable[..., Any]
    attribute: str
    """The function's name in its class or module."""


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, name: str = "", description: str = "") -> Callable[[F], F]: ...
def tool(function: F | None = None, /, *, name: str = "", description: str = "") -> F | Callable[[F], F]:
    """Mark a method as a tool. The agent is shown its name, its docstring and its annotated arguments.

    It is not shown the first parameter, which is what the tool works on, nor a `state` after that. The tools of an
    `Env` or a `HarnessModule` take `(self, state, ...)`. An argument with a default is optional.

    `name` and `description` replace the function's name and docstring.
    """

    def mark(function: F) -> F:
        setattr(function, _MARK, name)
        function.__doc__ = description or function.__doc__
        return function

    return mark if function is None else mark(function)


def declaration(function: Callable[..., Any]) -> Tool:
    """Return the declaration of a `@tool` function. It is the same object each time."""
    return _declare(function, getattr(function, _MARK) or function.__name__)


@functools.cache
def bound_tools(owner: type | types.ModuleType) -> Mapping[str, BoundTool]:
    """Return the `@tool` functions of a class or a module by name, in the order of definition, inherited ones first."""
    members: dict[str, Any] = {}
    for namespace in reversed(owner.__mro__) if isinstance(owner, type) else [owner]:
        members |= vars(namespace)
    bound = {}
    for member_name, member in members.items():
        given_name = getattr(member, _MARK, None)
        if isinstance(given_name, str):
            name = given_name or member_name
            bound[name] = BoundTool(_declare(member, name), member, member_name)
    return bound


@functools.cache
def declarations(owner: type | types.ModuleType) -> tuple[Tool, ...]:
    """Return the declarations of `bound_tools(owner)`."""
    return tuple(bound.declaration for bound in bound_tools(owner).values())


def find_tool(tools: Mapping[str, BoundTool], name: str) -> Callable[..., Any]:
    """Return the function that runs the tool `name`. Calling one that is not there is the agent's mistake."""
    if name not in tools:
        raise ToolError(f"there is no tool named {name}")
    return tools[name].function


def observation_of(result: Any) -> str:
    """Return what the agent reads for a tool's return value, which may be a Pillow image or a list with some."""
    if isinstance(result, str):
        return result
    parts = result if isinstance(result, list | tuple) else [result]
    if any(isinstance(part, Image.Image) for part in parts):
        shown = [picture_from_image(part) if isinstance(part, Image.Image) else observation_of(part) for part in parts]
        return illustrated(shown, "\n")
    return "Done." if result is None else json.dumps(result, ensure_ascii=False)


class ToolEnvironment(Environment):
    """An environment whose tools are its `@tool` methods.

    They are called directly, since the harness has checked the arguments against the declaration.
    """

    _bound: Mapping[str, BoundTool]

    def __init_subclass__(cls) -> None:
        owner: type = cls
        cls._bound = bound_tools(owner)
        cls.tools = declarations(owner)

    def call(self, call: Call) -> str:
        method = find_tool(self._bound, call.name)
        return observation_of(method(self, **call.arguments))


def takes_state(function: Callable[..., Any]) -> bool:
    """Whether a tool's second parameter is `state`."""
    names = list(inspect.signature(function).parameters)
    return len(names) > 1 and names[1].lstrip("_") == "state"


def argument_types(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotation of each argument that the agent gives. One with no annotation is text."""
    # Kept on the function, since a script's class reaches a worker without the names that only its annotations use.
    if _HINTS not in vars(function):
        setattr(function, _HINTS, typing.get_type_hints(function, include_extras=True))
    hints = getattr(function, _HINTS)
    return {parameter.name: hints.get(parameter.name, str) for parameter in _arguments(function)}


def _arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    hidden = 2 if takes_state(function) else 1
    return list(inspect.signature(function).parameters.values())[hidden:]


@functools.cache
def _declare(function: Callable[..., Any], name: str) -> Tool:
    description = " ".join((function.__doc__ or "").split())
    hints = argument_types(function)
    arguments = _arguments(function)
    schemas = {argument.name: _schema(hints[argument.name], argument.default is None) for argument in arguments}
    optional = tuple(argument.name for argument in arguments if argument.default is not argument.empty)
    return Tool(name, description, schemas, optional, is_users=not function.__module__.startswith("ninefold."))


def _schema(hint: Any, defaults_to_none: bool) -> dict[str, Any]:
    """Return the JSON schema of an annotation. Plain ones skip pydantic, which is slow to start."""
    inner = _without_none(hint)
    notes = inner.__metadata__ if typing.get_origin(inner) is Annotated else ()
    exact = next((note.keys for note in notes if isinstance(note, Schema)), None)
    if exact is not None:
        schema = exact
    elif isinstance(inner, type) and inner in _JSON_TYPES:
        schema = {"type": _JSON_TYPES[inner]}
    else:
        schema = TypeAdapter(inner).json_schema()
    schema = plain_schema(schema)
    # Where None is the default, leaving the argument out says the same as null.
    if inner is not hint and not defaults_to_none:
        schema = plain_schema({"anyOf": [schema, NULL]})
    return dict(schema)


def _without_none(hint: Any) -> Any:
    """Return the `X` of `X | None`, and any other annotation as it is."""
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return hint
    options = [option for option in typing.get_args(hint) if option is not types.NoneType]
    return options[0] if len(options) == 1 else hint
