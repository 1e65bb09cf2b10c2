"""A listening server, the official clients for it, and a backend that says what a test tells it to."""

import asyncio
import contextlib
import socket
import time
from dataclasses import replace

import anthropic
import openai

from ninefold.harnesses.messages import Message
from ninefold.rl.inference.server.access import local_only
from ninefold.rl.inference.server.app import create_app
from ninefold.rl.inference.server.listening import serving
from ninefold.rl.inference.server.types import Reply


class Listening:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=120)


@contextlib.contextmanager
def listening(backend, admit=local_only, max_connections=100, **options):
    app = create_app(admit(backend), **options)
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(app, listener, max_connections):
        server = Listening(listener.getsockname()[1])
        server.backend = backend
        with server.openai, server.anthropic:
            yield server


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class ScriptedBackend:
    """Gives `message`, a character at a time. Before the last reply it raises `error`, or with `stalls` waits."""

    model_name = "scripted"

    def __init__(self):
        self.reset()

    def reset(self):
        self.message = Message("assistant", "Hello.")
        self.last = {"finish": "stop"}
        self.error = None
        self.stalls = False
        self.silent = False
        """Whether to give only the last reply."""
        self.requests = []
        self.open = 0

    async def generate(self, request):
        self.requests.append(request)
        message = self.message
        thoughts = [message.thinking[:length] for length in range(len(message.thinking or ""))]
        growing = [Message("assistant", "", thought) for thought in thoughts]
        growing += [replace(message, text=message.text[:length], calls=()) for length in range(len(message.text))]
        self.open += 1
        try:
            for partial in [] if self.silent else growing:
                yield Reply(partial, 11, 1)
            if self.error:
                raise self.error
            if self.stalls:
                await asyncio.Event().wait()
            yield Reply(message, 11, 7, **self.last)
        finally:
            self.open -= 1

    async def count_tokens(self, request):
        self.requests.append(request)
        return 11
