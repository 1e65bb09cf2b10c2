"""The little of the Hugging Face hub's HTTP API that an upload of small files uses, on loopback."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_0123456789abcdef"
_COMMIT = "1" * 40


class FakeHub(ThreadingHTTPServer):
    """It has one repository, whose `private` is None until it is made. Its user is `ada`, of `lab`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.role = "write"
        self.private = None
        self.files = {}
        self.refuses_commits = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._send(401, {"error": "Invalid credentials"})
        elif path == "/api/whoami-v2":
            self._send(200, {"name": "ada", "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": hub.role}}})
        elif hub.private is None:
            self._send(404, {}, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            content = hub.files[path.rpartition("/")[2]]
            self._send(200, content, {"X-Repo-Commit": _COMMIT, "ETag": hashlib.sha256(content).hexdigest()})
        else:
            self._send(200, {"id": "ada/m", "private": hub.private, "siblings": [{"rfilename": n} for n in hub.files]})

    do_HEAD = do_GET

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            request = json.loads(body)
            status = 200 if hub.private is None else 409
            if hub.private is None:
                hub.private = request["visibility"] == "private"
            self._send(status, {"url": f"{hub.url}/{request['organization']}/{request['name']}"})
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self._send(200, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        elif "/commit/" not in self.path:
            self._send(200, {})
        elif hub.refuses_commits:
            self._send(403, {"error": "Over quota"})
        else:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self._send(200, {"commitUrl": f"{hub.url}/ada/m/commit/{_COMMIT}", "commitOid": _COMMIT})

    def _send(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        """Tests need no log of requests."""
