"""The `response_template` of an export's tokenizer, by which transformers, vLLM and SGLang find thinking and calls.

It is worked out from how the chat template writes placeholders, and is used only if transformers' parser then reads
some trial turns back. Its format is in transformers' guide to response parsing.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ninefold.core.errors import InputError
from ninefold.envs.types import Call
from ninefold.harnesses.chat.calls import JsonObjects, NameThenJson
from ninefold.harnesses.chat.layout import QUESTION, REPLY, RESULT, THOUGHT, TOOLS
from ninefold.harnesses.chat.native import NativeChat
from ninefold.harnesses.messages import Message
from ninefold.harnesses.tokens.renderer import Renderer

Json = dict[str, Any]
_Words = list[str]
"""Fixed text as tags, words and single signs, without the white space between them."""
_WORD = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\w+|\S")
_NAME = r"[\w.:-]+"
_ARGUMENTS = {"ninefold_a": "NinefoldOne", "ninefold_b": "NinefoldTwo"}
_TRIAL_ARGUMENTS = {"text": '  say "hi",\n\tthen C:\\new', "digits": "12", "number": 3, "list": ["a", 1]}
_TRIAL_TYPES = {"text": "string", "digits": "string", "number": "integer", "list": "array"}


def response_template(renderer: Renderer) -> Json | None:
    """Return the base's own template if it works, and otherwise ours. That has no calls if they cannot be described."""
    chat = renderer.chat
    own = getattr(renderer.tokenizer, "response_template", None)
    ends = [re.escape(renderer.text([token])) for token in sorted(renderer.stop_ids)]
    candidates = [own] if own else []
    with contextlib.suppress(InputError, ValueError):
        calls, closers = _calls_field(chat, ends)
        candidates.append(_template(chat, [*ends, *closers], calls))
    for candidate in candidates:
        if _reads_back(renderer, candidate, with_calls=True):
            return dict(candidate)
    if own:
        return dict(own)
    without_calls = _template(chat, ends, None)
    return without_calls if _reads_back(renderer, without_calls, with_calls=False) else None


def _template(chat: NativeChat, dropped: Sequence[str], calls: Json | None) -> Json:
    """`dropped` has patterns for what is no part of a reply's text."""
    layout = chat.layout
    if layout.reply_header:
        dropped = [*dropped, re.escape(layout.reply_header)]
    # Every server takes this older name for `reasoning_content`, and vLLM 0.32 takes no other.
    fields: Json = {"thinking": {"open": layout.think, "close": layout.end_think, "content": "text"}}
    if calls:
        fields["tool_calls"] = calls
    # White space before a tag goes with the tag. As a stretch of text of its own, it would replace the reply.
    fields["content"] = {"close_pattern": rf"\s*(?:{'|'.join(dropped)})", "content": "text"}
    prompts = [chat.generation_prompt]
    if calls:
        observation = chat.observation_text(Message("assistant", calls=(Call(TOOLS[0]),)), [Message("tool", RESULT)])
        prompts.append(observation.rpartition(RESULT)[2])
    anchors = sorted({_anchor(chat, prompt) for prompt in prompts})
    return {"defaults": {"role": "assistant"}, "start_anchor": anchors, "fields": fields}


def _anchor(chat: NativeChat, prompt: str) -> str:
    """Return how a prompt ends, from its last control token. Thinking that it opens is left for the parser to find."""
    if chat.opens_thinking:
        prompt = prompt.rpartition(chat.layout.think)[0] or prompt
    return "".join(chat.control.pattern.split(prompt)[-2:])


@dataclass(frozen=True)
class _Frames:
    """The fixed text round one call, and what stands before, between and after a turn's calls."""

    opener: _Words
    closer: _Words
    first: _Words
    between: _Words
    last: _Words

    @classmethod
    def of(cls, before: str, separator: str | None, after: str) -> "_Frames":
        """Take apart what comes before the first call, between two if there can be two, and after the last."""
        opening = _WORD.findall(before)
        closing = _WORD.findall(after)
        if separator is None:
            return cls(opening, closing, [], [], [])
        middle = _WORD.findall(separator)
        opener = _common_end(opening, middle)
        middle = _without_end(middle, opener)
        closer = _common_start(closing, middle)
        return cls(opener, closer, _without_end(opening, opener), middle[len(closer) :], closing[len(closer) :])

    @property
    def open_pattern(self) -> str:
        leads = "|".join(_pattern(words) for words in (self.first, self.between) if words)
        return (rf"\s*(?:(?:{leads})\s*)?" if leads else r"\s*") + _pattern(self.opener)

    def close_pattern(self, ends: Sequence[str]) -> str:
        if self.closer:
            return _pattern(self.closer)
        following = [_pattern(words) for words in (self.between + self.opener, self.last) if words]
        return f"(?={'|'.join([*following, *ends])})"


