"""Parsing tool calls in a chat template's own syntax, which is inferred from how the template writes placeholders.

Three kinds cover most models:

    a JSON object      <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>     Hermes, Qwen3, Llama 3
    a name, then JSON  [TOOL_CALLS]f[ARGS]{"x": 1}                                     Mistral, gpt-oss
    keys and values    <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value>...     GLM, Qwen3-Coder

All text here is guarded (see `tokens/control_tokens.py`), so an argument cannot forge a boundary that is a token.
"""

import abc
import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.chat.layout import TOOLS
from ninefold.harnesses.formats.base import WRONG_FORMAT, load_json
from ninefold.harnesses.formats.values import read_untyped
from ninefold.harnesses.tokens.control_tokens import unguard

Schemas = Mapping[str, Mapping[str, Any]]
"""For each tool's name, the JSON schema of each of its arguments."""
Write = Callable[[Sequence[Call]], str]
"""Returns a turn that has only these calls, without its thinking or the token that ends it."""

_KEYS = ("ninefold_a", "ninefold_b")
_TEXTS = ("NinefoldOne", "NinefoldTwo")
_NUMBERS = (7001, 7002)
_NAME = r"""\s*([^\s<>\[\]{}()"'=,]+?)"""
_TAG = re.compile(r"<[^<>\n]+>|\[[A-Z_]+\]")
_VARIANTS = (
    (re.compile(r"\A\s*<\|python_tag\|>"), ""),
    (
        re.compile(r"\A\s*<\|channel\|>commentary (to=[^\s<]+) ?(?:<\|constrain\|>)?json<\|message\|>"),
        r" \1<|channel|>commentary json<|message|>",
    ),
)
_JSON = json.JSONDecoder()


class UnknownSyntax(Exception):
    """A template writes calls in a way that no parser here reads."""


class CallSyntax(abc.ABC):
    """Finds and parses the tool calls in a turn."""

    def __init__(self, opener: str) -> None:
        self._opener = re.compile(_loosely(opener))
        self._first_word = "".join(opener.split()[:1]) or "{"
        tag = _TAG.match(opener.lstrip())
        self.tag = tag[0] if tag else ""
        """The tag that begins the calls. With none, they can only begin a turn, as Llama 3's do."""

    def start(self, text: str) -> int:
        """Return where a turn's calls begin, or its length if it has none."""
        if self.tag:
            return text.index(self.tag) if self.tag in text else len(text)
        return 0 if self._begins_with_call(text) else len(text)

    def may_be_call(self, text: str) -> bool:
        """Tell whether an unfinished turn could still prove to be all calls, though no tag says so."""
        return not self.tag and self._first_word.startswith(text.lstrip()[: len(self._first_word)])

    def parse(self, text: str, schemas: Schemas) -> list[Call | ToolError]:
        """Parse the text from `start` on. A call that cannot be parsed becomes a ToolError, which ends the list."""
        calls: list[Call | ToolError] = []
        position = 0
        try:
            while position >= 0:
                position = _expect(self._opener, text, position).end()
                more = True
                while more:
                    call, position, more = self._read_call(text, position, schemas)
                    calls.append(call)
                position = text.find(self.tag, position) if self.tag else -1
        except ToolError as error:
            calls.append(error)
        return calls

    def _begins_with_call(self, text: str) -> bool:
        return bool(self._opener.match(text))

    @abc.abstractmethod
    def _read_call(self, text: str, position: int, schemas: Schemas) -> tuple[Call, int, bool]:
        """Return the call at a position, the position after what follows it, and whether another call is there."""


class JsonObjects(CallSyntax):
    """Each call is one JSON object, with its name and its arguments."""

    def __init__(self, opener: str, separator: str | None, closer: str, keys: Sequence[str]) -> None:
        super().__init__(opener)
        self._ending = _ending(separator, closer)
        self.name_key, self.arguments_key = keys

    def _begins_with_call(self, text: str) -> bool:
        return bool(re.match(rf"{self._opener.pattern}\{{", text)) and all(
            f'"{key}"' in text for key in (self.name_key, self.arguments_key)
        )

    def _read_call(self, text: str, position: int, schemas: Schemas) -> tuple[Call, int, bool]:
        value, position = _read_object(text, position)
        name = value.pop(self.name_key, None)
        arguments = value.get(self.arguments_key) if value else {}
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ToolError(f"a call needs a {self.name_key} and an object of {self.arguments_key}")
        ending = _expect(self._ending, text, position)
        return Call(name, arguments), ending.end(), ending.lastgroup == "call"


class NameThenJson(CallSyntax):
    """Each call is a name, and then a JSON object of arguments."""

    def __init__(self, opener: str, after_name: str, separator: str | None, closer: str) -> None:
        super().__init__(opener)
        self._name = re.compile(_NAME + _loosely(after_name) + r"(?=\{)")
        self._ending = _ending(separator, closer)

    def _read_call(self, text: str, position: int, schemas: Schemas) -> tuple[Call, int, bool]:
        name = _expect(self._name, text, position)
        arguments, position = _read_object(text, name.end())
        ending = _expect(self._ending, text, position)
        return Call(unguard(name[1]), arguments), ending.end(), ending.lastgroup == "call"


