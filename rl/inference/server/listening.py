"""Running the app under uvicorn."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 800
"""It leaves some of the 1,024 file descriptors that a process usually has."""
_SECONDS_TO_FINISH = 2


@contextlib.contextmanager
def serving(
    app: FastAPI, listener: socket.socket, max_connections: int = MAX_CONNECTIONS
) -> Iterator[threading.Thread]:
    """Serve `app` on a bound socket, from a thread of its own, until the block ends. Gives that thread.

    Signals stay with the caller.
    """

    class LimitedProtocol(H11Protocol):
        """uvicorn's own limit counts only when a request comes, so idle connections could use up the descriptors."""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if len(self.connections) > max_connections:
                transport.abort()

    config = uvicorn.Config(
        app,
        http=LimitedProtocol,
        backlog=max_connections,
        # A request's line could hold a secret or a terminal escape, so none is logged.
        access_log=False,
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        # Longer than clients keep an idle connection, so that none sends a request just as it closes.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    server = uvicorn.Server(config)
    if listener.family != socket.AF_UNIX:
        # Connections inherit this. Without it, a small write waits for the last to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.listen(config.backlog)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
