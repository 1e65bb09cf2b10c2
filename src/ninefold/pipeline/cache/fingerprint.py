"""A stage's fingerprint: by name, everything that decides its result.

Two fingerprints match if their values are equal. A key that only one of them has must be at its default there. So a
new setting redoes nothing, and a default that changes does, since values are stored whether or not they are defaults.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ninefold.core import formats
from ninefold.core.redaction import redacted

_DIGEST = "sha256:"
_LONGEST_SHOWN = 60


class Entry(NamedTuple):
    value: Any
    """JSON-ready, with no secret and no path."""
    is_default: bool = False
    source: str = ""
    """Where a digest's file is. It is only for the log."""
    fixes: Sequence[str] = ()
    """For a version: what changed in each one after the first."""


Fingerprint = dict[str, Entry]


def named(values: Mapping[str, Any]) -> Fingerprint:
    """Entries for values that have no default."""
    plain = json.loads(json.dumps(redacted(values)))
    return {key: Entry(value) for key, value in plain.items()}


def section(key: str, config: Any, *, without: Collection[str] = (), default: Any = None) -> Fingerprint:
    """An entry for each field of a config dataclass. `default` is the instance that its parent starts with."""
    entries: Fingerprint = {}
    for field in dataclasses.fields(config):
        if field.name in without:
            continue
        name = f"{key}.{field.name}"
        value = getattr(config, field.name)
        usual = getattr(default, field.name) if default else default_of(field)
        if dataclasses.is_dataclass(value):
            entries |= section(name, value, default=usual if dataclasses.is_dataclass(usual) else None)
        else:
            entries[name] = named({name: value})[name]._replace(is_default=value == usual)
    return entries


def content(key: str, digest: str, source: object = "") -> Fingerprint:
    """An entry for what a file holds."""
    return {key: Entry(_DIGEST + digest, source=redacted(str(source)))}


def version(what: str, fixes: Sequence[str]) -> Fingerprint:
    return {f"version of {what}": Entry(1 + len(fixes), is_default=not fixes, fixes=fixes)}


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def short_hash(fingerprint: Fingerprint) -> str:
    """For a folder's name."""
    values = {key: entry.value for key, entry in fingerprint.items() if not entry.is_default}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def to_json(fingerprint: Fingerprint) -> str:
    values = {key: entry.value for key, entry in fingerprint.items()}
    defaults = [key for key, entry in fingerprint.items() if entry.is_default]
    return json.dumps({"format": formats.FINGERPRINT.version, "values": values, "at_default": defaults}, indent=1)


def differences(stored: Mapping[str, Any], now: Fingerprint) -> list[str]:
    """In words, each way in which a fingerprint differs from one that `to_json` stored."""
    before = stored["values"]
    found = []
    for key, entry in now.items():
        if before[key] != entry.value if key in before else not entry.is_default:
            found.append(describe_change(key, before.get(key), entry))
    gone = [key for key in before if key not in now and key not in stored["at_default"]]
    return found + [f"{key} is no longer used" for key in gone]


def describe_change(key: str, before: Any, entry: Entry) -> str:
    since = before or 1
    if entry.fixes and since < entry.value:
        return f"{key.removeprefix('version of ')} was fixed ({'; '.join(entry.fixes[since - 1 :])})"
    change = f"{json.dumps(redacted({key: before}).popitem()[1])} -> {json.dumps(entry.value)}"
    if _DIGEST in change or len(change) > _LONGEST_SHOWN:
        where = f" ({entry.source})" if entry.source else ""
        return f"{key}{where} has changed"
    return f"{key}: {change}"
