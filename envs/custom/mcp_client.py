"""A connection to an MCP server, through the official SDK, which tells a failed call from a lost server."""

import contextlib
import functools
import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ninefold.core.errors import ServiceLost, first_line
from ninefold.core.redaction import HIDDEN, redacted
from ninefold.data.pictures.text import Illustrated
from ninefold.envs.custom.mcp_results import result_text
from ninefold.envs.types import Call, Tool

_START_SECONDS = 60.0
_URL_CREDENTIAL = re.compile(r"://(?:[^\s/?#:]*:)?([^\s/?#]+)@|[?&][\w.-]+=([^\s&#]+)")
# Shorter values may be in a text by chance. A result is the task's data, so it is changed more warily than an error.
_SHORTEST_IN_AN_ERROR = 4
_SHORTEST_IN_A_RESULT = 12


class NotDelivered(ServiceLost):
    """The call surely did not reach the server, so it can be made again."""


@dataclass(frozen=True, repr=False)
class McpServer:
    """How to start a server, or where to reach one."""

    command: Sequence[str]
    url: str | None
    environment: Mapping[str, str]
    timeout: float

    @property
    def name(self) -> str:
        """The program or the host alone, since arguments and paths may hold a key."""
        where = urlsplit(self.url).netloc.rpartition("@")[2] if self.url else Path(self.command[0]).name
        return f"the MCP server `{where}`"

    def without_secrets(self, text: str, *, error: bool) -> str:
        """Hide the secrets in the server's own text, which may quote what it was given."""
        for secret in self._secrets_in_errors if error else self._secrets_in_results:
            text = text.replace(secret, HIDDEN)
        return text

    @functools.cached_property
    def _secrets_in_errors(self) -> list[str]:
        """Each variable that is not evidently a setting, and each credential in a URL or in the command."""
        shown = _as_logged({"environment": self.environment})["environment"]
        return self._secrets(shown, _SHORTEST_IN_AN_ERROR)

    @functools.cached_property
    def _secrets_in_results(self) -> list[str]:
        """Of the variables, only those that are named as secrets."""
        shown = _as_logged(self.environment)
        return self._secrets(shown, _SHORTEST_IN_A_RESULT)

    def _secrets(self, shown: Mapping[str, str], shortest: int) -> list[str]:
        """Return the secrets of `shortest` characters or more. `shown` is the environment as a log would show it."""
        found = {value for name, value in self.environment.items() if shown.get(name) != value}
        words = [part for word in self.command for part in word.split("=", 1)]
        for option, value in itertools.pairwise(words):
            if option.startswith("--") and _as_logged({option: value})[option] != value:
                found.add(value)
        for text in (self.url or "", *self.command, *self.environment.values()):
            for match in _URL_CREDENTIAL.finditer(text):
                credential = match[1] or match[2]
                # A query also has settings, which a result may rightly hold.
                if match[1] or credential not in _as_logged(text):
                    found |= {credential, unquote(credential)}
        # The longest first, since one may hold another.
        return sorted((secret for secret in found if len(secret) >= shortest), key=lambda s: (-len(s), s))


def _as_logged(value: Any) -> Any:
    """Return a value with its secrets hidden, as they would be under an entry of the config's `envs`."""
    return redacted({"envs": {"mcp": value}})["envs"]["mcp"]


class CallResult(NamedTuple):
    """What came of one call."""

    outcome: dict[str, Any]
    """The call with its result in text alone, as an episode's state keeps it."""
    shown: str
    """The result with its pictures."""


