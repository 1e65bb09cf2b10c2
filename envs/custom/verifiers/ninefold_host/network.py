"""Keeps the host from contacting anything but this machine and the model hub.

By default the library's judges, sandboxes and tunnels are its makers' services. This stops such accidents in Python's
own sockets. It is no sandbox: it does not reach compiled code, or the programs that an environment starts.
"""

import contextlib
import ipaddress
import os
import socket
import sys
from typing import Any
from urllib.parse import urlsplit

from .errors import refuse

_HUB_DOMAINS = (".huggingface.co", ".hf.co")
_hub_addresses: set[str] = set()


def confine(key: str) -> None:
    """From now on, refuse other look-ups and connections. `key` is the environment's place in the config."""
    look_up = socket.getaddrinfo

    def getaddrinfo(host: Any, *arguments: Any, **options: Any) -> Any:
        found = look_up(host, *arguments, **options)
        if _is_hub(_name(host)):
            _hub_addresses.update(str(address[0]) for *_, address in found)
        return found

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = _name(arguments[0])
        elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
            host = _name(arguments[1][0])
        else:
            return
        if not (_is_local(host) or _is_hub(host) or host in _hub_addresses):
            raise ConnectionRefusedError(refuse(f"it tried to reach {host}; to allow that, set {key}.network=true"))

    socket.getaddrinfo = getaddrinfo
    sys.addaudithook(check)


def _name(host: Any) -> str:
    return (host.decode() if isinstance(host, bytes) else str(host or "")).lower()


def _is_local(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host in ("", "localhost", socket.gethostname().lower())


def _is_hub(host: str) -> bool:
    return f".{host}".endswith(_HUB_DOMAINS) or host == urlsplit(os.environ.get("HF_ENDPOINT", "")).hostname
