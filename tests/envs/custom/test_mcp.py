"""MCP's results and errors, against a server that logs each call."""

import base64
import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback

import fake_mcp
import pytest

from ninefold import Call, McpEnv, ToolError
from ninefold.core.errors import ServiceLost
from ninefold.data.pictures.text import split_pictures
from ninefold.envs.custom.mcp_results import result_text
from support.pictures import file_bytes, noise, picture

KEY = "sk-4f9a8b7c6d5e4f3a2b1c"


class Prepared(McpEnv):
    def prepare(self, task):
        return [Call(name) for name in task.get("prepare", ["setup"])]


@pytest.fixture
def log(tmp_path):
    (tmp_path / "calls.log").touch()
    return tmp_path / "calls.log"


@pytest.fixture
def episode(log):
    """Opens an episode, with a server of its own unless `url` is given."""
    with contextlib.ExitStack() as stack:

        def open_episode(task=None, **options):
            command = () if "url" in options else [sys.executable, "-S", fake_mcp.__file__, log]
            env = Prepared(command, inspect="dump", hidden=["setup"], **options)
            return stack.enter_context(contextlib.closing(env.open(task or {})))

        yield open_episode


@pytest.fixture
def shared(log):
    server = fake_mcp.SharedServer(log)
    yield server
    server.stop()


def text(words):
    return {"type": "text", "text": words}


def test_each_kind_of_content_is_shown_or_named(episode):
    link = {"type": "resource_link", "uri": "file:///b.py", "name": "b.py", "description": "The entry point"}
    content = [
        text("Found:"),
        {"type": "resource", "resource": {"uri": "file:///a.txt", "mimeType": "text/plain", "text": "one\ntwo"}},
        {"type": "resource", "resource": {"uri": "file:///a.pdf", "mimeType": "application/pdf", "blob": "AAAA"}},
        link,
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
    ]
    shown = episode().call(Call("reply", {"content": content, "structuredContent": {"city": "Zürich"}}))
    assert shown.splitlines() == [
        "Found:",
        "[resource file:///a.txt]",
        "one",
        "two",
        "[resource file:///a.pdf (application/pdf) not shown]",
        "[link to file:///b.py: b.py] The entry point",
        "[image (image/png) not shown]",
        "[audio (audio/wav) not shown]",
        '{"city": "Zürich"}',
    ]


def test_a_picture_is_shown_and_the_state_keeps_only_its_name(episode):
    data = base64.b64encode(file_bytes(noise())).decode()
    session = episode()
    shown = session.call(
        Call("reply", {"content": [text("Here:"), {"type": "image", "data": data, "mimeType": "a/b"}]})
    )
    assert split_pictures(shown) == ["Here:", picture(), ""]
    assert shown.fallback == session.snapshot()["calls"][0]["result"] == "Here:\n[image (a/b) not shown]"


@pytest.mark.parametrize(
    ("blocks", "structured", "shown"),
    [
        ([], {"rows": []}, '{"rows": []}'),
        (["2 rows"], {"rows": [17, 19]}, '2 rows\n{"rows": [17, 19]}'),
        (['{"size":1e-7}'], {"size": 1e-7}, '{"size":1e-7}'),
        (["1 kept"], {"result": "1 kept"}, "1 kept"),
        (['{"a": "Z\\u00fc\\n", "b": true}'], {"result": {"a": "Zü\n", "b": True}}, '{"a": "Z\\u00fc\\n", "b": true}'),
    ],
)
def test_structured_content_is_shown_once(blocks, structured, shown):
    assert result_text({"content": list(map(text, blocks)), "structuredContent": structured}) == shown


@pytest.mark.parametrize("where", ["own", "shared"])
def test_the_agent_is_shown_a_servers_errors_and_goes_on(episode, shared, where):
    env = episode(url=shared.url) if where == "shared" else episode()
    with pytest.raises(ToolError, match=r"^no such date$"):
        env.call(Call("reply", {"content": [text("no such date.")], "isError": True}))
    # The last two are also the SDK's own codes for a closed connection and a time-out.
    codes = (-32602, -32603, -32601, 7, -32000, -32001)
    for code in codes:
        with pytest.raises(ToolError, match=f"^error {code}$"):
            env.call(Call("error", {"code": code, "message": f"error {code}"}))
    assert env.call(Call("a")) == "a done"
    assert [made["failed"] for made in env.snapshot()["calls"]] == [True] * (len(codes) + 1) + [False]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (Call("hang"), TimeoutError, "took over 2 seconds on hang"),
        (Call("die"), ConnectionError, "died on die: out of memory"),
        (Call("reply", {"content": "no list"}), RuntimeError, "a result that MCP does not allow"),
    ],
)
def test_a_call_that_hangs_or_kills_the_server_fails_its_episode(episode, log, call, error, words):
    env = episode(timeout=2 if call.name == "hang" else 60)
    with pytest.raises(error, match=words):
        env.call(call)
    assert env.snapshot()["server"] is None
    assert log.read_text().split() == ["setup", call.name]


