"""A loopback server that follows AgentENV's published API. Each of its machines is a bubblewrap sandbox."""

import base64
import email
import gzip
import json
import re
import struct
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.bubblewrap import BubblewrapSandbox

KEY = "e2b_000000"
TEMPLATE = "python"
FATAL = "take-the-machine-down"
"""A command with this in it kills its machine."""
MACHINE_LIMITS = SandboxLimits(
    seconds=120, memory_bytes=4 << 30, processes=256, disk_bytes=128 << 20, output_bytes=64 << 20
)


class FakeAgentEnv(ThreadingHTTPServer):
    """The server and its control plane. Set `forks_to_fail` or `requests_to_refuse` to inject faults."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.machines = {}
        self.snapshots = {}
        self.created = []
        self.forks_to_fail = 0
        self.requests_to_refuse = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, machine):
        id = uuid.uuid4().hex
        self.machines[id] = machine
        return self.describe(id)

    def describe(self, id):
        versions = {"templateID": TEMPLATE, "clientID": "node", "envdVersion": "0.5.0"}
        return {"sandboxID": id, "envdAccessToken": f"token-{id}", **versions}

    def control(self, method, path, body):
        if self.requests_to_refuse:
            self.requests_to_refuse -= 1
            return 500, "try again"
        if (method, path) == ("POST", "/sandboxes"):
            self.created.append(body)
            template = body["templateID"]
            source = BubblewrapSandbox(MACHINE_LIMITS) if template == TEMPLATE else self.snapshots.get(template)
            return (201, self.add(source.fork())) if source else (400, "no such template")
        if method == "DELETE" and path.startswith("/templates/"):
            return (204, None) if self.snapshots.pop(path.split("/")[2], None) else (404, "no such template")
        route = re.fullmatch(r"/sandboxes/(\w+)/?(\w*)", path)
        machine = self.machines.get(route[1]) if route else None
        if machine is None:
            return 404, "not found"
        if machine.paused and route[2] in ("pause", "fork", "snapshots"):
            return 409, "it is paused"
        match method, route[2]:
            case "DELETE", "":
                del self.machines[route[1]]
            case "POST", "pause":
                machine.pause()
            case "POST", "connect":
                status = 201 if machine.paused else 200
                machine.resume()
                return status, self.describe(route[1])
            case "POST", "fork":
                failed = self.forks_to_fail > 0
                self.forks_to_fail -= 1
                error = {"error": {"code": 500, "message": "the node is full"}}
                return 201, [error if failed else {"sandbox": self.add(machine.fork())}]
            case "POST", "snapshots":
                id = uuid.uuid4().hex
                self.snapshots[id] = machine.fork()
                return 201, {"snapshotID": id, "names": []}
            case "POST", "timeout":
                pass
            case _:
                return 404, "not found"
        return 204, None


class Handler(BaseHTTPRequestHandler):
    """Passes a request to the control plane, or to the machine that its header names."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.body()
        url = urlsplit(self.path)
        id = self.headers["e2b-sandbox-id"]
        if id is None:
            if self.headers["X-API-Key"] != KEY:
                return self.reply(401, "wrong key")
            return self.reply(*self.server.control(self.command, url.path, json.loads(body or "{}")))
        machine = self.server.machines.get(id)
        if machine is None or machine.paused:
            return self.reply(404 if machine is None else 410, "it is not running")
        if self.headers["X-Access-Token"] != f"token-{id}" or self.headers["e2b-sandbox-port"] != "49983":
            return self.reply(401, "wrong token")
        if url.path == "/files":
            (path,) = parse_qs(url.query)["path"]
            form = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body
            (part,) = email.message_from_bytes(form).get_payload()
            machine.write({path.removeprefix("/app/"): part.get_payload(decode=True)})
            return self.reply(200, [{"name": path.rpartition("/")[2], "path": path, "type": "file"}])
        if url.path != "/process.Process/Start":
            return self.reply(404, "not found")
        request = json.loads(gzip.decompress(body[5:]) if body[0] & 1 else body[5:])
        command = request["process"]["args"][-1]
        if FATAL in command:
            del self.server.machines[id]
            return self.reply(502, "the machine is gone")
        result = machine.exec(command)
        output = {"stdout": base64.b64encode(result.output.encode()).decode()}
        events = [{"start": {"pid": 7}}, {"data": output}, {"end": {"exitCode": result.status, "exited": True}}]
        frames = [*((0, json.dumps({"event": event}).encode()) for event in events), (2, b"{}")]
        stream = b"".join(struct.pack(">BI", flag, len(payload)) + payload for flag, payload in frames)
        return self.send(200, stream, "application/connect+json")

    do_GET = do_POST = do_DELETE = respond

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def reply(self, status, value):
        value = {"code": status, "message": value} if status >= 400 else value
        self.send(status, b"" if value is None else json.dumps(value).encode(), "application/json")

    def send(self, status, content, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
