"""Finding the secrets in a config, and replacing them by placeholders in whatever is written or printed.

Each config is passed to `register_secrets` as it is composed. From then on, `redacted` hides its secrets in this
process. A secret from an environment variable becomes `${oc.env:NAME}`, and any other becomes `<secret>`.
"""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<secret>"
_USER_DEFINED_KEY = re.compile(r"(^|\.)(envs|harness\.modules|(loss|advantage)\.arguments)\.")
_ADDRESS_KEY = re.compile(r"(^|\.)((judge|teacher|sandbox)\.url|vllm\.urls?|ray\.address)$")
_SERVER_VARIABLE_KEY = re.compile(r"(^|\.)envs\..+\.environment\.[^.]+$")
_SECRET_NAME = re.compile(
    r"(^|_)((api|access|secret|private|licen[cs]e|subscription)_?keys?|(api|access|auth|bearer|refresh|session)_?token"
    r"|secrets?|credentials?|auth|authorization|cookie)$|pass(word|wd|phrase)$|^token$"
)
# `github_token` holds a secret and `stop_token` does not, so under these names the value decides.
_AMBIGUOUS_NAME = re.compile(r"(^|_)(key|token|pass|pwd|pw|pat|sig|signature)$")
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*\d)[^\s<>]{8,}|[^\s<>]{24,}")
_FIELD_NAME = re.compile(r"[a-z]+\d{0,2}(_[a-z]*\d{0,2})*")
_NUMBER_OR_WORD = re.compile(r"[-+]?[\d.:]{1,15}([eE][-+]?\d+)?|[^\W\d]{0,12}")
_LONGEST_LABEL = 5
"""A value of up to this many characters, such as `v2` or `gsm8k`, is too short to be an API key."""
_URL_USERINFO = re.compile(r"(?<=://)[^\s/?#]+(?=@)")
# In a URL's query, a connection string or a command's option.
_PARAMETER = re.compile(r"(?<![^?&;#\s])([\w.-]+)=([^\s&;#]+)")
# An HTTP header in a command's option.
_HEADER = re.compile(r"(?<![^\s=])([\w-]+): ?((?:Bearer |Basic |Token )?[^\s/]\S*)")

_by_key: dict[tuple[str, str], str] = {}
"""Replacements by (the last name of a config key, its value). Under its own key, even a short secret can be
replaced."""
_in_text: dict[str, str] = {}
"""Replacements for the secrets that are replaced wherever they occur."""


class Leaf(NamedTuple):
    """One value of a config, with its dotted key. The items of a list share the list's key."""

    key: str
    value: Any
    variables: Mapping[str, str] = {}
    """The environment variables that were read to resolve it."""


def redacted(value: Any) -> Any:
    """Return a copy of text or JSON-like data, with placeholders for its secrets.

    A placeholder does not depend on the secret's value, so a new API key changes no fingerprint.
    """
    return _redact_value(value, "")


def redacted_yaml(text: str) -> str:
    """Hide the secrets in a config that has been printed as YAML. A short secret is found by the key before it."""
    for (name, secret), replacement in list(_by_key.items()):
        before = rf"(?<![\w-]){re.escape(name)}:\s+(?:(?:- .*\s+)*- )?['\"]?"
        text = _replace_in_yaml(text, before, secret, "['\"]?$", replacement)
    for secret in sorted(_in_text, key=len, reverse=True):
        text = _replace_in_yaml(text, "", secret, "", _in_text[secret])
    return text


def _replace_in_yaml(text: str, before: str, secret: str, after: str, replacement: str) -> str:
    """Replace a secret that stands between the patterns `before` and `after`.

    YAML may fold a value at any space, and doubles its quotes.
    """
    value = r"\s+".join(map(re.escape, secret.split())).replace("'", "''?")
    return re.sub(f"(?m)({before}){value}(?={after})", lambda match: match[1] + replacement, text)


