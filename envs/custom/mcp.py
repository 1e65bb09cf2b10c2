"""An environment whose tools are an MCP server's."""

import contextlib
import copy
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from ninefold.core.errors import ServiceLost
from ninefold.core.user_code.calls import call_user
from ninefold.envs.custom.mcp_client import CallResult, Connection, McpServer, NotDelivered
from ninefold.envs.env import Env
from ninefold.envs.types import Call, Environment, Snapshot, Tool, ToolError


class McpEnv(Env):
    """An `Env` whose tools are an MCP server's.

    `verify` gets a state with `calls`, `reply`, and in `server` what the `inspect` tool says at the end.
    """

    slow = True
    most_open = 16

    def __init__(
        self,
        command: Sequence[str] = (),
        url: str | None = None,
        *,
        inspect: str | None = None,
        hidden: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        timeout: float = 60.0,
        replay_safe: bool = False,
    ) -> None:
        """`command` starts a server for each episode; one at `url` is shared. The agent never sees `hidden` tools.

        `replay_safe` says that an episode's calls may be made again, and give the same results. Only then can it pause.
        """
        if not importlib.util.find_spec("mcp"):
            raise ImportError("it needs the MCP SDK; install it with `pip install '.[mcp]'`")
        if bool(command) == bool(url) or isinstance(command, str):
            raise ValueError("give either `command`, as a list of words, or `url`")
        if not isinstance(replay_safe, bool):
            raise TypeError("`replay_safe` must be true or false")
        variables = {name: str(value) for name, value in (environment or {}).items()}
        self._mcp_server = McpServer([str(word) for word in command], url or None, variables, timeout)
        self._inspect = inspect
        self._hidden = set(hidden)
        if inspect:
            self._hidden.add(inspect)
        self.can_pause = self.can_pause and replay_safe

    @property
    def server_command(self) -> Sequence[str]:
        """The words that start its server, whose code is part of a stage's fingerprint."""
        return self._mcp_server.command

    def prepare(self, task: dict[str, Any]) -> list[Call]:
        """Return the calls that set the server up for the task, unseen by the agent."""
        return []

    def open(self, task: dict[str, Any]) -> Environment:
        return _McpSession(self, call_user("prepare()", lambda: list(self.prepare(task))))

    @functools.cached_property
    def _tools(self) -> tuple[Tool, ...]:
        with contextlib.closing(Connection(self._mcp_server)) as connection:
            offered = connection.tools()
        missing = self._hidden - {tool.name for tool in offered}
        if missing:
            raise ValueError(f"the server has no tool named {min(missing)}")
        return tuple(tool for tool in offered if tool.name not in self._hidden)


class _McpSession(Environment):
    """One episode. MCP has no snapshots, so a snapshot is the calls so far, which a new server is sent again.

    A call that raises `ServiceLost` may be made again. If the first attempt may have reached the server, the session
    is over, and every later attempt raises the same error without sending anything.
    """

    def __init__(self, env: McpEnv, preparation: list[Call]) -> None:
        self.tools = env._tools
        self._env = env
        self._preparation = preparation
        self._state: Snapshot = {"calls": [], "reply": "", "server": None}
        self._connection: Connection | None = None
        self._prepared = False
        self._failure: Exception | None = None

    def call(self, call: Call) -> str:
        outcome, shown = self._send(call)
        self._state["calls"].append(outcome)
        self._state["server"] = None
        if outcome["failed"]:
            raise ToolError(outcome["result"].rstrip("."))
        return shown

    def submit(self, reply: str) -> None:
        self._state["reply"] = reply

    def snapshot(self) -> Snapshot:
        # A failed episode is not verified, and its server is gone.
        failed = self._failure is not None and not isinstance(self._failure, ServiceLost)
        if self._env._inspect and self._state["server"] is None and not failed:
            self._state["server"] = _result_of(self._send(Call(self._env._inspect)).outcome)
        return copy.deepcopy(self._state)

    def restore(self, snapshot: Snapshot) -> None:
        self.close()
        self._state = copy.deepcopy(snapshot)
        self._prepared = bool(self._env._mcp_server.url and self._state["calls"])

    def close(self) -> None:
        connection = self._connection
        self._connection = None
        if not self._env._mcp_server.url:
            self._prepared = False
        if connection:
            connection.close()

    def _send(self, call: Call) -> CallResult:
        if self._failure:
            raise self._failure
        if self._connection is None:
            self._connection = Connection(self._env._mcp_server)
        try:
            if not self._prepared:
                self._prepare(self._connection)
            return self._connection.call(call)
        except NotDelivered:
            self.close()
            raise
        except BaseException as error:
            # What is no Exception, such as a time limit's signal, is for the caller alone.
            self._failure = error if isinstance(error, Exception) else RuntimeError(f"{call.name} was interrupted")
            raise

    def _prepare(self, connection: Connection) -> None:
        """Bring a new server to where the episode stands."""
        past = self._state["calls"]
        if past and not self._env.can_pause:
            raise ServiceLost("the paused episode's MCP server is gone, and its calls are not `replay_safe`")
        for call in self._preparation:
            try:
                _result_of(connection.call(call).outcome)
            except (NotDelivered, TimeoutError, ConnectionError) as error:
                # The agent has had no part in this, and the calls before this one must not be made again.
                raise ServiceLost(f"while it was being prepared, {error}") from None
        for outcome in past:
            if connection.call(Call(outcome["name"], outcome["arguments"])).outcome != outcome:
                raise RuntimeError(f"{outcome['name']} gave another result when the paused episode was replayed")
        self._prepared = True


def _result_of(outcome: dict[str, Any]) -> str:
    """Return the result of a call that the agent did not make, and which therefore must not fail."""
    if outcome["failed"]:
        raise RuntimeError(f"the server's {outcome['name']} failed: {outcome['result']}")
    return str(outcome["result"])
