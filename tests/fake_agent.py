"""A small outside agent, in the standard library alone, so that it runs in a jail as it does in a test's thread."""

import http.client
import json
import subprocess
import sys
from urllib.parse import urlsplit

BASH = {"name": "bash", "description": "Run it.", "parameters": {"properties": {"command": {"type": "string"}}}}


class Refused(Exception):
    pass


class Client:
    def __init__(self, base_url, key="none"):
        self.url = urlsplit(base_url)
        self.key = key

    def choice(self, messages, tools=(BASH,), **options):
        body = {"model": "any", "messages": messages, **options}
        if tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in tools]
        headers = {"content-type": "application/json", "authorization": f"Bearer {self.key}"}
        connection = http.client.HTTPConnection(self.url.netloc)
        try:
            connection.request("POST", f"{self.url.path}/chat/completions", json.dumps(body), headers)
            response = connection.getresponse()
            answer = json.load(response)
        finally:
            connection.close()
        if response.status != 200:
            raise Refused(response.status, answer["error"]["message"])
        return answer["choices"][0]

    def ask(self, messages, tools=(BASH,), **options):
        return self.choice(messages, tools, **options)["message"]


def opening(task):
    return [{"role": "system", "content": "Work."}, {"role": "user", "content": task}]


def results(reply, run=lambda command: "ok"):
    return [
        {
            "role": "tool",
            "tool_call_id": call["id"],
            "content": run(json.loads(call["function"]["arguments"])["command"]),
        }
        for call in reply.get("tool_calls") or ()
    ]


def bash(command):
    return subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def main(base_url, task):
    client = Client(base_url)
    messages = opening(task)
    while True:
        reply = client.ask(messages)
        if not reply.get("tool_calls"):
            return
        messages += [reply, *results(reply, bash)]


if __name__ == "__main__":
    main(*sys.argv[1:])
