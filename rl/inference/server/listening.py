"""Running the app under uvicorn."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

_SECONDS_TO_FINISH = 2


@contextlib.contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve `app` on a bound socket, from a thread of its own, until the block ends. Gives that thread.

    Signals stay with the caller.
    """
    config = uvicorn.Config(
        app,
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
    listener.listen(config.backlog)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
