"""A model's own chat format, token for token: conversations to token ids, and sampled turns back to messages."""

import contextlib
import functools
import json
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ninefold.core.errors import InputError
from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.chat import layout as placeholders
from ninefold.harnesses.chat.calls import CallSyntax, Schemas, UnknownSyntax, as_in_template, infer_syntax
from ninefold.harnesses.chat.layout import ASK, read_layout
from ninefold.harnesses.chat.template import ChatTemplate, TemplateError, render
from ninefold.harnesses.formats.base import WRONG_FORMAT
from ninefold.harnesses.formats.values import declared_value_schemas
from ninefold.harnesses.messages import CALL_OPENERS, END_THINK, Message, Turn
from ninefold.harnesses.tokens.control_tokens import ESCAPE, ControlTokens, unguard
from ninefold.harnesses.tokens.picture_tokens import PictureFormat

ToolSpec = Mapping[str, Any]
"""A tool as OpenAI's API declares a function: its `name`, `description` and `parameters`."""

_TRIAL_ARGUMENTS = {
    "text": ' say "hi",\n\tthen C:\\new é ',
    "digits": "12",
    "number": -1.5,
    "flag": True,
    "list": ["a <", 1],
    "object": {"key": [None, False]},
}
_TRIAL_TYPES = {str: "string", float: "number", bool: "boolean", list: "array", dict: "object"}
_CACHED_RENDERS = 1024
_MAX_CACHED_BYTES = 1 << 14


