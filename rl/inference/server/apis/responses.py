"""OpenAI's Responses, without stored state: each request carries its whole conversation."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from ninefold.envs.types import Call
from ninefold.harnesses.chat.native import ToolSpec
from ninefold.rl.inference.server.apis import bodies
from ninefold.rl.inference.server.apis.bodies import Content, Fields, History, SamplingFields, Text, joined
from ninefold.rl.inference.server.apis.exchange import Channel, Exchange, Json, arguments_text, event, new_id
from ninefold.rl.inference.server.types import Reply, RequestError, ServerRequest

_PART_TYPES = {"thinking": "reasoning_text", "text": "output_text"}


class _Tool(Fields):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    format: Json = Field(default_factory=dict)
    """Of a custom tool, whose input is free text."""
    tools: list["_Tool"] = Field(default_factory=list)
    """Of a namespace."""


class _Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Reasoning(Fields):
    type: Literal["reasoning"]
    content: Text = Field(default_factory=list)
    summary: Text = Field(default_factory=list)


class _Call(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class _Result(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class _MoreTools(Fields):
    type: Literal["additional_tools"]
    tools: list[_Tool]


def _as_items(value: Any) -> Any:
    """Spell out the short forms: a string for a user's message, and a message with no `type`."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


_Item = Annotated[_Message | _Reasoning | _Call | _Result | _MoreTools, Field(discriminator="type")]


class _ReasoningOptions(Fields):
    effort: str | None = None


class _TextOptions(Fields):
    unsupported: ClassVar = {"format": ({"type": "text"},)}


class _Body(SamplingFields):
    unsupported: ClassVar = SamplingFields.unsupported | {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "tool_choice": ("auto", "none"),
    }

    input: Annotated[list[_Item], BeforeValidator(_as_items), Field(min_length=1, max_length=bodies.MAX_MESSAGES)]
    instructions: str | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    max_output_tokens: bodies.TokenLimit | None = None


class _Declared(NamedTuple):
    """A tool that the client runs, with its namespace or an empty string."""

    namespace: str
    tool: _Tool


