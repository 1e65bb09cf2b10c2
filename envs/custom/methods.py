"""Running a user's `@tool` methods: arguments are validated, and a call has a time limit and is retried."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ninefold.core.errors import ServiceLost
from ninefold.core.user_code.calls import call_user
from ninefold.core.user_code.coroutines import awaited
from ninefold.envs.tools import argument_types, bound_tools, declarations, find_tool, observation_of, takes_state
from ninefold.envs.types import Tool, ToolError


def tools_of(owner: Any) -> tuple[Tool, ...]:
    """Return the tools of a user's `Env` or `HarnessModule`. Raises TypeError if one does not take `state`."""
    return _checked_tools(owner.__class__)


def run_tool(
    owner: Any, name: str, state: dict[str, Any], arguments: Mapping[str, Any], unsaved: Collection[str] = ()
) -> str:
    """Call one of `tools_of(owner)`, and return its result as text. `unsaved` is as `call_on_state` takes it."""
    tools = bound_tools(owner.__class__)
    validators = _validators(find_tool(tools, name))
    # Through the instance, since its `__init__` may have wrapped the method.
    method = getattr(owner, tools[name].attribute)
    checked = {}
    for key, value in arguments.items():
        try:
            checked[key] = validators[key].validate_python(value)
        except ValidationError as error:
            raise ToolError(f"{key}: {error.errors()[0]['msg']}") from None
    return observation_of(call_on_state(f"the tool {name}", lambda: method(state, **checked), state, unsaved))


def call_on_state(name: str, function: Callable[[], Any], state: dict[str, Any], unsaved: Collection[str]) -> Any:
    """Call a user's function that may change `state`. A retry finds it as it was, but for the `unsaved` keys."""
    before = copy_of(state, unsaved)

    def attempt() -> Any:
        try:
            return awaited(function())
        except ServiceLost:
            state.clear()
            state.update(copy_of(before, unsaved))
            raise

    return call_user(name, attempt)


def copy_of(state: Mapping[str, Any], unsaved: Collection[str]) -> dict[str, Any]:
    """Return a deep copy that shares the `unsaved` values, which may be connections or other live things."""
    return copy.deepcopy(dict(state), {id(state[key]): state[key] for key in unsaved if key in state})


def overrides(owner: Any, base: type, name: str) -> bool:
    """Tell whether a user's object has its own version of a base class's method. A tool by that name is none."""
    is_tool = any(bound.attribute == name for bound in bound_tools(owner.__class__).values())
    return not is_tool and getattr(type(owner), name) is not getattr(base, name) and callable(getattr(owner, name))


def has_coroutines(owner: Any, *methods: str) -> bool:
    """Tell whether any of an object's tools, or of these methods, is `async`."""
    names = [*methods, *(bound.attribute for bound in bound_tools(owner.__class__).values())]
    return any(inspect.iscoroutinefunction(getattr(owner, name)) for name in names)


@functools.cache
def _checked_tools(owner: type) -> tuple[Tool, ...]:
    for name, bound in bound_tools(owner).items():
        if not takes_state(bound.function):
            raise TypeError(f"the tool {name} must take `state` first, after `self`")
    return declarations(owner)


@functools.cache
def _validators(method: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    return {name: TypeAdapter(hint) for name, hint in argument_types(method).items()}