def test_a_server_that_does_not_start_is_lost_and_a_retry_makes_the_call_once(episode, log):
    env = episode()
    log.with_suffix(".down").touch()
    with pytest.raises(ServiceLost, match="does not answer: cannot log in"):
        env.call(Call("a"))
    log.with_suffix(".down").unlink()
    assert env.call(Call("a")) == "a done"
    assert log.read_text().split() == ["setup", "a"]


def test_a_retry_sends_nothing_once_a_call_may_have_been_delivered(episode, log):
    env = episode()
    env.call(Call("a"))
    log.with_suffix(".down").touch()
    with pytest.raises(ServiceLost):
        env.call(Call("die"))
    log.with_suffix(".down").unlink()
    for retry in (lambda: env.call(Call("die")), env.snapshot):
        with pytest.raises(ServiceLost):
            retry()
    assert log.read_text().split() == ["setup", "a", "die"]


def test_a_server_that_dies_while_it_is_prepared_is_lost_and_not_prepared_again(episode, log):
    env = episode({"prepare": ["setup", "die"]})
    for _ in range(2):
        with pytest.raises(ServiceLost, match="while it was being prepared"):
            env.call(Call("a"))
    assert log.read_text().split() == ["setup", "die"]


def test_a_shared_server_that_comes_back_gets_the_call_once(episode, log):
    server = fake_mcp.SharedServer(log)
    env = episode(url=server.url)
    env.call(Call("a"))
    server.stop()
    for _ in range(2):
        with pytest.raises(ServiceLost):
            env.call(Call("b"))
    server = fake_mcp.SharedServer(log, server.server_port)
    assert env.call(Call("b")) == "b done"
    server.stop()
    assert log.read_text().split() == ["setup", "a", "b"]


def test_a_shared_server_is_lost_behind_a_proxys_503_but_not_when_it_drops_one_call(episode, shared):
    with pytest.raises(ConnectionError, match="died on die"):
        episode(url=shared.url).call(Call("die"))
    env = episode(url=shared.url)
    env.call(Call("a"))
    shared.status = 503
    with pytest.raises(ServiceLost):
        env.call(Call("b"))


def test_a_paused_episode_is_replayed_only_if_that_is_safe_whatever_the_server_hints(episode, log):
    first = episode()
    first.call(Call("a"))
    paused = json.loads(json.dumps(first.snapshot()))
    second = episode()
    second.restore(paused)
    with pytest.raises(ServiceLost, match="not `replay_safe`"):
        second.call(Call("b"))
    assert log.read_text().split() == ["setup", "a", "dump"]

    third = episode(replay_safe=True)
    third.restore(paused)
    third.call(Call("b"))
    assert log.read_text().split()[3:] == ["setup", "a", "b"]


def test_closing_stops_the_server_after_a_signal_has_ended_a_call(episode, log):
    class Alarm(BaseException):
        pass

    def ring(*_):
        raise Alarm

    def signal_once_it_hangs():
        while "hang" not in log.read_text():
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    env = episode()
    pid = int(env.call(Call("pid")))
    before = signal.signal(signal.SIGUSR1, ring)
    try:
        threading.Thread(target=signal_once_it_hangs, daemon=True).start()
        with pytest.raises(Alarm):
            env.call(Call("hang"))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert env.snapshot()["server"] is None
    env.close()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_servers_variables_are_in_no_result_or_error(episode, log):
    env = episode(environment={"API_KEY": KEY, "ACCOUNT": "acct-77-x", "ROOT": log.parent})
    assert env.call(Call("key")) == f"key=<secret> root={log.parent}"
    with pytest.raises(ToolError, match=r"^<secret> may not use <secret>$"):
        env.call(Call("error", {"code": -32603, "message": f"acct-77-x may not use {KEY}"}))
    log.with_suffix(".down").touch()
    with pytest.raises(ServiceLost, match=r"cannot log in with <secret> or <secret>$") as lost:
        env.call(Call("die"))
    assert KEY not in "".join(traceback.format_exception(lost.value))


def test_a_urls_credentials_are_in_no_error(episode, shared):
    password = "hunter22"
    url = shared.url.replace("://", f"://me:{password}@") + f"?api_key={KEY}"
    shared.status = 401
    with pytest.raises(ServiceLost, match=f"`127.0.0.1:{shared.server_port}` does not answer") as lost:
        episode(url=url)
    printed = "".join(traceback.format_exception(lost.value))
    assert password not in printed
    assert KEY not in printed


@pytest.mark.parametrize("words", [["--api-key", KEY], [f"--api-key={KEY}"]])
def test_a_key_in_the_command_is_in_no_error(words):
    env = McpEnv([sys.executable, "-S", "-c", "import sys; sys.exit(' '.join(sys.argv[1:]))", "--port", "8000", *words])
    with pytest.raises(ServiceLost, match=r"--port 8000 --api-key.<secret>$"):
        env.open({})
