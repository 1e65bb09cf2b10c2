"""OpenAI's Chat Completions, with thinking in `reasoning_content`."""

import time
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from ninefold.envs.types import Call
from ninefold.rl.inference.server.apis import bodies
from ninefold.rl.inference.server.apis.bodies import Content, Fields, History, SamplingFields, joined
from ninefold.rl.inference.server.apis.exchange import Channel, Exchange, Json, arguments_text, event, new_id
from ninefold.rl.inference.server.types import Reply, RequestError, ServerRequest


class _Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json | None = None


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function


class _FunctionCall(Fields):
    name: str
    arguments: str = ""


class _ToolCall(Fields):
    id: str = ""
    function: _FunctionCall


class _Message(Fields):
    unsupported: ClassVar = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None


class _StreamOptions(Fields):
    include_usage: bool = False


class _Body(SamplingFields):
    unsupported: ClassVar = SamplingFields.unsupported | {
        "n": (1,),
        "response_format": ({"type": "text"},),
        "tool_choice": ("auto", "none"),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: list[_Message] = Field(min_length=1, max_length=bodies.MAX_MESSAGES)
    tools: list[_Tool] = Field(default_factory=list, max_length=bodies.MAX_TOOLS)
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    max_completion_tokens: bodies.TokenLimit | None = None
    max_tokens: bodies.TokenLimit | None = None
    stop: bodies.StopStrings = Field(default_factory=list)
    stream_options: _StreamOptions = _StreamOptions()


class ChatCompletions(Exchange):
    """An exchange at /v1/chat/completions."""

    def _read(self, body: Json) -> ServerRequest:
        fields = _Body.read(body)
        self._include_usage = fields.stream_options.include_usage
        self._header = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": self.model_name}
        functions = [tool.function for tool in fields.tools]
        tools = [bodies.tool_spec(each.name, each.description, each.parameters) for each in functions]
        return ServerRequest(
            messages=_history(fields.messages).finish(),
            tools=bodies.offered_tools(tools, fields.tool_choice),
            effort=fields.reasoning_effort,
            max_tokens=fields.max_completion_tokens or fields.max_tokens,
            stop=tuple(fields.stop),
            parallel_calls=fields.parallel_tool_calls,
            **fields.sampling(),
        )

    def whole(self, reply: Reply) -> Json:
        said = reply.message
        message: Json = {"role": "assistant", "content": said.text or (None if said.calls else "")}
        if said.thinking is not None:
            message["reasoning_content"] = said.thinking
        if said.calls:
            message["tool_calls"] = [_tool_call(call) for call in said.calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        return self._header | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def error_events(self, error: RequestError) -> Iterator[str]:
        yield event(error_body(error))

    def _start(self, reply: Reply) -> Iterator[str]:
        yield self._chunk({"role": "assistant"})

    def _delta(self, channel: Channel, text: str) -> Iterator[str]:
        yield self._chunk({"content" if channel == "text" else "reasoning_content": text})

    def _call(self, index: int, call: Call) -> Iterator[str]:
        yield self._chunk({"tool_calls": [{"index": index, **_tool_call(call)}]})

    def _end(self, reply: Reply) -> Iterator[str]:
        # As in a whole reply, the content is null only beside calls.
        yield self._chunk({} if reply.message.calls else {"content": ""}, _finish_reason(reply))
        if self._include_usage:
            yield event(self._header | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(reply)})
        yield "data: [DONE]\n\n"

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return event(self._header | {"object": "chat.completion.chunk", "choices": [choice]})


def error_body(error: RequestError) -> Json:
    """Return an error as all of OpenAI's APIs write it."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def model_entry(name: str) -> Json:
    """Return a model as OpenAI lists it."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "ninefold"}


def model_list(name: str) -> Json:
    """Return OpenAI's list of models."""
    return {"object": "list", "data": [model_entry(name)]}


def _history(messages: list[_Message]) -> History:
    history = History()
    for index, message in enumerate(messages):
        if message.role == "assistant":
            history.begin_turn()
            history.extend_turn(joined(message.content or ()), message.reasoning_content)
            for call in message.tool_calls:
                arguments = bodies.parse_arguments(call.function.arguments, call.id)
                history.add_call(call.id, Call(call.function.name, arguments))
        elif message.content is None:
            raise RequestError(f"messages.{index}.content: a {message.role} message needs it")
        elif message.role == "tool":
            history.add_result(message.tool_call_id, history.content(message.content))
        else:
            history.add_text(message.role, history.content(message.content))
    return history


def _tool_call(call: Call) -> Json:
    return {
        "id": new_id("call_"),
        "type": "function",
        "function": {"name": call.name, "arguments": arguments_text(call)},
    }


def _finish_reason(reply: Reply) -> str | None:
    return "tool_calls" if reply.message.calls and reply.finish == "stop" else reply.finish


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.sampled_tokens,
        "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        "completion_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
    }
