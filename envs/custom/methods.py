"""Running a user's `@tool` methods: arguments are validated, and a call has a time limit and is retried."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ninefold.core.errors import ServiceLost
from ninefold.core.user_code.calls import call_user
from ninefold.envs.tools import argument_types, bound_tools, declarations, find_tool, observation_of, takes_state
from ninefold.envs.types import Tool, ToolError


def tools_of(owner: Any) -> tuple[Tool, ...]:
    """Return the tools of a user's `Env` or `HarnessModule`. Raises TypeError if one does not take `state`."""
    return _checked_tools(owner.__class__)


def run_tool(owner: Any, name: str, state: dict[str, Any], arguments: Mapping[str, Any]) -> str:
    """Call one of `tools_of(owner)`, and return its result as text."""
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
    before = copy.deepcopy(state)

    def attempt() -> Any:
        try:
            return method(state, **checked)
        except ServiceLost:
            # A retry must not find the first attempt's changes.
            state.clear()
            state.update(copy.deepcopy(before))
            raise

    return observation_of(call_user(f"the tool {name}", attempt))


@functools.cache
def _checked_tools(owner: type) -> tuple[Tool, ...]:
    for name, bound in bound_tools(owner).items():
        if not takes_state(bound.function):
            raise TypeError(f"the tool {name} must take `state` first, after `self`")
    return declarations(owner)


@functools.cache
def _validators(method: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    return {name: TypeAdapter(hint) for name, hint in argument_types(method).items()}
