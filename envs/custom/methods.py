"""Methods as tools, declared by their signatures."""

import copy
import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ninefold.core.errors import ServiceLost
from ninefold.core.user_code.calls import call_user
from ninefold.envs.custom.schemas import plain_schema
from ninefold.envs.types import Tool, ToolError

F = TypeVar("F", bound=Callable[..., Any])
_MARK, _HINTS = "_ninefold_tool", "_ninefold_hints"


def tool(method: F) -> F:
    """Marks `method(self, state, ...)` as a tool. Its docstring and its other parameters are shown to the agent."""
    setattr(method, _MARK, True)
    return method


def tools_of(owner: Any) -> tuple[Tool, ...]:
    return _tools(owner.__class__)


@functools.cache
def _tools(kind: type) -> tuple[Tool, ...]:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return tuple(_declared(name, member) for name, member in members.items() if getattr(member, _MARK, False) is True)


def run_tool(owner: Any, name: str, state: dict[str, Any], arguments: Mapping[str, Any]) -> str:
    if all(name != own.name for own in tools_of(owner)):
        raise ToolError(f"there is no tool named {name}")
    checked, adapters = {}, _adapters(getattr(type(owner), name))
    for key, value in arguments.items():
        try:
            checked[key] = adapters[key].validate_python(value)
        except ValidationError as error:
            raise ToolError(f"{key}: {error.errors()[0]['msg']}") from None
    before = copy.deepcopy(state)

    def attempt() -> Any:
        try:
            return getattr(owner, name)(state, **checked)
        except ServiceLost:
            # A retry must not find the first attempt's changes.
            state.clear()
            state.update(copy.deepcopy(before))
            raise

    result = call_user(f"the tool {name}", attempt)
    return result if isinstance(result, str) else "Done." if result is None else json.dumps(result, ensure_ascii=False)


def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    every = list(inspect.signature(method).parameters.values())
    if len(every) < 2 or every[1].name.lstrip("_") != "state":
        raise TypeError(f"the tool {method.__name__} must take `state` first, after `self`")
    return every[2:]


@functools.cache
def _adapters(method: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    # Kept on the method, since a script's class reaches a worker without the names that only its annotations use.
    if (hints := vars(method).get(_HINTS)) is None:
        setattr(method, _HINTS, hints := typing.get_type_hints(method, include_extras=True))
    return {parameter.name: TypeAdapter(hints.get(parameter.name, str)) for parameter in _parameters(method)}


def _declared(name: str, method: Callable[..., Any]) -> Tool:
    schemas = {key: plain_schema(adapter.json_schema()) for key, adapter in _adapters(method).items()}
    optional = tuple(parameter.name for parameter in _parameters(method) if parameter.default is not parameter.empty)
    return Tool(name, " ".join((method.__doc__ or "").split()), schemas, optional)
