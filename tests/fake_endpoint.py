"""An OpenAI-compatible endpoint, and a search service, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeEndpoint(ThreadingHTTPServer):
    """`reply` is given each request. It returns text, a whole message, a status, or the bytes of a body.

    A message may carry its `finish_reason`, and a status may come in a pair with its error's text.
    From request number `down_from` on, counted from 1 in `requests`, the answer is 503. None brings the service back.
    """

    down_from = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests, self.reply = f"http://127.0.0.1:{self.server_port}/v1", [], lambda request: "yes"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that timed out has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.headers["Authorization"]
        self._answer({"path": self.path} | ({"key": key} if key else {}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(request | {"path": self.path, "key": self.headers["Authorization"]})

    def _answer(self, request):
        self.server.requests.append(request)
        down = self.server.down_from is not None and len(self.server.requests) >= self.server.down_from
        reply = 503 if down else self.server.reply(request)
        reply, error = reply if isinstance(reply, tuple) else (reply, "failed")
        message = {"content": reply} if isinstance(reply, str) else reply
        body = {"error": {"message": error}}
        if isinstance(message, dict):
            choice = {"index": 0, "message": message, "finish_reason": message.get("finish_reason", "stop")}
            body = {"choices": [choice]}
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


def reasoning_model(answer, style, thinking="Hm.", thinking_tokens=1000):
    """A `reply` that refuses temperature and seed, and thinks for so many tokens before it gives `answer`'s text."""

    def reply(request):
        for name in ("temperature", "seed"):
            if name in request:
                return 400, f"Unsupported parameter: '{name}' is not supported with this model."
        cut_off = request.get("max_completion_tokens", thinking_tokens + 1) <= thinking_tokens
        text = "" if cut_off else answer(request)
        ending = "" if cut_off else f"</think>\n\n{text}"
        messages = {
            "hidden": {"content": text},
            "own field": {"content": text, "reasoning_content": thinking},
            "tags": {"content": f"<think>{thinking}{ending}"},
            "no opening tag": {"content": f"{thinking}{ending}"},
        }
        return messages[style] | {"finish_reason": "length" if cut_off else "stop"}

    return reply
