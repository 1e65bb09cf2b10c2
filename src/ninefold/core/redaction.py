"""Which values of a config are secrets, and the placeholders that stand for them in whatever is written or printed.

`remember` is given each config as it is composed. From then on, `redacted` knows its secrets in this process.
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
_USERS_KEY = re.compile(r"(^|\.)(envs|harness\.modules)\.")
_ADDRESS_KEY = re.compile(r"(^|\.)((judge|teacher|sandbox)\.url|vllm\.urls|ray\.address)$")
_SERVERS_VARIABLE = re.compile(r"(^|\.)envs\..+\.environment\.[^.]+$")
_SECRET_NAME = re.compile(
    r"(^|_)((api|access|secret|private|licen[cs]e|subscription)_?keys?|(api|access|auth|bearer|refresh|session)_?token"
    r"|secrets?|credentials?|auth|authorization|cookie)$|pass(word|wd|phrase)$|^token$"
)
# `github_token` holds a secret and `stop_token` does not, so under these names the value decides.
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token|pass|pwd|pw|pat|sig|signature)$")
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*\d)[^\s<>]{8,}|[^\s<>]{24,}")
_FIELD_NAME = re.compile(r"[a-z]+\d{0,2}(_[a-z]*\d{0,2})*")
_NUMBER_OR_WORD = re.compile(r"[-+]?[\d.:]{1,15}([eE][-+]?\d+)?|[^\W\d]{0,12}")
_LONGEST_LABEL = 5
"""Of a value such as `v2` or `gsm8k`, which is too short to be a key."""
_URL_USER = re.compile(r"(?<=://)[^\s/?#]+(?=@)")
# In a URL's query, a connection string or a command's option.
_PARAMETER = re.compile(r"(?<![^?&;#\s])([\w.-]+)=([^\s&;#]+)")
# An HTTP header in a command's option.
_HEADER = re.compile(r"(?<![^\s=])([\w-]+): ?((?:Bearer |Basic |Token )?[^\s/]\S*)")

_by_key: dict[tuple[str, str], str] = {}
"""What is shown for a value under a key of this name. Even a short secret can be replaced there."""
_in_text: dict[str, str] = {}
"""What is shown for a secret wherever it occurs."""


class Leaf(NamedTuple):
    """One value of a config. The items of a list share its key."""

    key: str
    value: Any
    variables: Mapping[str, str] = {}
    """The environment variables that were read to resolve it."""


def redacted(value: Any) -> Any:
    """A copy of text or JSON-like data, with placeholders for its secrets. They stay the same when a secret changes."""
    return _redacted(value, "")


def redacted_listing(text: str) -> str:
    """`redacted`, for a config that has been printed as YAML. A short secret is known there by the key before it."""
    for (name, secret), shown in list(_by_key.items()):
        before = rf"(?<![\w-]){re.escape(name)}:\s+(?:(?:- .*\s+)*- )?['\"]?"
        text = _replaced_in_yaml(text, before, secret, "['\"]?$", shown)
    for secret in sorted(_in_text, key=len, reverse=True):
        text = _replaced_in_yaml(text, "", secret, "", _in_text[secret])
    return text


def _replaced_in_yaml(text: str, before: str, secret: str, after: str, shown: str) -> str:
    """YAML may fold a value at any space, and doubles its quotes. `before` and `after` are patterns."""
    value = r"\s+".join(map(re.escape, secret.split())).replace("'", "''?")
    return re.sub(f"(?m)({before}){value}(?={after})", lambda match: match[1] + shown, text)


def remember(leaves: Sequence[Leaf]) -> list[str]:
    """Learn a config's secrets, and those in the environment. Returns the config keys that hold one."""
    for name, value in os.environ.items():
        if _is_named_secret(name, value) and not os.path.exists(value):
            remember_variable(name)
    settings = [str(leaf.value) for leaf in leaves if not _is_open(leaf.key)]
    holders = []
    for before, leaf in itertools.pairwise([Leaf("", None), *leaves]):
        if not _can_be_secret(leaf.value):
            continue
        text = str(leaf.value)
        shown = _without_literals(leaf.key, _without_variables(leaf, settings))
        if shown == text and _follows_secret_option(before, leaf):
            shown = HIDDEN
        _remember_credentials(leaf.key, text)
        if shown == text:
            _by_key.pop((_last(leaf.key), text), None)
            continue
        holders.append(leaf.key)
        _by_key[_last(leaf.key), text] = shown
        if not any(text in setting for setting in settings):
            _remember_text(text, shown)
        if shown == HIDDEN and text.startswith(("Bearer ", "Basic ")):
            _remember_text(text.partition(" ")[2], HIDDEN)
    return list(dict.fromkeys(holders))


def remember_override(key: str, text: str, value: Any) -> None:
    """Learn the secrets of `key=text` on a command line, which an error may quote before there is any config."""
    if remember(list(leaves_of(value, key))):
        _in_text[f"{key}={text}"] = f"{key}={HIDDEN}"


def remember_variable(name: str) -> None:
    """Take the value of an environment variable as a secret."""
    _remember_text(os.environ.get(name, ""), _placeholder(name))


def leaves_of(value: Any, key: str = "") -> Iterator[Leaf]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from leaves_of(part, _joined(key, name))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from leaves_of(part, key)
    else:
        yield Leaf(key, value)


