"""An environment whose tools are an MCP server's, through the official SDK."""

import contextlib
import copy
import functools
import importlib.util
import json
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from ninefold.envs.custom.env import Env
from ninefold.envs.custom.schemas import plain_schema
from ninefold.envs.types import Call, Environment, Snapshot, Tool, ToolError


class McpEnv(Env):
    """`verify` gets a state with `calls`, `reply`, and in `server` what the `inspect` tool says at the end."""

    slow, most_open = True, 16

    def __init__(
        self,
        command: Sequence[str] = (),
        url: str | None = None,
        *,
        inspect: str | None = None,
        hidden: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        timeout: float = 60.0,
    ) -> None:
        """`command` starts a server for each episode; one at `url` is shared. The agent never sees `hidden` tools."""
        if not importlib.util.find_spec("mcp"):
            raise ImportError("it needs the MCP SDK; install it with `pip install '.[mcp]'`")
        if bool(command) == bool(url) or isinstance(command, str):
            raise ValueError("give either `command`, as a list of words, or `url`")
        self._command, self._url, self._environment, self._timeout = command, url, environment, timeout
        self._inspect, self._hidden = inspect, {*hidden, *filter(None, [inspect])}

    def prepare(self, task: dict[str, Any]) -> list[Call]:
        """Calls that set the server up for the task, unseen by the agent."""
        return []

    def open(self, task: dict[str, Any]) -> Environment:
        return _Session(self, self.prepare(task))

    @functools.cached_property
    def _tools(self) -> tuple[Tool, ...]:
        with contextlib.closing(_Connection(self)) as connection:
            offered = connection.tools()
        if missing := self._hidden - {tool.name for tool in offered}:
            raise ValueError(f"the server has no tool named {min(missing)}")
        return tuple(tool for tool in offered if tool.name not in self._hidden)


class _Connection:
    """The SDK is asynchronous, so it runs on a thread of its own."""

    def __init__(self, env: McpEnv) -> None:
        import mcp
        from anyio.from_thread import start_blocking_portal

        with contextlib.ExitStack() as stack:
            server: Any = env._url
            errors: Any = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
            if server is None:
                (program, *words), variables = map(str, env._command), dict(env._environment or {})
                parameters = mcp.StdioServerParameters(command=program, args=words, env=variables)
                server = mcp.stdio_client(parameters, errors)
            self._portal = stack.enter_context(start_blocking_portal())
            client = mcp.Client(server, read_timeout_seconds=env._timeout)
            try:
                self._client = stack.enter_context(self._portal.wrap_async_context_manager(client))
            except Exception as error:
                cause: BaseException = error
                while isinstance(cause, BaseExceptionGroup):
                    cause = cause.exceptions[0]
                name = env._url or " ".join(map(str, env._command))
                errors.seek(0)
                reason = errors.read().strip().rpartition("\n")[2] or cause
                raise ConnectionError(f"the MCP server `{name}` does not answer: {reason}") from error
            self.close = stack.pop_all().close

    def tools(self) -> list[Tool]:
        pages = [self._portal.call(self._client.list_tools)]
        while cursor := pages[-1].next_cursor:
            pages.append(self._portal.call(functools.partial(self._client.list_tools, cursor=cursor)))
        declared = (tool.model_dump(by_alias=True, exclude_none=True) for page in pages for tool in page.tools)
        return [Tool.from_mcp(tool | {"inputSchema": plain_schema(tool["inputSchema"])}) for tool in declared]

    def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        from mcp import MCPError
        from mcp.types import INVALID_PARAMS

        try:
            result = self._portal.call(self._client.call_tool, name, dict(arguments))
            text = "\n".join(getattr(part, "text", f"[{part.type} not shown]") for part in result.content)
            if not result.content and result.structured_content is not None:
                text = json.dumps(result.structured_content, ensure_ascii=False)
            failed = bool(result.is_error)
        except MCPError as error:
            if error.code != INVALID_PARAMS:
                raise
            text, failed = error.message, True
        return {"name": name, "arguments": dict(arguments), "result": text, "failed": failed}


class _Session:
    """MCP has no snapshots. So a snapshot is the calls so far, and a new server is taken through them again."""

    def __init__(self, env: McpEnv, preparation: list[Call]) -> None:
        self.tools = env._tools
        self._env, self._preparation = env, preparation
        self._state: Snapshot = {"calls": [], "reply": "", "server": None}
        self._connection: _Connection | None = None

    def call(self, call: Call) -> str:
        made = self._server().call(call.name, call.arguments)
        self._state["calls"].append(made)
        self._state["server"] = None
        if made["failed"]:
            raise ToolError(made["result"].rstrip("."))
        return str(made["result"])

    def submit(self, reply: str) -> None:
        self._state["reply"] = reply

    def snapshot(self) -> Snapshot:
        if self._env._inspect and self._state["server"] is None:
            self._state["server"] = _succeeded(self._server().call(self._env._inspect, {}))
        return copy.deepcopy(self._state)

    def restore(self, snapshot: Snapshot) -> None:
        self.close()
        self._state = copy.deepcopy(snapshot)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _server(self) -> _Connection:
        if self._connection is None:
            self._connection = server = _Connection(self._env)
            # A shared server has had these calls already.
            past = [] if self._env._url else self._state["calls"]
            for call in self._preparation if past or not self._state["calls"] else ():
                _succeeded(server.call(call.name, call.arguments))
            if changed := [made for made in past if server.call(made["name"], made["arguments"]) != made]:
                raise RuntimeError(f"{changed[0]['name']} gave another result when the paused episode was replayed")
        return self._connection


def _succeeded(made: dict[str, Any]) -> str:
    if made["failed"]:
        raise RuntimeError(f"the server's {made['name']} failed: {made['result']}")
    return str(made["result"])
