"""Config fields that declare their valid values, and the check that enforces them."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ninefold.core.errors import InputError

T = TypeVar("T")


def setting(
    default: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: Collection[object] | None = None,
) -> Any:
    """Declare a field of a config dataclass, with its default and the values that it may take.

        lr: float = setting(1e-5, above=0)               # lr > 0
        top_p: float = setting(1.0, at_least=0, at_most=1)     # 0 <= top_p <= 1
        mode: str = setting("a", choices=("a", "b"))       # one of these strings or booleans

    Without `choices`, the value must be a finite number. None is always allowed, and the bounds of a list apply to each
    item. The field's `metadata` has all four keywords, with None for those that are not given. Nothing is checked
    until `check_bounds` is called.
    """
    bounds = {"at_least": at_least, "above": above, "at_most": at_most, "choices": choices}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=bounds)
    return dataclasses.field(default=default, metadata=bounds)


def not_none(value: T | None) -> T:
    """Return a value that cannot be None by now, and narrow its type.

    It is for settings whose default of None means "work it out", which the checks before a run have filled in.
    """
    assert value is not None
    return value


def check_bounds(config: Any, prefix: str = "") -> None:
    """Raise InputError, naming the dotted key, for the first `setting` of a config that is out of bounds.

    Nested dataclasses and dicts are checked too. `prefix` is the config's own key, with its dot.
    """
    if isinstance(config, dict):
        for name, value in config.items():
            check_bounds(value, f"{prefix}{name}.")
    elif dataclasses.is_dataclass(config):
        for field in dataclasses.fields(config):
            key = prefix + field.name
            value = getattr(config, field.name)
            if field.metadata:
                _check_setting(key, value, field.metadata)
            else:
                check_bounds(value, f"{key}.")


def _check_setting(key: str, value: Any, bounds: Mapping[str, Any]) -> None:
    items = value if isinstance(value, list) else [value]
    for item in items:
        requirement = None if item is None else _broken_bound(item, bounds)
        if requirement:
            raise InputError(f"{key}: must be {requirement}, not {item!r}")


def _broken_bound(value: Any, bounds: Mapping[str, Any]) -> str | None:
    """Return what the value must be, such as "at least 1", or None if it is valid."""
    if bounds["choices"] is not None:
        listed = ", ".join(str(choice).lower() for choice in bounds["choices"])
        return None if isinstance(value, str | bool) and value in bounds["choices"] else f"one of {listed}"
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "a finite number"
    if bounds["at_least"] is not None and value < bounds["at_least"]:
        return f"at least {bounds['at_least']}"
    if bounds["above"] is not None and value <= bounds["above"]:
        return f"above {bounds['above']}"
    if bounds["at_most"] is not None and value > bounds["at_most"]:
        return f"at most {bounds['at_most']}"
    return None