def register_secrets(leaves: Sequence[Leaf]) -> list[str]:
    """Register a config's secrets, and those in the environment. Returns the config keys that hold one."""
    for name, value in os.environ.items():
        if _is_named_secret(name, value) and not os.path.exists(value):
            register_variable(name)
    public_values = [str(leaf.value) for leaf in leaves if not _may_hold_secret(leaf.key)]
    secret_keys = []
    for previous, leaf in itertools.pairwise([Leaf("", None), *leaves]):
        if not _has_secret_type(leaf.value):
            continue
        text = str(leaf.value)
        replacement = _hide_literals(leaf.key, _hide_variables(leaf, public_values))
        if replacement == text and _follows_secret_option(previous, leaf):
            replacement = HIDDEN
        _register_credentials(leaf.key, text)
        if replacement == text:
            _by_key.pop((_last_name(leaf.key), text), None)
            continue
        secret_keys.append(leaf.key)
        _by_key[_last_name(leaf.key), text] = replacement
        if not any(text in setting for setting in public_values):
            _register_text(text, replacement)
        if replacement == HIDDEN and text.startswith(("Bearer ", "Basic ")):
            _register_text(text.partition(" ")[2], HIDDEN)
    return list(dict.fromkeys(secret_keys))


def register_override(key: str, text: str, value: Any) -> None:
    """Register the secrets of `key=text` on a command line, which an error may quote before there is any config."""
    if register_secrets(list(leaves_of(value, key))):
        _in_text[f"{key}={text}"] = f"{key}={HIDDEN}"


def register_variable(name: str) -> None:
    """Register the value of an environment variable as a secret."""
    _register_text(os.environ.get(name, ""), _placeholder(name))


def leaves_of(value: Any, key: str = "") -> Iterator[Leaf]:
    """Yield every value in nested mappings and lists, with its dotted key."""
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from leaves_of(part, _child_key(key, name))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from leaves_of(part, key)
    else:
        yield Leaf(key, value)


def _redact_value(value: Any, key: str) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {_redact_text(name): _redact_value(part, _child_key(key, name)) for name, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_redact_value(part, key) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if not _has_secret_type(value):
        return value
    text = str(value)
    if (_last_name(key), text) in _by_key:
        return _by_key[_last_name(key), text]
    replacement = _redact_text(value)
    if _USER_DEFINED_KEY.search(key) or _ADDRESS_KEY.search(key):
        # A config that was stored earlier may hold secrets that this process was never given.
        hidden = _hide_literals(key, str(replacement))
        return replacement if hidden == str(replacement) else hidden
    return replacement


def _redact_text(text: Any) -> Any:
    """Replace the registered secrets in a string. Any other value is returned as it is."""
    if not isinstance(text, str):
        return text
    secrets = [secret for secret in list(_in_text) if secret in text]
    # The longest first, since one secret may hold another.
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _in_text[secret])
    return text


def _hide_variables(leaf: Leaf, public_values: Sequence[str]) -> str:
    """Return a leaf's text with placeholders for the parts that came from secret environment variables."""
    text = str(leaf.value)
    for name, value in sorted(leaf.variables.items(), key=lambda item: -len(item[1])):
        # `oc.decode` makes several values of one variable.
        part = value if value in text else text
        if part and _is_secret_variable(leaf, name, part, public_values):
            _register_text(part, _placeholder(name))
            text = text.replace(part, _placeholder(name))
    return text


def _is_secret_variable(leaf: Leaf, name: str, value: str, public_values: Sequence[str]) -> bool:
    """Whether the value that a leaf took from the environment variable `name` is a secret."""
    if not _may_hold_secret(leaf.key):
        return isinstance(leaf.value, str) and _is_named_secret(name, value)
    if _is_named_secret(name, value) or _is_named_secret(_last_name(leaf.key), value):
        return True
    is_setting = _is_plain_setting(leaf.key, value) or _is_plain_setting(name, value)
    return not is_setting and not any(value in public for public in public_values)


def _hide_literals(key: str, text: str) -> str:
    """Return a value's text with `<secret>` for the secrets that are written out in it."""
    # Elsewhere a name like `judge.api_key` is a mistake, which an error would quote.
    if (_USER_DEFINED_KEY.search(key) or _SECRET_NAME.search(_last_name(key))) and "${oc.env:" not in text:
        is_opaque_variable = _SERVER_VARIABLE_KEY.search(key) and not _is_plain_setting(key, text)
        if is_opaque_variable or _is_named_secret(_last_name(key), text) or _is_nested_secret(key, text):
            return HIDDEN
    if not _may_hold_credentials(key, text):
        return text
    text = _URL_USERINFO.sub(HIDDEN, text)
    for value in _header_secrets(text):
        text = text.replace(value, HIDDEN)
    return _PARAMETER.sub(_hide_parameter, text)


