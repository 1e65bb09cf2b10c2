"""Bad requests, access and hang-ups, over plain HTTP."""

import contextlib
import functools
import http.client
import json
import random

import anthropic
import openai
import pytest

from ninefold.rl.inference.server import app
from ninefold.rl.inference.server.access import with_key
from support.serving import ScriptedBackend, eventually, listening

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
ASK = {"role": "user", "content": "Hi"}
GOOD = {CHAT: {"messages": [ASK]}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": [ASK], "max_tokens": 5}}
CALLING = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "1"}


@contextlib.contextmanager
def sent(server, route, body, method="POST", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, route, data, {"Content-Type": "application/json"} | headers)
        yield connection


def ask(server, route, body, **options):
    """Returns the status, and the error's message, which must be in the shape of the route's API."""
    with sent(server, route, body, **options) as connection:
        response = connection.getresponse()
        reply = json.load(response)
    if response.status == 200:
        return 200, ""
    if route.startswith(MESSAGES):
        assert (reply["type"], set(reply["error"])) == ("error", {"type", "message"})
    else:
        assert (list(reply), set(reply["error"])) == (["error"], {"type", "message", "param", "code"})
    return response.status, reply["error"]["message"]


@pytest.mark.parametrize("route", GOOD)
def test_a_body_that_is_not_a_sound_object_is_refused(server, route):
    good = json.dumps(GOOD[route])
    extras = ["NaN", "1e999", "9" * 5000, r'"\ud800"', r'{"\udfff": 1}', "[" * 40 + "]" * 40, "[" * 10**5 + "]" * 10**5]
    bodies = ["", "{", "[]", "null", "{}", b"\xff\xfe\xff", *(f'{good[:-1]}, "extra": {extra}}}' for extra in extras)]
    assert {ask(server, route, body)[0] for body in bodies} == {400}
    assert not server.backend.requests
    assert ask(server, route, GOOD[route] | {"extra": [1], "temperature": None, "presence_penalty": 0.0})[0] == 200


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages.0: must be an object"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0.content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "in base64"),
        (CHAT, {"messages": [ASK, RESULT]}, "answers no open call"),
        (CHAT, {"messages": [ASK, CALLING, RESULT, RESULT]}, "answers no open call"),
        (CHAT, {"messages": [ASK, CALLING, ASK]}, "'a' has no result"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"stop": ""}, "stop"),
        (CHAT, {"n": 2}, "`n` other than 1"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [{"function": {"name": "f"}}] * 2}, "same name"),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": {"properties": [1]}}}]}, "properties"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "in base64"),
        (RESPONSES, {"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{"}]}, "call 'a'"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "format"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "thinking block"),
        (MESSAGES, {"messages": [ASK, {"role": "assistant", "content": "It is"}]}, "does not continue"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "format"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, fields, words):
    status, message = ask(server, route, GOOD[route] | fields)
    assert (status, server.backend.requests) == (400, [])
    assert words in message


def test_no_wrong_type_anywhere_is_a_server_error(server):
    schema = {"properties": {"x": {}}}
    part = [{"type": "text", "text": "Hi"}]
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": part}
    bodies = {
        CHAT: {"messages": [ASK, CALLING, RESULT], "tools": [{"function": {"name": "f", "parameters": schema}}]},
        RESPONSES: {
            "input": [ASK, {"type": "reasoning", "content": part}, {"role": "user", "content": part}],
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
        },
        MESSAGES: {
            "messages": [ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}],
            "tools": [{"name": "f", "input_schema": schema}],
            "max_tokens": 5,
        },
    }
    rng = random.Random(0)

    def spoilt(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
            return rng.choice([None, True, -1, 0.5, "", "x", [], [[]], {}, {"type": []}])
        changed = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed[key] = spoilt(value[key])
        return changed

    for route, body in bodies.items():
        assert {ask(server, route, json.dumps(spoilt(body)))[0] for _ in range(200)} == {200, 400}


@pytest.mark.parametrize("route", GOOD)
def test_a_large_body_is_refused_whether_or_not_it_says_its_length(server, route):
    body = json.dumps(GOOD[route] | {"extra": "x" * 2**20}).encode()
    assert ask(server, route, body)[0] == 413
    assert ask(server, route, iter([body[:1000], body[1000:]]))[0] == 413
    assert ask(server, route, iter([json.dumps(GOOD[route]).encode()]))[0] == 200


def test_unknown_routes_and_methods(server):
    assert [ask(server, route, {})[0] for route in ("/v1/embeddings", "/v1/messages/batches", "/docs")] == [404] * 3
    assert [ask(server, route, None, method="GET")[0] for route in GOOD] == [405] * 3
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.get("/v1/files", cast_to=object)


@pytest.mark.parametrize("route", GOOD)
def test_with_no_key_a_web_page_is_turned_away(server, route):
    status = lambda **headers: ask(server, route, GOOD[route], **headers)[0]  # noqa: E731
    assert status(Origin="https://page.example") == status(Origin="null") == 403
    assert {status(Host=host) for host in ("page.example:80", "127.0.0.1.page.example", "[", "")} == {403}
    assert status(**{"Content-Type": "text/plain"}) == 415
    assert not server.backend.requests
    assert {status(Host=host) for host in ("localhost:80", "[::1]:80", "127.0.0.1")} == {200}


def test_with_a_key_every_route_needs_it():
    with listening(ScriptedBackend(), functools.partial(with_key, key="sesame")) as server:
        for route in [*GOOD, "/v1/messages/count_tokens"]:
            for headers in ({}, {"Authorization": "Bearer sesam"}, {"x-api-key": "sésame"}):
                assert ask(server, route, GOOD[MESSAGES], **headers)[0] == 401
        with pytest.raises(openai.AuthenticationError):
            server.openai.models.list()
        assert not server.backend.requests
        assert server.openai.with_options(api_key="sesame").responses.create(input="Hi").output_text == "Hello."
        assert server.anthropic.with_options(api_key="sesame").models.list().first_id == "scripted"


@pytest.mark.parametrize("route", GOOD)
@pytest.mark.parametrize(("stream", "silent"), [(False, False), (True, False), (True, True)])
def test_a_hang_up_closes_the_backends_reply(server, route, stream, silent, caplog):
    server.backend.stalls = True
    server.backend.silent = silent
    with sent(server, route, GOOD[route] | {"stream": stream}):
        eventually(lambda: server.backend.open == 1)
    eventually(lambda: server.backend.open == 0)
    assert not caplog.text


def test_a_silent_stream_is_kept_alive(server, monkeypatch):
    monkeypatch.setattr(app, "_KEEP_ALIVE_SECONDS", 0.01)
    server.backend.stalls = True
    with sent(server, CHAT, GOOD[CHAT] | {"stream": True}) as connection, connection.getresponse() as response:
        assert b": keep-alive\n" in iter(response.readline, b"")
    eventually(lambda: server.backend.open == 0)


def test_a_connection_past_the_limit_is_closed():
    backend = ScriptedBackend()
    backend.stalls = True
    with listening(backend, max_connections=2) as server:
        with sent(server, CHAT, GOOD[CHAT]), sent(server, CHAT, GOOD[CHAT]):
            eventually(lambda: backend.open == 2)
            with pytest.raises(ConnectionError):
                ask(server, CHAT, GOOD[CHAT])
        eventually(lambda: backend.open == 0)
        assert ask(server, CHAT, {})[0] == 400