class Responses(Exchange):
    """An exchange at /v1/responses."""

    def _read(self, body: Json) -> ServerRequest:
        fields = _Body.read(body)
        added = [tool for item in fields.input if isinstance(item, _MoreTools) for tool in item.tools]
        declared = list(_client_tools([*fields.tools, *added]))
        if len(declared) > bodies.MAX_TOOLS:
            raise RequestError(f"tools: there may be at most {bodies.MAX_TOOLS}")
        specs = [_spec(each) for each in declared]
        self._tools = {spec["name"]: each for spec, each in zip(specs, declared, strict=True)}
        self._output: list[Json] = []
        self._sequence_numbers = itertools.count()
        self._header = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "instructions": fields.instructions,
            "tools": [tool for tool in body.get("tools") or () if tool["type"] in ("function", "custom", "namespace")],
            "tool_choice": fields.tool_choice,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }
        return ServerRequest(
            messages=_history(fields).finish(),
            tools=bodies.offered_tools(specs, fields.tool_choice),
            effort=fields.reasoning.effort,
            max_tokens=fields.max_output_tokens,
            parallel_calls=fields.parallel_tool_calls,
            **fields.sampling(),
        )

    def whole(self, reply: Reply) -> Json:
        # The last event of a stream holds the whole response.
        for _ in self.events(reply):
            pass
        return self._finished(reply)

    def error_events(self, error: RequestError) -> Iterator[str]:
        details = {"code": error.code or "server_error", "message": str(error)}
        yield self._event("response.failed", response=self._response("failed", error=details))

    def _start(self, reply: Reply) -> Iterator[str]:
        yield self._event("response.created", response=self._response("in_progress"))
        yield self._event("response.in_progress", response=self._response("in_progress"))

    def _open_block(self, channel: Channel) -> Iterator[str]:
        if channel == "thinking":
            yield self._add_item({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []})
        else:
            yield self._add_item({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []})
        yield self._item_event("response.content_part.added", content_index=0, part=_part(channel, ""))

    def _delta(self, channel: Channel, text: str) -> Iterator[str]:
        yield self._item_event(f"response.{_PART_TYPES[channel]}.delta", content_index=0, delta=text, logprobs=[])

    def _close_block(self, channel: Channel, text: str) -> Iterator[str]:
        yield self._item_event(f"response.{_PART_TYPES[channel]}.done", content_index=0, text=text, logprobs=[])
        yield self._item_event("response.content_part.done", content_index=0, part=_part(channel, text))
        yield self._complete_item(content=[_part(channel, text)])

    def _call(self, index: int, call: Call) -> Iterator[str]:
        namespace, tool = self._tools.get(call.name, _Declared("", _Tool(type="function", name=call.name)))
        item = {"call_id": new_id("call_"), "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "custom":
            given = call.arguments.get("input")
            # With other arguments the tool gets them as they are, and can tell the model what is wrong.
            text = given if isinstance(given, str) else arguments_text(call)
            kind = "custom_tool_call"
            key = "input"
        else:
            text = arguments_text(call)
            kind = "function_call"
            key = "arguments"
        yield self._add_item(item | {"type": kind, "id": new_id("fc_"), key: ""})
        yield self._item_event(f"response.{kind}_{key}.delta", delta=text)
        yield self._item_event(f"response.{kind}_{key}.done", name=tool.name, **{key: text})
        yield self._complete_item(**{key: text})

    def _end(self, reply: Reply) -> Iterator[str]:
        if not reply.message.text and not reply.message.calls:
            # Without an item, the turn would be missing from the client's history.
            yield from self._open_block("text")
            yield from self._close_block("text", "")
        response = self._finished(reply)
        yield self._event(f"response.{response['status']}", response=response)

    def _finished(self, reply: Reply) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        }
        if reply.finish == "length":
            return self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: Any) -> Json:
        return self._header | {"status": status, "output": self._output} | fields

    def _add_item(self, item: Json) -> str:
        self._output.append(item | {"status": "in_progress"})
        return self._event("response.output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _complete_item(self, **fields: Any) -> str:
        self._output[-1] |= fields | {"status": "completed"}
        return self._event("response.output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": kind, "sequence_number": next(self._sequence_numbers), **fields})


def _part(channel: Channel, text: str) -> Json:
    part: Json = {"type": _PART_TYPES[channel], "text": text}
    return part | {"annotations": []} if channel == "text" else part


def _client_tools(tools: list[_Tool], namespace: str = "") -> Iterator[_Declared]:
    """Yield the functions and custom tools. Hosted tools are left out: Codex declares web search unasked."""
    for tool in tools:
        if tool.type in ("function", "custom", "namespace") and not tool.name:
            raise RequestError(f"tools: a {tool.type} tool needs a `name`")
        if tool.type == "namespace":
            yield from _client_tools(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield _Declared(namespace, tool)


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _spec(declared: _Declared) -> ToolSpec:
    """Chat templates know only functions, so a custom tool becomes one with a single string, `input`."""
    namespace, tool = declared
    parameters = tool.parameters
    if tool.type == "custom":
        text = {"type": "string"}
        if "definition" in tool.format:
            text["description"] = f"Text in this {tool.format.get('syntax')} grammar:\n{tool.format['definition']}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return bodies.tool_spec(_full_name(namespace, tool.name), tool.description, parameters)


def _history(fields: _Body) -> History:
    history = History()
    if fields.instructions:
        history.add_text("system", fields.instructions)
    for item in fields.input:
        match item:
            case _Message(role="assistant"):
                history.extend_turn(joined(item.content))
            case _Message():
                history.add_text(item.role, history.content(item.content))
            case _Reasoning() if item.content or item.summary:
                history.extend_turn(thinking=joined(item.content or item.summary))
            case _Call():
                is_custom = item.type == "custom_tool_call"
                arguments = {"input": item.input} if is_custom else bodies.parse_arguments(item.arguments, item.call_id)
                history.add_call(item.call_id, Call(_full_name(item.namespace, item.name), arguments))
            case _Result():
                history.add_result(item.call_id, history.content(item.output))
    return history