def _calls_field(chat: NativeChat, ends: Sequence[str]) -> tuple[Json, list[str]]:
    """Return the field for tool calls, and a pattern for anything that follows the last one."""
    syntax = chat.call_syntax
    calls = [Call(name, _ARGUMENTS) for name in TOOLS]
    text = chat.turn_text(Message("assistant", calls=tuple(calls if chat.layout.parallel_calls else calls[:1])))
    text = chat.split_thinking(text.removesuffix(chat.layout.end_of_calls or chat.layout.end_of_turn))[1]
    last_value = _ARGUMENTS["ninefold_b"]

    if isinstance(syntax, JsonObjects):
        frames = _frames(re.split(rf'\{{\s*"{syntax.name_key}".*?{last_value}"\s*\}}\s*\}}', text, flags=re.DOTALL))
        # With no tag before it, a call is told from other JSON by its keys.
        start = "" if frames.opener else rf'(?=\{{\s*"{syntax.name_key}"\s*:[^,]*,\s*"{syntax.arguments_key}")'
        field: Json = {"content": "json"}
        function = {"name": f"{{content.{syntax.name_key}}}", "arguments": f"{{content.{syntax.arguments_key}}}"}
    else:
        _, after_name, *inner = re.split("|".join([*TOOLS, *_ARGUMENTS, *_ARGUMENTS.values()]), text)
        function = {"name": "{name}", "arguments": "{content}"}
        if isinstance(syntax, NameThenJson):
            name_closer = _WORD.findall(after_name.rpartition("{")[0])
            call_end = r'"\s*\}'
            field = {"content": "json"}
        else:
            name_closer, value_closer, tag_pattern = _keys_and_values(after_name, *inner[:4])
            call_end = rf"\s*{_pattern(value_closer)}"
            field = {"content": "xml-inline", "content_args": {"tag_pattern": tag_pattern}}
        frames = _frames(re.split(rf"(?:{'|'.join(TOOLS)}).*?{last_value}{call_end}", text, flags=re.DOTALL))
        start = rf"\s*(?P<name>{_NAME})" + (rf"\s*{_pattern(name_closer)}" if name_closer else "")

    field |= {"open_pattern": frames.open_pattern + start, "close_pattern": frames.close_pattern(ends), "repeats": True}
    field["transform"] = {"type": "function", "function": function}
    return field, [_pattern(frames.last)] if frames.last else []


def _frames(parts: Sequence[str]) -> _Frames:
    """`parts` is the text round one call, or round two."""
    before, *separator, after = parts
    return _Frames.of(before, separator[0] if separator else None, after)


def _keys_and_values(
    after_name: str, after_key: str, after_value: str, _: str, after_last_value: str
) -> tuple[_Words, _Words, str]:
    """Return what closes a call's name, what closes a value, and a pattern for one argument."""
    value_closer = _common_start(_WORD.findall(after_value), _WORD.findall(after_last_value))
    key_opener = _WORD.findall(after_value)[len(value_closer) :]
    name_closer = _without_end(_WORD.findall(after_name), key_opener)
    # Only the white space that the template puts round a value is taken from it.
    before = re.escape(after_key[len(after_key.rstrip()) :])
    after = re.escape(after_value.removesuffix(after_value.lstrip()))
    key = rf"{_pattern(key_opener)}\s*(?P<key>{_NAME})\s*{_pattern(_WORD.findall(after_key))}"
    return name_closer, value_closer, rf"{key}(?:{before})?(?P<value>.*?)(?:{after})?{_pattern(value_closer)}"


def _reads_back(renderer: Renderer, template: Json, *, with_calls: bool) -> bool:
    """Whether transformers' parser reads each trial turn as training does."""
    chat = renderer.chat
    properties = {key: {"type": kind} for key, kind in _TRIAL_TYPES.items()}
    parameters = {"type": "object", "properties": properties}
    tools = [{"name": name, "description": "A tool.", "parameters": parameters} for name in TOOLS if with_calls]
    try:
        for history, message in _trials(chat, with_calls):
            turn = chat.turn(message)
            expected = chat.read(turn[:-1], tools)
            parsed = renderer.tokenizer.parse_response(turn, template, prefix=chat.prompt(history, tools), tools=tools)
            thinking = parsed.get("reasoning_content") or parsed.get("thinking")
            calls = tuple(Call(**call["function"]) for call in parsed.get("tool_calls", ()))
            if (parsed.get("content", ""), thinking, calls) != (
                expected.text,
                expected.thinking or None,
                expected.calls,
            ):
                return False
    except (InputError, ValueError, KeyError, TypeError):
        return False
    return True


def _trials(chat: NativeChat, with_calls: bool) -> Iterator[tuple[list[Message], Message]]:
    """Yield conversations, each with a next turn."""
    question = Message("user", QUESTION)
    reply = Message("assistant", REPLY, THOUGHT)
    yield [question], Message("assistant", REPLY)
    yield [question, reply, question], reply
    if with_calls:
        call = Call(TOOLS[0], _TRIAL_ARGUMENTS)
        history = [question, Message("assistant", calls=(call,)), Message("tool", RESULT)]
        yield [question], Message("assistant", thinking=THOUGHT, calls=(call,))
        yield history, reply
        yield history, Message("assistant", calls=(Call(TOOLS[1]), call)[: 2 if chat.layout.parallel_calls else 1])


def _pattern(words: _Words) -> str:
    return r"\s*".join(map(re.escape, words))


def _common_start(first: _Words, second: _Words) -> _Words:
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [word for word, _ in same]


def _common_end(first: _Words, second: _Words) -> _Words:
    return _common_start(first[::-1], second[::-1])[::-1]


def _without_end(words: _Words, end: _Words) -> _Words:
    return words[: len(words) - len(end)]
