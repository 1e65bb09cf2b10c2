"""The official clients, against a listening server with a scripted backend."""

import json

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from ninefold.envs.types import Call
from ninefold.harnesses.messages import Message
from ninefold.rl.inference.server.apis.messages import Messages
from ninefold.rl.inference.server.types import Reply, RequestError

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}
CALLS = (Call("weather", {"city": "Zürich\u2028"}), Call("weather", {}))
ASK = {"role": "user", "content": "Weather?"}
TURNS = [
    Message("assistant", "Two cities.\n\ndata: é", "I need\nboth.", CALLS),
    Message("assistant", "", None, CALLS),
    Message("assistant", "", "", CALLS[:1]),
    Message("assistant", "Sunny.", ""),
    Message("assistant", "Sunny."),
    Message("assistant"),
]


# Each asks, and returns what a program would add to its history: the turn, and a result for each call, last first.


def chat(server, history, stream, **options):
    tools = [{"type": "function", "function": TOOL}]
    options |= {"model": "any", "messages": history, "tools": tools, "reasoning_effort": "low"}
    if stream:
        with server.openai.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
            completion = events.get_final_completion()
    else:
        completion = server.openai.chat.completions.create(**options)
    (choice,) = completion.choices
    calls = choice.message.tool_calls or []
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (11, 7)
    results = [{"role": "tool", "tool_call_id": call.id, "content": str(n)} for n, call in enumerate(calls)]
    return [choice.message.model_dump(), *reversed(results)]


def responses(server, history, stream, **options):
    tools = [{"type": "function", **TOOL}]
    options |= {"model": "any", "input": history, "tools": tools, "reasoning": {"effort": "low"}}
    if stream:
        with server.openai.responses.stream(**options) as events:
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            response = events.get_final_response()
        assert "".join(deltas) == response.output_text
    else:
        response = server.openai.responses.create(**options)
    assert (response.status, response.usage.input_tokens, response.usage.output_tokens) == ("completed", 11, 7)
    calls = [item for item in response.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": str(n)} for n, c in enumerate(calls)]
    return [*response.output, *reversed(results)]


def messages(server, history, stream, **options):
    tools = [{"name": "weather", "description": "Look it up.", "input_schema": SCHEMA}]
    options |= {"model": "any", "messages": history, "tools": tools, "output_config": {"effort": "low"}}
    if stream:
        with server.anthropic.messages.stream(**options, max_tokens=99) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**options, max_tokens=99)
    calls = [block for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (11, 7)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": str(n)} for n, call in enumerate(calls)]
    return [{"role": "assistant", "content": message.content}, {"role": "user", "content": results[::-1]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [chat, responses, messages])
@pytest.mark.parametrize("silent", [False, True])
def test_each_turn_comes_back_in_the_history_as_it_was_sampled(server, api, stream, silent):
    server.backend.silent = silent
    history = [ASK]
    expected = [Message("user", "Weather?")]
    for turn in [*TURNS, TURNS[0]]:
        server.backend.message = turn
        history += [*api(server, history, stream), ASK]
        request = server.backend.requests[-1]
        assert (list(request.messages), request.tools, request.effort) == (expected, (TOOL,), "low")
        expected += [turn, *(Message("tool", str(n)) for n in range(len(turn.calls))), expected[0]]


@pytest.mark.parametrize("stream", [False, True])
def test_replies_pass_the_clients_own_schemas(server, stream):
    server.backend.message = TURNS[0]
    schemas = [ChatCompletionChunk, ResponseStreamEvent, anthropic.types.RawMessageStreamEvent]
    replies = [
        server.openai.chat.completions.create(model="any", messages=[ASK], stream=stream),
        server.openai.responses.create(model="any", input="Weather?", stream=stream),
        server.anthropic.messages.create(model="any", messages=[ASK], max_tokens=9, stream=stream),
    ]
    for schema, reply in zip(
        schemas if stream else [ChatCompletion, Response, anthropic.types.Message], replies, strict=True
    ):
        adapter = TypeAdapter(schema)
        parts = [adapter.validate_python(part.to_dict()) for part in (reply if stream else [reply])]
        assert len(parts) > 20 if stream else parts[0].model == "scripted"


def test_each_api_says_why_a_reply_ended(server):
    def reasons():
        completion = server.openai.chat.completions.create(model="any", messages=[ASK])
        *_, last = server.openai.responses.create(model="any", input="Weather?", stream=True)
        with server.anthropic.messages.stream(model="any", messages=[ASK], max_tokens=9) as events:
            message = events.get_final_message()
        return completion.choices[0].finish_reason, last.type, message.stop_reason, message.stop_sequence

    server.backend.last = {"finish": "length"}
    assert reasons() == ("length", "response.incomplete", "max_tokens", None)
    server.backend.last = {"finish": "stop", "stop_string": "END"}
    assert reasons() == ("stop", "response.completed", "stop_sequence", "END")


def test_sampling_settings_reach_the_backend(server):
    shared = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "seed": -3}
    server.openai.chat.completions.create(
        model="", messages=[ASK], max_completion_tokens=9, stop="x", extra_body=shared
    )
    server.anthropic.messages.create(model="", messages=[ASK], max_tokens=9, stop_sequences=["x"], extra_body=shared)
    server.openai.responses.create(model="", input="Weather?", max_output_tokens=9, extra_body=shared)
    requests = server.backend.requests
    assert [request.stop for request in requests] == [("x",), ("x",), ()]
    assert all(vars(request).items() >= (shared | {"max_tokens": 9}).items() for request in requests)


def test_tools_can_be_turned_off_or_held_to_one_call(server):
    server.backend.message = TURNS[0]
    assert len(chat(server, [ASK], False, parallel_tool_calls=False)) == 2
    assert len(responses(server, [ASK], True, parallel_tool_calls=False)) == 4
    one_call = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(messages(server, [ASK], True, tool_choice=one_call)[1]["content"]) == 1
    chat(server, [ASK], False, tool_choice="none")
    responses(server, [ASK], False, tool_choice="none")
    messages(server, [ASK], False, tool_choice={"type": "none"})
    assert [len(request.tools) for request in server.backend.requests] == [1, 1, 1, 0, 0, 0]


def test_codexs_kinds_of_tool_become_functions_and_their_calls_go_back_as_they_were_declared(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: patch"}
    tools = [
        {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": grammar},
        {"type": "namespace", "name": "sky", "description": "", "tools": [{"type": "function", **TOOL}]},
        {"type": "web_search", "external_web_access": False},
    ]
    turn = Message("assistant", calls=(Call("apply_patch", {"input": "*** Begin"}), Call("sky__weather", {})))
    server.backend.message = turn
    history = [{"role": "developer", "content": [{"type": "input_text", "text": "Be safe."}]}, ASK]
    options = {"model": "any", "tools": tools, "instructions": "Be Codex.", "include": ["reasoning.encrypted_content"]}
    with server.openai.responses.stream(input=history, **options) as events:
        patch, weather = events.get_final_response().output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "*** Begin")
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "weather")

    history += [patch, weather, {"type": "function_call_output", "call_id": weather.call_id, "output": "Rain."}]
    history += [{"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done."}]
    server.openai.responses.create(input=history, **options)
    request = server.backend.requests[-1]
    assert [tool["name"] for tool in request.tools] == ["apply_patch", "sky__weather"]
    assert "start: patch" in request.tools[0]["parameters"]["properties"]["input"]["description"]
    opening = (Message("system", "Be Codex."), Message("system", "Be safe."), Message("user", "Weather?"))
    assert request.messages == (*opening, turn, Message("tool", "Done."), Message("tool", "Rain."))


def test_claude_codes_system_blocks_and_beta_routes(server):
    texts = ["x-anthropic-billing-header: cch=1f;", "You are Claude Code.", "Be brief."]
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]
    options = {"model": "claude", "system": system, "messages": [ASK], "thinking": {"type": "disabled"}}
    server.anthropic.beta.messages.create(**options, max_tokens=32000, betas=["any"], metadata={"user_id": "me"})
    assert server.anthropic.beta.messages.count_tokens(**options).input_tokens == 11
    for request in server.backend.requests:
        assert request.messages == (Message("system", "You are Claude Code.\nBe brief."), Message("user", "Weather?"))
        assert request.template_arguments == {"enable_thinking": False}


