"""Config fields that carry their own bounds, and the check that names a key outside them."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ninefold.core.errors import InputError

T = TypeVar("T")


def setting(
    default: Any,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    among: Collection[object] | None = None,
) -> Any:
    """A dataclass field. On a list, the bounds apply to each item."""
    bounds = {"least": least, "above": above, "most": most, "among": among}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=bounds)
    return dataclasses.field(default=default, metadata=bounds)


def known(value: T | None) -> T:
    """A setting that may be left unset, after the checks before a run have worked it out."""
    assert value is not None
    return value


def check_bounds(config: Any, prefix: str = "") -> None:
    if isinstance(config, dict):
        for name, value in config.items():
            check_bounds(value, f"{prefix}{name}.")
    elif dataclasses.is_dataclass(config):
        for field in dataclasses.fields(config):
            key, value = prefix + field.name, getattr(config, field.name)
            if not field.metadata:
                check_bounds(value, f"{key}.")
                continue
            for item in value if isinstance(value, list) else [value]:
                if item is not None and (wanted := _broken_bound(item, field.metadata)):
                    raise InputError(f"{key}: must be {wanted}, not {item!r}")


def _broken_bound(value: Any, bounds: Mapping[str, Any]) -> str | None:
    if bounds["among"] is not None:
        choices = ", ".join(str(choice).lower() for choice in bounds["among"])
        return None if isinstance(value, str | bool) and value in bounds["among"] else f"one of {choices}"
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "a finite number"
    if bounds["least"] is not None and value < bounds["least"]:
        return f"at least {bounds['least']}"
    if bounds["above"] is not None and value <= bounds["above"]:
        return f"above {bounds['above']}"
    if bounds["most"] is not None and value > bounds["most"]:
        return f"at most {bounds['most']}"
    return None
