"""`ninefold serve` and `ninefold chat`."""

import contextlib
import io
import signal
import socket
import subprocess
import sys

import openai
import pytest

from ninefold.harnesses.messages import Message
from ninefold.rl.inference.server.served_model import ServedModel
from ninefold.rl.inference.server.types import Reply
from support.pretrained import pretrained
from support.runs import as_a_user
from support.serving import Listening

KEY = "open-sesame-0123456789"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.delenv("NINEFOLD_API_KEY", raising=False)
    return pretrained(tmp_path / "model")


def test_a_runs_export_is_served_with_a_key_until_ctrl_c(smoke, tmp_path):
    options = as_a_user(tmp_path)
    options["env"]["NINEFOLD_API_KEY"] = KEY
    words = [sys.executable, "-m", "ninefold", "serve", f"model={smoke[0] / 'export'}", "port=0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, **options) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        described = process.stderr.readline()
        assert "MXFP4 weights and MXFP8 activations" in described
        listening = process.stderr.readline()
        assert listening.startswith("Listening at http://127.0.0.1:")
        client = Listening(int(listening.split(":")[2].partition(",")[0])).openai
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        response = client.with_options(api_key=KEY).responses.create(input="Hi", max_output_tokens=4)
        assert 0 < response.usage.output_tokens <= 4
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait(60)) == ("Stopping.\n", 0)
    assert KEY not in described + listening


def test_what_stops_a_server_from_starting_is_named(ninefold, model, tmp_path):
    def error(*words):
        status, _, errors = ninefold("serve", *words)
        assert status == 2
        return errors.splitlines()[-1].removeprefix("ninefold: error: ")

    assert "needs an API key; put one in the environment variable NINEFOLD_API_KEY" in error(model, "host=0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert error(model, f"port={busy.getsockname()[1]}").endswith("Address already in use")
    assert error(model, "port=70000").startswith("port: must be at most")
    assert error("port=0").startswith("model: name a folder")
    assert error(f"model={tmp_path}", "port=0").endswith("has no .safetensors weights")
    (tmp_path / "model/model.safetensors").write_bytes(b"cut short")
    assert error(model, "port=0").startswith("model: cannot ")


def test_chat_answers_each_line_of_a_pipe(ninefold, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n/clear\nHi\n"))
    status, output, errors = ninefold("chat", model, "max_tokens=9")
    half = len(output) // 2
    assert (status, output[:half]) == (0, output[half:])
    assert output.strip()
    assert errors.count("cut off after 9 tokens") == 2


def test_chat_keeps_the_conversation_and_shows_escapes_as_text(ninefold, model, monkeypatch):
    said = Message("assistant", "\x1b]0;title\x07a\r\nb\x9b", "\x1b[2Jhm")
    requests = []

    async def generate(_, request):
        requests.append(request)
        yield Reply(Message("assistant", said.text[:1], said.thinking), 1, 1)
        yield Reply(said, 1, 2, "stop")

    monkeypatch.setattr(ServedModel, "generate", generate)
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\n\n/effort low\nTwo\udcff\n/exit\nThree\n"))
    status, output, errors = ninefold("chat", model, "system=Hello", "effort=high")
    assert (status, output) == (0, "\\x1b]0;title\\x07a\\r\nb\\x9b\n" * 2)
    assert errors.endswith("\\x1b[2Jhm\n")
    assert [request.effort for request in requests] == ["high", "low"]
    assert requests[1].messages == (Message("system", "Hello"), Message("user", "One"), said, Message("user", "Two?"))
