"""An OpenAI-compatible endpoint, and a search service, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeEndpoint(ThreadingHTTPServer):
    """`reply` is given each request. It returns text, a whole message, a status, or the bytes of a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests, self.reply = f"http://127.0.0.1:{self.server_port}/v1", [], lambda request: "yes"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that timed out has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer({"path": self.path})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(request | {"path": self.path, "key": self.headers["Authorization"]})

    def _answer(self, request):
        self.server.requests.append(request)
        reply = self.server.reply(request)
        message = {"content": reply} if isinstance(reply, str) else reply
        body = {"choices": [{"index": 0, "message": message}]} if isinstance(message, dict) else {"error": "failed"}
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass
