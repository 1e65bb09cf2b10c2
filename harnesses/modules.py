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

INSTALLED_MODULES: dict[str, Target] = {}
"""The modules that this process has loaded, by name."""


class HarnessModule:
    """Subclass this to give a harness more tools, or to rewrite its system prompt or tool results.

    Methods marked with `tool` are offered beside the environment's. `state` is the module's own, for one episode.
    """

    def prompt(self, state: dict[str, Any], text: str) -> str:
        """Rewrite the system prompt. This is called again for each new context."""
        return text

    def result(self, state: dict[str, Any], text: str) -> str:
        """Rewrite a tool's result, before it is truncated."""
        return text


def load_modules(entries: Mapping[str, Any], where: str) -> tuple[dict[str, Target], dict[str, float]]:
    """Load and install the modules in the setting `where`. Return each one, and the share of harnesses that get it."""
    targets = {}
    shares = {}
    for name, entry in entries.items():
        key = f"{where}.{name}"
        spec = dict(entry) if isinstance(entry, dict) else {}
        share = spec.pop("share", 1.0)
        if not re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII):
            raise InputError(f"{key}: needs a plain name")
        if type(share) not in (int, float) or not 0 <= share <= 1:
            raise InputError(f"{key}.share: must be from 0 to 1")
        target = Target(key, spec)
        if not isinstance(target.value, HarnessModule):
            raise InputError(f"{key}._target_: must make a subclass of ninefold.HarnessModule")
        # A tool that cannot be declared should fail here, and not in the first episode.
        with user_code_errors(key):
            tools_of(target.value)
        targets[name] = target
        shares[name] = share
    INSTALLED_MODULES.update(targets)
    return targets, shares


def module_tools(harness: Harness) -> dict[Tool, str]:
    """Return the tools of the harness's modules, each with its module's name."""
    for name in harness.modules:
        if name not in INSTALLED_MODULES:
            raise InputError(f"harness {harness.name}: modules: {name} is not in harness.modules")
    return {tool: name for name in harness.modules for tool in tools_of(INSTALLED_MODULES[name].value)}


def apply_hook(harness: Harness, state: HarnessState, hook: Literal["prompt", "result"], text: str) -> str:
    """Pass `text` through the method `hook` of each of the harness's modules in turn."""
    for name in harness.modules:
        method = getattr(INSTALLED_MODULES[name].value, hook)
        module_state = state.modules.setdefault(name, {})
        text = call_user(f"{name}.{hook}()", functools.partial(method, module_state, text))
        if not isinstance(text, str):
            raise TypeError(f"{name}.{hook}() must return text, not {text!r:.40}")
    return text