def _hide_parameter(parameter: re.Match[str]) -> str:
    name, value = parameter.groups()
    return f"{name}={HIDDEN}" if _is_named_secret(name, value) else parameter[0]


def _is_nested_secret(key: str, text: str) -> bool:
    """Whether a parent key marks a value as secret, as in `api_keys: {openai: VALUE}`.

    The entry's own name, such as `envs.auth`, says nothing.
    """
    entry = _USER_DEFINED_KEY.search(key)
    parents = key[entry.end() :].split(".")[1:-1] if entry else []
    return any(_is_named_secret(parent, "") for parent in parents) and not _is_plain_setting(key, text)


def _header_secrets(text: str) -> list[str]:
    """Return the secrets in the HTTP headers that a text holds. Prose has colons too, so each must look like a key."""
    values = [value.split()[-1] for name, value in _HEADER.findall(text) if _is_named_secret(name, value)]
    return [value for value in values if _LOOKS_LIKE_A_KEY.fullmatch(value) and "${oc.env:" not in value]


def _may_hold_credentials(key: str, text: str) -> bool:
    return "://" in text or bool(_USER_DEFINED_KEY.search(key))


def _follows_secret_option(previous: Leaf, leaf: Leaf) -> bool:
    """Whether a list item is the value of a secret option, as in `command: [server, --api-key, VALUE]`."""
    option = str(previous.value)
    value = str(leaf.value)
    is_pair = previous.key == leaf.key and re.fullmatch(r"--[\w-]+", option) and not value.startswith("--")
    return bool(is_pair) and _is_named_secret(option, value)


def _register_credentials(key: str, text: str) -> None:
    """Register the secrets inside a longer value. With its neighbours in a URL, even a short one can be replaced."""
    if not _may_hold_credentials(key, text):
        return
    for user in _URL_USERINFO.findall(text):
        _in_text[f"://{user}@"] = f"://{HIDDEN}@"
        _register_text(unquote(user.split(":", 1)[-1]), HIDDEN)
    for value in _header_secrets(text):
        _register_text(value, HIDDEN)
    for name, value in _PARAMETER.findall(text):
        if _is_named_secret(name, value):
            _in_text.update({f"{mark}{name}={value}": f"{mark}{name}={HIDDEN}" for mark in "?&"})
            _register_text(unquote(value), HIDDEN)


def _register_text(secret: str, replacement: str) -> None:
    """Register a secret, in each way that it may be quoted, to be replaced wherever it occurs.

    A short value, a word or a number may be in a text by chance, so it is not registered.
    """
    secret = secret.strip()
    if len(secret) > 6 and not _NUMBER_OR_WORD.fullmatch(secret):
        _in_text.update(dict.fromkeys((secret, quote(secret, safe=""), quote_plus(secret)), replacement))
        for escape in (repr, json.dumps):
            _in_text[escape(secret)[1:-1]] = escape(replacement)[1:-1]


def _is_named_secret(name: str, value: str) -> bool:
    """Whether the name of a key, variable or option says that its value is a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).strip("_").lower()
    if _SECRET_NAME.search(words):
        return True
    # As in `answer_key=answer_v2`.
    names_a_field = words.endswith("_key") and _FIELD_NAME.fullmatch(value)
    return bool(_AMBIGUOUS_NAME.search(words) and _LOOKS_LIKE_A_KEY.fullmatch(value) and not names_a_field)


def _is_plain_setting(name: str, value: str) -> bool:
    """Whether a value is evidently a setting: a label, a number, a word, a path or a model's name."""
    is_path = os.path.exists(value) or os.path.isdir(os.path.dirname(value).rstrip("/"))
    is_short = len(value) <= _LONGEST_LABEL or _NUMBER_OR_WORD.fullmatch(value)
    return bool(is_path or is_short or re.search(r"(?i)model(_name|_id)?$", name))


def _may_hold_secret(key: str) -> bool:
    """Whether a config key may be meant for a secret. Ninefold's other keys are all plain settings."""
    return bool(_USER_DEFINED_KEY.search(key) or _ADDRESS_KEY.search(key)) or key in ("url", "search_url")


def _has_secret_type(value: Any) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool) and value != ""


def _placeholder(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _child_key(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _last_name(key: str) -> str:
    return key.rpartition(".")[2]