class Connection:
    """A connection to one server, with a thread for the SDK, which is asynchronous.

    Raises ServiceLost if the server cannot be started or reached.
    """

    def __init__(self, server: McpServer) -> None:
        import mcp
        from anyio.from_thread import start_blocking_portal
        from mcp.client.streamable_http import streamable_http_client

        self._server = server
        with contextlib.ExitStack() as stack:
            self._log: Any = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
            if server.url:
                transport: Any = streamable_http_client(server.url, keep_open_on_network_error=True)
            else:
                program, *words = server.command
                parameters = mcp.StdioServerParameters(command=program, args=words, env=dict(server.environment))
                transport = mcp.stdio_client(parameters, self._log)
            self._portal = stack.enter_context(start_blocking_portal())
            client = mcp.Client(transport, read_timeout_seconds=max(server.timeout, _START_SECONDS))
            with self._errors_as_outage():
                self._client = stack.enter_context(self._portal.wrap_async_context_manager(client))
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Stop the server, whatever it is doing."""
        # A broken connection raises its error once more.
        with contextlib.suppress(Exception):
            self._stack.close()

    def tools(self) -> list[Tool]:
        """List the server's tools."""
        with self._errors_as_outage():
            pages = [self._portal.call(self._client.list_tools)]
            while pages[-1].next_cursor:
                next_page = functools.partial(self._client.list_tools, cursor=pages[-1].next_cursor)
                pages.append(self._portal.call(next_page))
        declared = (tool.model_dump(by_alias=True, exclude_none=True) for page in pages for tool in page.tools)
        return [Tool.from_mcp(tool) for tool in declared]

    def call(self, call: Call) -> CallResult:
        """Make a call. Return it with its `result`, and whether the server says that it `failed`.

        Raises TimeoutError or ConnectionError if the call hung or killed the server, and ServiceLost only if a new
        connection fails too, or the call was not delivered.
        """
        from mcp import MCPError

        try:
            result = self._portal.call(self._client.call_tool, call.name, dict(call.arguments), self._server.timeout)
            fields = result.model_dump(mode="json", by_alias=True, exclude_none=True)
            shown = result_text(fields, pictures=True)
            text = result_text(fields) if isinstance(shown, Illustrated) else shown
            failed = bool(result.is_error)
        except MCPError as error:
            self._raise_unless_answered(call, error)
            text = shown = error.message
            failed = True
        except Exception as error:
            raise RuntimeError(f"{call.name} gave a result that MCP does not allow: {self._describe(error)}") from None
        text = self._server.without_secrets(text, error=failed)
        if isinstance(shown, Illustrated) and not failed:
            shown = Illustrated(self._server.without_secrets(shown, error=False), shown.pictures, fallback=text)
        else:
            shown = text
        outcome = {"name": call.name, "arguments": dict(call.arguments), "result": text, "failed": failed}
        return CallResult(outcome, shown)

    def _raise_unless_answered(self, call: Call, error: Any) -> None:
        import httpx2
        from mcp import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError
        from mcp.types import INVALID_PARAMS

        server = self._server
        if isinstance(error, RequestTimeoutError):
            raise TimeoutError(f"{server.name} took over {server.timeout:g} seconds on {call.name}") from None
        unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        if unsent or isinstance(error, SessionNotFoundError):
            raise NotDelivered(f"{server.name} does not answer: {self._describe(error)}") from None
        died = isinstance(error, ConnectionClosedError)
        # A proxy's 502 or 503 comes as a JSON-RPC error too. A new connection shows whether a server is there.
        if died or (server.url and error.code != INVALID_PARAMS):
            Connection(server).close()
        if died:
            raise ConnectionError(f"{server.name} died on {call.name}: {self._last_logged(error)}") from None

    @contextlib.contextmanager
    def _errors_as_outage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # With no cause, since the SDK's errors may quote the URL.
            raise ServiceLost(f"{self._server.name} does not answer: {self._last_logged(error)}") from None

    def _last_logged(self, error: BaseException) -> str:
        """The last line that the server logged, or else the error."""
        self._log.seek(0)
        logged = self._server.without_secrets(self._log.read(), error=True)
        return str(redacted(logged.strip().rpartition("\n")[2])) or self._describe(error)

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return str(redacted(self._server.without_secrets(first_line(error), error=True)))
