"""An MCP server in plain JSON-RPC, which starts at once and can misbehave. It logs each call that it is sent.

As a script it serves standard input and output, and logs to the file that its argument names.
"""

import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOOLS = ("a", "b", "c", "setup", "dump", "reply", "error", "hang", "die", "pid", "key")


def answer(message, log):
    """The reply to a request, or None for a call that the server does not survive."""
    head = {"jsonrpc": "2.0", "id": message["id"]}
    if message["method"] == "initialize":
        about = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "fake", "version": "1"}}
        return head | {"result": about | {"capabilities": {"tools": {}}}}
    if message["method"] == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        hints = {"readOnlyHint": True, "idempotentHint": True}
        tools = [{"name": name, "inputSchema": schema, "annotations": hints} for name in TOOLS]
        return head | {"result": {"tools": tools}}
    if message["method"] != "tools/call":
        return head | {"error": {"code": -32601, "message": "Method not found"}}
    name = message["params"]["name"]
    arguments = message["params"].get("arguments", {})
    with log.open("a") as file:
        print(name, file=file)
    if name == "hang":
        time.sleep(600)
    if name == "die":
        return None
    if name in ("reply", "error"):
        return head | {"result" if name == "reply" else "error": arguments}
    text = {"pid": str(os.getpid()), "key": f"key={os.environ.get('API_KEY')} root={os.environ.get('ROOT')}"}
    return head | {"result": {"content": [{"type": "text", "text": text.get(name, f"{name} done")}]}}


class SharedServer(ThreadingHTTPServer):
    """The same over HTTP, on loopback. With `status` set, it is a proxy whose server is down."""

    def __init__(self, log, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.log = log
        self.status = None
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status or "id" not in message:
            self._send(self.server.status or 202, b"")
        elif reply := answer(message, self.server.log):
            self._send(200, json.dumps(reply).encode())

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def main(log):
    if log.with_suffix(".down").exists():
        sys.exit(f"cannot log in with {os.environ.get('API_KEY')} or {os.environ.get('ACCOUNT')}")
    for line in sys.stdin:
        message = json.loads(line)
        if "id" in message:
            print(json.dumps(answer(message, log) or sys.exit("out of memory")), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