def _redacted(value: Any, key: str) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {_scrubbed(name): _redacted(part, _joined(key, name)) for name, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_redacted(part, key) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if not _can_be_secret(value):
        return value
    text = str(value)
    if (_last(key), text) in _by_key:
        return _by_key[_last(key), text]
    shown = _scrubbed(value)
    if _USERS_KEY.search(key) or _ADDRESS_KEY.search(key):
        # A config that was stored earlier may hold secrets that this process was never given.
        hidden = _without_literals(key, str(shown))
        return shown if hidden == str(shown) else hidden
    return shown


def _scrubbed(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    # The longest first, since one secret may hold another.
    for secret in sorted((secret for secret in list(_in_text) if secret in text), key=len, reverse=True):
        text = text.replace(secret, _in_text[secret])
    return text


def _without_variables(leaf: Leaf, settings: Sequence[str]) -> str:
    text = str(leaf.value)
    for name, value in sorted(leaf.variables.items(), key=lambda item: -len(item[1])):
        # `oc.decode` makes several values of one variable.
        part = value if value in text else text
        named = _is_named_secret(name, part) and (_is_open(leaf.key) or isinstance(leaf.value, str))
        plain = _is_plain(leaf.key, part) or _is_plain(name, part) or any(part in setting for setting in settings)
        if part and (named or (_is_open(leaf.key) and (_is_named_secret(_last(leaf.key), part) or not plain))):
            _remember_text(part, _placeholder(name))
            text = text.replace(part, _placeholder(name))
    return text


def _without_literals(key: str, text: str) -> str:
    # Elsewhere a name like `judge.api_key` is a mistake, which an error would quote.
    if (_USERS_KEY.search(key) or _SECRET_NAME.search(_last(key))) and "${oc.env:" not in text:
        unclear = _SERVERS_VARIABLE.search(key) and not _is_plain(key, text)
        if unclear or _is_named_secret(_last(key), text) or _is_nested_secret(key, text):
            return HIDDEN
    if not _may_hold_credentials(key, text):
        return text
    text = _URL_USER.sub(HIDDEN, text)
    for value in _header_secrets(text):
        text = text.replace(value, HIDDEN)
    return _PARAMETER.sub(lambda m: f"{m[1]}={HIDDEN}" if _is_named_secret(m[1], m[2]) else m[0], text)


def _is_nested_secret(key: str, text: str) -> bool:
    """As in `api_keys: {openai: VALUE}`. The entry's own name, such as `envs.auth`, says nothing."""
    entry = _USERS_KEY.search(key)
    parents = key[entry.end() :].split(".")[1:-1] if entry else []
    return any(_is_named_secret(parent, "") for parent in parents) and not _is_plain(key, text)


def _header_secrets(text: str) -> list[str]:
    """Prose has colons too, so the value must look like a key."""
    values = [value.split()[-1] for name, value in _HEADER.findall(text) if _is_named_secret(name, value)]
    return [value for value in values if _LOOKS_LIKE_A_KEY.fullmatch(value) and "${oc.env:" not in value]


def _may_hold_credentials(key: str, text: str) -> bool:
    return "://" in text or bool(_USERS_KEY.search(key))


def _follows_secret_option(before: Leaf, leaf: Leaf) -> bool:
    """As in `command: [server, --api-key, VALUE]`."""
    option = str(before.value)
    value = str(leaf.value)
    is_pair = before.key == leaf.key and re.fullmatch(r"--[\w-]+", option) and not value.startswith("--")
    return bool(is_pair) and _is_named_secret(option, value)


def _remember_credentials(key: str, text: str) -> None:
    """Those inside a longer value. Beside its neighbours in a URL, even a short one is safe to replace."""
    if not _may_hold_credentials(key, text):
        return
    for user in _URL_USER.findall(text):
        _in_text[f"://{user}@"] = f"://{HIDDEN}@"
        _remember_text(unquote(user.split(":", 1)[-1]), HIDDEN)
    for value in _header_secrets(text):
        _remember_text(value, HIDDEN)
    for name, value in _PARAMETER.findall(text):
        if _is_named_secret(name, value):
            _in_text.update({f"{mark}{name}={value}": f"{mark}{name}={HIDDEN}" for mark in "?&"})
            _remember_text(unquote(value), HIDDEN)


def _remember_text(secret: str, shown: str) -> None:
    """A short value, a word or a number may be in a text by chance, so it is left there."""
    secret = secret.strip()
    if len(secret) > 6 and not _NUMBER_OR_WORD.fullmatch(secret):
        _in_text.update(dict.fromkeys((secret, quote(secret, safe=""), quote_plus(secret)), shown))
        for escaped in (repr, json.dumps):
            _in_text[escaped(secret)[1:-1]] = escaped(shown)[1:-1]


def _is_named_secret(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).strip("_").lower()
    if _SECRET_NAME.search(words):
        return True
    # As in `answer_key=answer_v2`.
    names_a_field = words.endswith("_key") and _FIELD_NAME.fullmatch(value)
    return bool(_DOUBTFUL_NAME.search(words) and _LOOKS_LIKE_A_KEY.fullmatch(value) and not names_a_field)


def _is_plain(name: str, value: str) -> bool:
    """Whether a value is evidently a setting: a label, a number, a word, a path or a model's name."""
    is_path = os.path.exists(value) or os.path.isdir(os.path.dirname(value).rstrip("/"))
    is_short = len(value) <= _LONGEST_LABEL or _NUMBER_OR_WORD.fullmatch(value)
    return bool(is_path or is_short or re.search(r"(?i)model(_name|_id)?$", name))


def _is_open(key: str) -> bool:
    """Whether a key may be meant for a secret. Ninefold's other keys are all settings."""
    return bool(_USERS_KEY.search(key) or _ADDRESS_KEY.search(key)) or key in ("url", "search_url")


def _can_be_secret(value: Any) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool) and value != ""


def _placeholder(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _joined(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _last(key: str) -> str:
    return key.rpartition(".")[2]