class NativeChat:
    """Renders and reads conversations under a model's wrapped chat template.

    `prompt`, `turn` and `observation` add up: an episode made of them has the ids that `prompt` gives for all of it.
    No message's text can become a control token. A conversation that the template refuses raises TemplateError.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate, pictures: PictureFormat | None = None) -> None:
        template = replace(template, picture=pictures.placeholder if pictures else "")
        self._tokenizer = tokenizer
        self.template = template
        self.control = ControlTokens(tokenizer, template.base, pictures)
        self._render_base = functools.partial(render, tokenizer, template.base_source)
        self.layout = read_layout(self._render_base, template.base, self.control.pattern, tokenizer.eos_token)
        self.source = template.source(self.layout)
        """The wrapped template."""
        # A group's rollouts have the same opening, and often the same observations.
        self._render_cached = functools.lru_cache(_CACHED_RENDERS)(self._render_pickled)
        ends = filter(None, (self.layout.end_of_turn, self.layout.end_of_calls))
        self.end_ids = [tokenizer.convert_tokens_to_ids(end) for end in ends]
        """The token that ends a reply, and then any that ends a turn of tool calls."""

        self.generation_prompt = self._render([ASK], prompt=True).partition(placeholders.QUESTION)[2]
        """What the template writes between a question and the first sampled token."""
        self.opens_thinking = self.generation_prompt.rstrip().endswith(self.layout.think)
        """Whether a turn begins inside a thinking block."""
        thoughtful = Message("assistant", placeholders.REPLY, placeholders.THOUGHT)
        self.can_think = placeholders.THOUGHT in self.turn_text(thoughtful)
        """False if the generation prompt ends in a closed thinking block."""
        is_reasoner = self.opens_thinking or self.layout.writes_thinking or self.layout.mentions_thinking
        self.thinks = is_reasoner and self.can_think
        """Whether this is a reasoning model, to judge by its template."""
        lead = self.turn_text(Message("assistant", placeholders.REPLY)).partition(placeholders.REPLY)[0]
        self._empty_thinking = self.control.encode(lead, self.generation_prompt) if self.thinks else []
        self._check_replies()

    # Encoding

    def prompt(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), **variables: Any) -> list[int]:
        """Encode a conversation up to the first token of the next reply. `variables` go to the template."""
        declared = [{"type": "function", "function": self.control.guard(tool)} for tool in tools]
        given = {name: self.control.guard(value) for name, value in variables.items() if value is not None}
        return self.control.encode(self._render(self._guarded(messages), declared or None, prompt=True, **given))

    def turn(self, message: Message) -> list[int]:
        """Encode an assistant's turn as the policy would have sampled it, through the token that ends it."""
        return self.control.encode(self.turn_text(message), self.generation_prompt)

    def observation(self, after: Message, messages: Sequence[Message]) -> list[int]:
        """Encode the tool results and user messages that follow the turn `after`, up to the next sampled token."""
        return self.control.encode(self.observation_text(after, messages), self.layout.end_of_turn)

    def turn_text(self, message: Message) -> str:
        """Return `turn` as a guarded string."""
        return self._render(self._guarded([message]), ninefold_last_part=True)

    def observation_text(self, after: Message, messages: Sequence[Message]) -> str:
        """Return `observation` as a guarded string."""
        names_only = Message("assistant", calls=tuple(Call(call.name) for call in after.calls))
        following = messages or [Message("user")]
        return self._render(self._guarded([names_only, *following]), prompt=True, ninefold_last_part=True)

    def empty_thinking_length(self, turn: Sequence[int]) -> int:
        """Count the tokens that begin a reasoning model's turn and only say that it does no thinking."""
        length = 0
        for token, expected in zip(turn, self._empty_thinking, strict=False):
            if token != expected:
                break
            length += 1
        return length

    # Decoding

    def read(self, tokens: Sequence[int], tools: Sequence[ToolSpec] = (), *, partial: bool = False) -> Message:
        """Read a sampled turn, given without its stop token. If a call in it is malformed, all of it is text.

        With `partial` the turn is still being sampled. The message then has no calls, and only so much of its
        thinking and its text as later tokens cannot change.
        """
        text = self.control.decode(tokens)
        if partial:
            text = self._settled(text, with_tools=bool(tools))
        thinking, body = self.split_thinking(text)
        body = as_in_template(body)
        start = self.call_syntax.start(body) if tools else len(body)
        if partial and tools and self._may_be_call(body):
            start = 0
        calls = [] if partial or start == len(body) else self.call_syntax.parse(body[start:], _schemas(tools))
        well_formed = tuple(call for call in calls if isinstance(call, Call))
        if len(well_formed) < len(calls):
            return Message("assistant", self._reply(body), thinking)
        return Message("assistant", self._reply(body[:start]), thinking, well_formed)

    def parse(self, tokens: Sequence[int], schemas: Schemas) -> Turn:
        """Read a sampled turn for the agent loop, which answers a malformed call with an error."""
        _, body = self.split_thinking(self.control.decode(tokens))
        body = as_in_template(body)
        start = self.call_syntax.start(body) if schemas else len(body)
        calls = self.call_syntax.parse(body[start:], schemas) if start < len(body) else []
        # What follows an opener counts as a call's tokens, so it must never pass for the reply.
        stray = set(self.control.pattern.findall(body.lstrip().removeprefix(self.layout.reply_header)))
        if not calls and (stray if schemas else stray & self.call_openers):
            calls = [ToolError(WRONG_FORMAT if schemas else "this task has no tools")]
        return Turn(self._reply(body[:start]), tuple(calls))

    def split_thinking(self, text: str) -> tuple[str | None, str]:
        """Split a guarded turn into its thinking as plain text, or None, and the guarded rest.

        A block that is not closed runs to the end. Where the tags are not tokens, only a leading block counts.
        """
        think = re.escape(self.layout.think)
        end_think = re.escape(self.layout.end_think)
        if self.opens_thinking:
            text = self.layout.think + text
        anywhere = "" if self.control.pattern.search(self.layout.think) else r"\A\s*"
        # The thinking is at the odd indices.
        parts = re.split(rf"{anywhere}{think}(.*?)(?:{end_think}|\Z)", text, flags=re.DOTALL)
        thinking = unguard("".join(parts[1::2])).strip() if len(parts) > 1 else None
        body = "".join(parts[::2])
        return thinking, body.replace(END_THINK.text, "") if END_THINK.text in self.control.ids else body

    def check_tools(self) -> None:
        """Raise InputError if the template's tool calls cannot be followed."""
        _ = self.call_syntax

    @functools.cached_property
    def call_syntax(self) -> CallSyntax:
        """The template's syntax of tool calls. Raises InputError if calls in it cannot be read back."""
        try:
            syntax = infer_syntax(self._calls_text, self.layout.parallel_calls)
            self._check_calls(syntax)
        except (UnknownSyntax, TemplateError) as error:
            name = self._tokenizer.name_or_path or "this model"
            raise InputError(
                f"model: cannot follow the tool calls in the chat template of {name}: {error}. "
                "To train with tools in Ninefold's own formats, set harness.train to [plain] or [sampled]"
            ) from error
        return syntax

    @functools.cached_property
    def call_openers(self) -> set[str]:
        """The control tokens that begin a call, in this format or in a simulated one."""
        openers = {marker.text for marker in CALL_OPENERS}
        with contextlib.suppress(InputError):
            openers.add(self.call_syntax.tag)
        return openers & self.control.ids.keys()

    def _may_be_call(self, body: str) -> bool:
        """Tell whether an unfinished turn could still prove to be all calls, in a syntax that has no tag for them."""
        syntax = self.call_syntax
        reply = body.lstrip().removeprefix(self.layout.reply_header)
        return syntax.may_be_call(body) or (not syntax.tag and bool(self.control.pattern.match(reply)))

    def _reply(self, body: str) -> str:
        return unguard(body.lstrip().removeprefix(self.layout.reply_header)).strip()

    def _settled(self, text: str, *, with_tools: bool) -> str:
        """Drop from the end of an unfinished turn what may yet become part of a tag or a character."""
        layout = self.layout
        tags = [layout.think, layout.end_think, layout.reply_header, self.call_syntax.tag if with_tools else ""]
        beginnings = [tag[:length] for tag in tags for length in range(1, len(tag))]
        held = max((len(beginning) for beginning in beginnings if unguard(text).endswith(beginning)), default=0)
        length = len(unguard(text)) - held
        while len(unguard(text)) > length:
            text = text[:-1]
        # A guard has two characters, and is never cut between them.
        return text.rstrip(f"\ufffd{ESCAPE}")

    def _calls_text(self, calls: Sequence[Call], reply: str = "") -> str:
        text = self.turn_text(Message("assistant", reply, calls=tuple(calls)))
        end = self.layout.end_of_calls or self.layout.end_of_turn
        return self.split_thinking(text.removesuffix(end))[1]

    def _render(self, messages: Sequence[Mapping[str, Any]], tools: Any = None, **options: Any) -> str:
        # Unlike a hash of the values, their pickle tells true from 1 and keeps the order of keys.
        arguments = pickle.dumps((messages, tools, options))
        is_short = len(arguments) <= _MAX_CACHED_BYTES
        return self._render_cached(arguments) if is_short else self._render_pickled(arguments)

    def _render_pickled(self, arguments: bytes) -> str:
        messages, tools, options = pickle.loads(arguments)
        return render(self._tokenizer, self.source, messages, tools, **options)

    def _guarded(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Return messages in transformers' form, with all that they say guarded."""
        guard = self.control.guard
        converted = []
        for message in messages:
            content = guard(message.text) if message.role == "assistant" else self.control.guard_shown(message.text)
            fields = {"role": message.role, "content": content}
            if message.thinking is not None:
                fields["reasoning_content"] = guard(message.thinking)
            if message.calls:
                functions = [{"name": guard(call.name), "arguments": guard(call.arguments)} for call in message.calls]
                fields["tool_calls"] = [{"type": "function", "function": function} for function in functions]
            converted.append(fields)
        return converted

    def _check_replies(self) -> None:
        """Raise InputError unless a reply, with thinking and without, is read back as it was written."""
        for thinking in (None, placeholders.THOUGHT if self.can_think else None):
            message = Message("assistant", placeholders.REPLY, thinking)
            *tokens, end = self.turn(message) or [-1]
            read = self.read(tokens)
            ends_once = end == self.end_ids[0] and end not in tokens
            if not ends_once or replace(read, thinking=read.thinking or None) != message:
                name = self._tokenizer.name_or_path or "this model"
                raise InputError(f"model: cannot tell a reply from its framing in the chat template of {name}")

    def _check_calls(self, syntax: CallSyntax) -> None:
        """Raise UnknownSyntax unless calls are read back as written, and their results lead to the next turn."""
        first, second = placeholders.TOOLS
        trials = [[Call(first, _TRIAL_ARGUMENTS)], [Call(second)]]
        if self.layout.parallel_calls:
            trials.append([Call(second), Call(first, _TRIAL_ARGUMENTS), Call(first, {"text": ""})])
        types = {key: {"type": _TRIAL_TYPES[type(value)]} for key, value in _TRIAL_ARGUMENTS.items()}
        for calls in trials:
            text = self._calls_text(calls)
            if _comparable(syntax.parse(text[syntax.start(text) :], {first: types})) != _comparable(calls):
                raise UnknownSyntax("a call's arguments cannot be read back")
            if not set(self.end_ids).isdisjoint(self.control.encode(text)):
                raise UnknownSyntax("the token that ends a turn comes inside one")

        text = self._calls_text([Call(second)], placeholders.REPLY)
        if syntax.start(text) == len(text):
            raise UnknownSyntax("a call that follows text cannot be found")

        calling = Message("assistant", calls=(Call(first),))
        result = Message("tool", placeholders.RESULT)
        observation = self.observation_text(calling, [result])
        if placeholders.RESULT not in observation:
            raise UnknownSyntax("it leaves out tool results")
        # Some templates go on with the same turn after a result, and write no generation prompt.
        unprompted = self._render([ASK]).partition(placeholders.QUESTION)[2]
        if not observation.endswith(self.generation_prompt.removeprefix(unprompted)):
            raise UnknownSyntax("a turn after a tool result begins otherwise than a first turn")


def _schemas(tools: Sequence[ToolSpec]) -> Schemas:
    return {tool["name"]: declared_value_schemas(tool.get("parameters")) for tool in tools}


def _comparable(calls: Sequence[Call | ToolError]) -> list[str]:
    """JSON tells true from 1, which Python's equality does not."""
    return [json.dumps(vars(call), sort_keys=True) if isinstance(call, Call) else "" for call in calls]
