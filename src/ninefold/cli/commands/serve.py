"""`ninefold serve`: answer OpenAI's and Anthropic's APIs from a model."""

import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ninefold.cli.launch import exit_with_message, launch
from ninefold.core.errors import InputError, first_line
from ninefold.core.redaction import register_variable
from ninefold.core.settings import check_bounds, setting
from ninefold.rl.inference.server import access
from ninefold.rl.inference.server.app import MAX_REQUEST_BYTES, create_app
from ninefold.rl.inference.server.listening import MAX_CONNECTIONS, serving
from ninefold.rl.inference.server.loading import ServedModelConfig
from ninefold.rl.inference.server.served_model import ServedModel

_log = logging.getLogger(__name__)


@dataclass
class ServeConfig(ServedModelConfig):
    """The keys of `ninefold serve`."""

    host: str = "127.0.0.1"
    """The address to listen at. Any but a loopback address needs an API key."""
    port: int = setting(8000, at_least=0, at_most=65535)
    """The port to listen at. With 0, any free one."""
    key_variable: str = "NINEFOLD_API_KEY"
    """The environment variable that holds the API key. If it is set, every request must carry the key."""
    max_request_megabytes: float = setting(MAX_REQUEST_BYTES / 2**20, above=0)
    """The size of the largest request."""
    max_connections: int = setting(MAX_CONNECTIONS, at_least=1)
    """How many connections may be open. Any further one is closed at once."""


def main(words: list[str]) -> None:
    """Run the command."""
    launch("plain", ServeConfig, _serve, words)


def _serve(config: ServeConfig) -> None:
    check_bounds(config)
    key = _read_key(config.key_variable)
    # The port is taken first, so that a busy one is known before a slow load.
    with _listen(config, has_key=bool(key)) as listener, contextlib.closing(ServedModel(config)) as model:
        admit = access.with_key(model, key) if key else access.local_only(model)
        app = create_app(admit, int(config.max_request_megabytes * 2**20))
        # The model closes before the connections do, so that each open request is told why it ends.
        with serving(app, listener, config.max_connections) as thread, contextlib.closing(model), _until_signal():
            _log.info("%s", model.describe())
            _log.info("Listening at %s%s", _url(listener), f", with the key in {config.key_variable}" if key else "")
            while thread.is_alive():
                time.sleep(1)
            exit_with_message("the HTTP server has failed", status=1)


@contextlib.contextmanager
def _until_signal() -> Iterator[None]:
    """End the block, with no error, at Ctrl-C or SIGTERM."""
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        _log.info("Stopping.")
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _read_key(variable: str) -> str:
    register_variable(variable)
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("key_variable: the key must be printable ASCII, to go in a header")
    return key


def _listen(config: ServeConfig, has_key: bool) -> socket.socket:
    try:
        # IPv4 sorts first, since that is what `localhost` means to most clients.
        family, _, _, _, address = min(socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise InputError(f"host: {config.host!r} is not an address: {first_line(error)}") from None
    if not has_key and not access.is_loopback(str(address[0])):
        raise InputError(
            f"host: {config.host} is open to other machines, so it needs an API key; "
            f"put one in the environment variable {config.key_variable}"
        )
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else first_line(error)
        raise InputError(f"port: cannot listen at port {config.port} of {config.host}: {reason}") from None


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