def test_thinking_that_follows_text_does_not_split_the_text():
    exchange = Messages({"messages": [ASK], "max_tokens": 9}, "any")
    replies = [Reply(Message("assistant", "a"), 1, 1), Reply(Message("assistant", "a", "b"), 1, 2)]
    replies.append(Reply(Message("assistant", "ac", "b"), 1, 3, "stop"))
    events = [json.loads(event.partition("data: ")[2]) for reply in replies for event in exchange.events(reply)]
    deltas = [(each["index"], *each["delta"].values()) for each in events if each["type"] == "content_block_delta"]
    assert deltas[:3] == [(0, "text_delta", "a"), (0, "text_delta", "c"), (1, "thinking_delta", "b")]


def test_both_clients_list_the_model(server):
    assert [(model.id, model.object) for model in server.openai.models.list()] == [("scripted", "model")]
    assert [(model.id, model.type) for model in server.anthropic.models.list()] == [("scripted", "model")]
    assert server.anthropic.models.retrieve("scripted").display_name == "scripted"
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("other")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [chat, responses, messages])
def test_a_backends_refusal_is_an_http_error_even_in_a_stream(server, api, stream):
    server.backend.silent = True
    server.backend.error = RequestError("too long", code="context_length_exceeded")
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
        api(server, [ASK], stream)
    if api is messages:
        assert raised.value.body["error"]["message"].startswith("prompt is too long")
    else:
        assert raised.value.code == "context_length_exceeded"


def test_a_failure_half_way_is_reported_without_its_details(server, caplog):
    server.backend.error = OSError("/private/path")
    for api, stream in [(chat, False), (chat, True), (responses, False), (messages, False), (messages, True)]:
        with pytest.raises((openai.APIError, anthropic.APIError), match="its log says why"):
            api(server, [ASK], stream)
    *_, last = server.openai.responses.create(model="any", input="Weather?", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert "/private/path" in caplog.text
