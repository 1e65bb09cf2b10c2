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

_DIGEST_PREFIX = "sha256:"
_MAX_LOGGED_CHARACTERS = 60


class Entry(NamedTuple):
    """One value of a fingerprint."""

    value: Any
    """JSON-ready, with no secret and no path."""
    is_default: bool = False
    source: str = ""
    """Where a digest's file is. It is only for the log."""
    fixes: Sequence[str] = ()
    """For a version: what changed in each one after the first."""


Fingerprint = dict[str, Entry]


def value_entries(values: Mapping[str, Any]) -> Fingerprint:
    """Return entries for values that have no default. Secrets are replaced by placeholders."""
    plain = json.loads(json.dumps(redacted(values)))
    return {key: Entry(value) for key, value in plain.items()}


def section_entries(key: str, config: Any, *, without: Collection[str] = (), default: Any = None) -> Fingerprint:
    """Return an entry for each field of a config dataclass, less those named in `without`.

    `default` is the instance that the parent config starts with, where that overrides the fields' own defaults.
    """
    entries: Fingerprint = {}
    for field in dataclasses.fields(config):
        if field.name in without:
            continue
        name = f"{key}.{field.name}"
        value = getattr(config, field.name)
        default_value = getattr(default, field.name) if default else default_of(field)
        if dataclasses.is_dataclass(value):
            default_section = default_value if dataclasses.is_dataclass(default_value) else None
            entries |= section_entries(name, value, default=default_section)
        else:
            entry = value_entries({name: value})[name]
            entries[name] = entry._replace(is_default=value == default_value)
    return entries


def content_entry(key: str, digest: str, source: object = "") -> Fingerprint:
    """Return an entry for a file's contents, from their digest. `source` is the file, for the log."""
    return {key: Entry(_DIGEST_PREFIX + digest, source=redacted(str(source)))}


def version_entry(what: str, fixes: Sequence[str]) -> Fingerprint:
    """Return an entry for the version of a piece of Ninefold's code. Each fix adds one, and so redoes the stage."""
    return {f"version of {what}": Entry(1 + len(fixes), is_default=not fixes, fixes=fixes)}


def default_of(field: dataclasses.Field[Any]) -> Any:
    """Return a dataclass field's default value."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def short_hash(fingerprint: Fingerprint) -> str:
    """Return the 12 hex digits in a stage folder's name. Values that are at their defaults do not count."""
    values = {key: entry.value for key, entry in fingerprint.items() if not entry.is_default}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def to_json(fingerprint: Fingerprint) -> str:
    """Return the text of a stage's `fingerprint.json`."""
    values = {key: entry.value for key, entry in fingerprint.items()}
    defaults = [key for key, entry in fingerprint.items() if entry.is_default]
    return json.dumps(formats.FINGERPRINT.stamped({"values": values, "at_default": defaults}), indent=1)


def differences(stored: Mapping[str, Any], now: Fingerprint) -> list[str]:
    """Describe each way in which a fingerprint differs from one that `to_json` stored. Empty if they match."""
    before = stored["values"]
    changes = []
    for key, entry in now.items():
        has_changed = before[key] != entry.value if key in before else not entry.is_default
        if has_changed:
            changes.append(describe_change(key, before.get(key), entry))
    removed = [key for key in before if key not in now and key not in stored["at_default"]]
    return changes + [f"{key} is no longer used" for key in removed]


def describe_change(key: str, before: Any, entry: Entry) -> str:
    """Describe for the log how one value has changed, as in `rl.lr: 0.001 -> 0.002`."""
    old_version = before or 1
    if entry.fixes and old_version < entry.value:
        fixes = "; ".join(entry.fixes[old_version - 1 :])
        return f"{key.removeprefix('version of ')} was fixed ({fixes})"
    # The key helps to tell whether the old value is a secret.
    (old_value,) = redacted({key: before}).values()
    change = f"{json.dumps(old_value)} -> {json.dumps(entry.value)}"
    if _DIGEST_PREFIX in change or len(change) > _MAX_LOGGED_CHARACTERS:
        source = f" ({entry.source})" if entry.source else ""
        return f"{key}{source} has changed"
    return f"{key}: {change}"
