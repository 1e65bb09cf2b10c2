"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ninefold.envs.types import Call
from ninefold.rl.inference.server.apis import bodies
from ninefold.rl.inference.server.apis.bodies import Content, ContentPart, Fields, History, SamplingFields, Text, joined
from ninefold.rl.inference.server.apis.exchange import Channel, Exchange, Json, arguments_text, event, new_id
from ninefold.rl.inference.server.types import Reply, RequestError, ServerRequest

# Clients drop a thinking block that has no signature. Nothing checks it.
_SIGNATURE = "unsigned"
# Claude Code sends this as a system block. It differs from one request to the next, and is not for the model.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class _Content(ContentPart):
    type: Literal["text", "image"]


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = Field(default_factory=list)


_Block = Annotated[_Content | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BeforeValidator(bodies.as_parts), Field(max_length=bodies.MAX_MESSAGES)]


class _Tool(Fields):
    # Anthropic's own tools come with no schema, so the model could not be told of them.
    unsupported: ClassVar = {"type": ("custom",)}

    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Json


class _ToolChoice(Fields):
    unsupported: ClassVar = {"type": ("auto", "none")}

    type: str = "auto"
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Fields):
    type: str = "adaptive"


class _OutputOptions(Fields):
    unsupported: ClassVar = {"format": ()}

    effort: str | None = None


class _Body(SamplingFields):
    unsupported: ClassVar = SamplingFields.unsupported | {"output_format": (), "mcp_servers": ([],), "container": ()}

    messages: list[_Message] = Field(min_length=1, max_length=bodies.MAX_MESSAGES)
    max_tokens: bodies.TokenLimit
    system: Text = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list, max_length=bodies.MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions = _ThinkingOptions()
    output_config: _OutputOptions = _OutputOptions()
    stop_sequences: bodies.StopStrings = Field(default_factory=list)


def read_request(body: Json) -> ServerRequest:
    """Read the body of a request for a message, or for a count of its tokens."""
    fields = _Body.read(body)
    tools = [bodies.tool_spec(tool.name, tool.description, tool.input_schema) for tool in fields.tools]
    sampling = fields.sampling()
    if fields.thinking.type == "disabled":
        sampling["template_arguments"] = {"enable_thinking": False} | fields.chat_template_kwargs
    return ServerRequest(
        messages=_history(fields).finish(),
        tools=bodies.offered_tools(tools, fields.tool_choice.type),
        effort=fields.output_config.effort,
        max_tokens=fields.max_tokens,
        stop=tuple(fields.stop_sequences),
        parallel_calls=not fields.tool_choice.disable_parallel_tool_use,
        **sampling,
    )


class Messages(Exchange):
    """An exchange at /v1/messages."""

    def _read(self, body: Json) -> ServerRequest:
        self._header = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model_name}
        self._block_index = -1
        request = read_request(body)
        if request.messages[-1].role == "assistant":
            raise RequestError("messages: this server does not continue an assistant's message; end with a user's")
        return request

    def whole(self, reply: Reply) -> Json:
        said = reply.message
        content = [_tool_use(call) for call in said.calls]
        if said.text:
            content.insert(0, {"type": "text", "text": said.text})
        if said.thinking is not None:
            content.insert(0, {"type": "thinking", "thinking": said.thinking, "signature": _SIGNATURE})
        return self._header | {"content": content, "usage": _usage(reply)} | _ending(reply)

    def error_events(self, error: RequestError) -> Iterator[str]:
        yield event(error_body(error))

    def _start(self, reply: Reply) -> Iterator[str]:
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": 0}
        message: Json = self._header | {"content": [], "usage": usage, "stop_reason": None, "stop_sequence": None}
        yield event({"type": "message_start", "message": message})

    def _open_block(self, channel: Channel) -> Iterator[str]:
        block: Json = {"type": channel, channel: ""}
        yield self._start_block(block | {"signature": ""} if channel == "thinking" else block)

    def _delta(self, channel: Channel, text: str) -> Iterator[str]:
        yield self._block_event("delta", delta={"type": f"{channel}_delta", channel: text})

    def _close_block(self, channel: Channel, text: str) -> Iterator[str]:
        if channel == "thinking":
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._block_event("stop")

    def _call(self, index: int, call: Call) -> Iterator[str]:
        yield self._start_block(_tool_use(call) | {"input": {}})
        yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": arguments_text(call)})
        yield self._block_event("stop")

    def _end(self, reply: Reply) -> Iterator[str]:
        yield event({"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)})
        yield event({"type": "message_stop"})

    def _start_block(self, block: Json) -> str:
        self._block_index += 1
        return self._block_event("start", content_block=block)

    def _block_event(self, kind: str, **fields: Any) -> str:
        return event({"type": f"content_block_{kind}", "index": self._block_index, **fields})


def error_body(error: RequestError) -> Json:
    """Return an error as Anthropic writes it."""
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Agents look for these words, and then compact their history.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}"}}


def model_entry(name: str) -> Json:
    """Return a model as Anthropic lists it."""
    created = "1970-01-01T00:00:00Z"
    return {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}


def model_list(name: str) -> Json:
    """Return Anthropic's list of models."""
    return {"data": [model_entry(name)], "has_more": False, "first_id": name, "last_id": name}


def _history(fields: _Body) -> History:
    history = History()
    system = joined(part for part in fields.system if not part.text.startswith(_BILLING_BLOCK))
    if system:
        history.add_text("system", system)
    for index, message in enumerate(fields.messages):
        is_reply = message.role == "assistant"
        if is_reply:
            history.extend_turn()
        parts = []
        for block in message.content:
            match block:
                case _Content():
                    parts.append(block)
                case _Thinking() if is_reply:
                    history.extend_turn(thinking=block.thinking)
                case _ToolUse() if is_reply:
                    history.add_call(block.id, Call(block.name, block.input))
                case _ToolResult() if message.role == "user":
                    history.add_result(block.tool_use_id, history.content(block.content))
                case _:
                    raise RequestError(f"messages.{index}: the role {message.role} cannot have a {block.type} block")
        if is_reply:
            history.extend_turn(joined(parts))
        elif parts:
            history.add_text(message.role, history.content(parts))
    return history


def _tool_use(call: Call) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": call.arguments}


def _ending(reply: Reply) -> Json:
    if reply.finish == "length":
        reason = "max_tokens"
    elif reply.stop_string:
        reason = "stop_sequence"
    else:
        reason = "tool_use" if reply.message.calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": reply.stop_string}


def _usage(reply: Reply) -> Json:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens}