class KeysAndValues(CallSyntax):
    """Each call is a name, and then each argument's key and value between fixed strings."""

    def __init__(self, write: Write, parallel: bool) -> None:
        bare = _frames(write, {}, parallel)
        texts = _frames(write, dict(zip(_KEYS, _TEXTS, strict=True)), parallel)
        numbers = _frames(write, dict(zip(_KEYS, _NUMBERS, strict=True)), parallel)
        super().__init__(bare.opener)
        self._name = re.compile(_NAME + _ending(bare.separator, bare.closer, texts.inner[0]).pattern)
        self._is_typed = texts.inner[1] != numbers.inner[1]
        """Whether a string is written otherwise than a number. If not, only the schema tells them apart."""
        to_values = {"text": texts.inner[1], "other": numbers.inner[1]}
        longest_first = sorted(to_values.items(), key=lambda item: -len(item[1]))
        to_value = "|".join(f"(?P<{kind}>{_before_value(frame)})" for kind, frame in longest_first)
        self._key = re.compile(f"{_NAME}(?:{to_value})")
        self._value_endings = {
            kind: _ending(frames.separator, frames.closer, frames.inner[2], _after_value)
            for kind, frames in (("text", texts), ("other", numbers))
        }

    def _read_call(self, text: str, position: int, schemas: Schemas) -> tuple[Call, int, bool]:
        ending = _expect(self._name, text, position)
        name = unguard(ending[1])
        arguments = {}
        while ending.lastgroup == "key":
            key = _expect(self._key, text, ending.end())
            found = self._value_endings[str(key.lastgroup)].search(text, key.end())
            if not found:
                raise ToolError("the call was not closed")
            ending = found
            if self._is_typed:
                schema = {"type": "string" if key.lastgroup == "text" else "object"}
            else:
                schema = schemas.get(name, {}).get(unguard(key[1]), {})
            arguments[unguard(key[1])] = read_untyped(unguard(text[key.end() : ending.start()]), schema)
        return Call(name, arguments), ending.end(), ending.lastgroup == "call"


def as_in_template(text: str) -> str:
    """Rewrite the openings that Llama 3 and gpt-oss may give a call, and that their own templates never write."""
    for pattern, replacement in _VARIANTS:
        text = pattern.sub(replacement, text)
    return text


def infer_syntax(write: Write, parallel: bool) -> CallSyntax:
    """Return the syntax in which `write` writes calls, or raise UnknownSyntax."""
    arguments = dict(zip(_KEYS, _TEXTS, strict=True))
    calls = [Call(name, arguments) for name in TOOLS]
    one = write(calls[:1])
    if one.count(TOOLS[0]) != 1:
        raise UnknownSyntax("a call does not name its tool once")
    after_name = one.index(TOOLS[0]) + len(TOOLS[0])
    for brace in re.finditer(r"\{", one):
        with contextlib.suppress(ToolError):
            value, end = _read_object(one, brace.start())
            # What comes between two calls ends where the second's text is as far along as the first's was.
            second = write(calls)[end:] if parallel else None
            if value == arguments and brace.start() >= after_name:
                opener = one[: one.index(TOOLS[0])]
                separator = second and second.partition(TOOLS[1])[0]
                return NameThenJson(opener, one[after_name : brace.start()], separator, one[end:])
            if list(value.values()) == [TOOLS[0], arguments]:
                separator = second and second.partition("{")[0]
                return JsonObjects(one[: brace.start()], separator, one[end:], list(value))
    return KeysAndValues(write, parallel)


class _Frames:
    """The text round the placeholders of one call, and between it and a second."""

    def __init__(self, one: list[str], two: list[str] | None) -> None:
        self.opener, *self.inner, self.closer = one
        self.separator = two[len(one) - 1] if two else None


def _frames(write: Write, arguments: Mapping[str, Any], parallel: bool) -> _Frames:
    placeholders = [TOOLS[0], *(str(part) for item in arguments.items() for part in item)]
    pattern = "|".join([*placeholders, TOOLS[1]])
    calls = [Call(name, arguments) for name in TOOLS]
    one = write(calls[:1])
    if re.findall(pattern, one) != placeholders:
        raise UnknownSyntax("a call is not a name followed by its arguments")
    return _Frames(re.split(pattern, one), re.split(pattern, write(calls)) if parallel else None)


def _loosely(frame: str) -> str:
    """Return a pattern for a frame, with any white space where it has some, between its tags and at its ends."""
    parts = frame.replace("><", "> <").split()
    return r"\s*".join(["", *map(re.escape, parts), ""])


def _before_value(frame: str) -> str:
    """Like `_loosely`, but it takes no more white space from the value than the template puts there."""
    padding = frame[len(frame.rstrip()) :]
    return _loosely(frame).removesuffix(r"\s*") + f"(?:{re.escape(padding)})?"


def _after_value(frame: str) -> str:
    padding = frame[: len(frame) - len(frame.lstrip())]
    return f"(?:{re.escape(padding)})?" + _loosely(frame).removeprefix(r"\s*")


def _ending(
    next_call: str | None, end: str, next_key: str | None = None, to_pattern: Callable[[str], str] = _loosely
) -> re.Pattern[str]:
    """Return a pattern for what may come next. The name of the group that matches says which it is."""
    frames = {"key": next_key, "call": next_call}
    options = [f"(?P<{kind}>{to_pattern(frame)})" for kind, frame in frames.items() if frame and frame.strip()]
    options.append(f"(?P<end>{to_pattern(end)})" if end.strip() else r"(?P<end>\s*\Z)")
    return re.compile(f"(?:{'|'.join(options)})")


def _expect(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    found = pattern.match(text, position)
    if not found:
        raise ToolError(WRONG_FORMAT if text[position:].strip() else "the call was not closed")
    return found


def _read_object(text: str, position: int) -> tuple[dict[str, Any], int]:
    """Return the JSON object at a position, and the position after it."""
    try:
        _, end = _JSON.raw_decode(text, position)
    except (ValueError, RecursionError):
        raise ToolError("not valid JSON") from None
    value = load_json(unguard(text[position:end]))
    if not isinstance(value, dict):
        raise ToolError("expected a JSON object")
    return value, end
