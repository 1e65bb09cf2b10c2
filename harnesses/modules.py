"""Harness modules that a user writes. A harness holds only their names, so a stored rollout never names any code."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal

from ninefold.core.errors import InputError
from ninefold.core.user_code.calls import call_user
from ninefold.core.user_code.targets import Target, user_code_errors
from ninefold.envs.custom.methods import tools_of
from ninefold.envs.types import Tool
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.state import HarnessState

INSTALLED: dict[str, Target] = {}
"""This process's, by name."""


class HarnessModule:
    """Methods marked with `tool` are offered beside the environment's. `state` is the module's own, for one episode."""

    def prompt(self, state: dict[str, Any], text: str) -> str:
        """The system prompt, which is written anew for each context."""
        return text

    def result(self, state: dict[str, Any], text: str) -> str:
        """What the agent reads after a call, before it is cut to length."""
        return text


def load_modules(entries: Mapping[str, Any], where: str) -> tuple[dict[str, Target], dict[str, float]]:
    """Each module, and the share of harnesses that get it. `where` is the key that holds them."""
    targets, shares = {}, {}
    for name, entry in entries.items():
        key, spec = f"{where}.{name}", dict(entry) if isinstance(entry, dict) else {}
        shares[name] = spec.pop("share", 1.0)
        if not re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII):
            raise InputError(f"{key}: needs a plain name")
        if type(shares[name]) not in (int, float) or not 0 <= shares[name] <= 1:
            raise InputError(f"{key}.share: must be from 0 to 1")
        targets[name] = Target(key, spec)
        if not isinstance(targets[name].value, HarnessModule):
            raise InputError(f"{key}._target_: must make a subclass of ninefold.HarnessModule")
        with user_code_errors(key):
            tools_of(targets[name].value)
    INSTALLED.update(targets)
    return targets, shares


def module_tools(harness: Harness) -> dict[Tool, str]:
    """Each with its module's name."""
    if missing := [name for name in harness.modules if name not in INSTALLED]:
        raise InputError(f"harness {harness.name}: modules: {missing[0]} is not in harness.modules")
    return {tool: name for name in harness.modules for tool in tools_of(INSTALLED[name].value)}


def rewritten(harness: Harness, state: HarnessState, hook: Literal["prompt", "result"], text: str) -> str:
    """`text`, once each of the harness's modules has had its say."""
    for name in harness.modules:
        method = getattr(INSTALLED[name].value, hook)
        text = call_user(f"{name}.{hook}()", functools.partial(method, state.modules.setdefault(name, {}), text))
        if not isinstance(text, str):
            raise TypeError(f"{name}.{hook}() must return text, not {text!r:.40}")
    return text
