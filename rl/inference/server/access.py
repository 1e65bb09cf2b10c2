"""Who may ask, and how much they may send."""

import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect

from ninefold.rl.inference.server.types import Backend, RequestError

FindBackend = Callable[[Request], Backend]
"""Returns the backend that answers a request, or raises RequestError to turn the request away."""


def with_key(backend: Backend, key: str) -> FindBackend:
    """Admit only the requests that carry `key`."""

    def find(request: Request) -> Backend:
        # Starlette decodes headers as Latin-1.
        if not any(hmac.compare_digest(given.encode("latin-1"), key.encode()) for given in given_keys(request)):
            raise RequestError("the API key is missing or wrong", 401, "invalid_api_key")
        return backend

    return find


def local_only(backend: Backend) -> FindBackend:
    """Admit programs on this machine, but no web page, which a browser here could send to a loopback port."""

    def find(request: Request) -> Backend:
        # A page that points its own name at 127.0.0.1 still sends that name as the host.
        if "origin" in request.headers or not is_loopback(_host_name(request)):
            raise RequestError("without an API key, this server answers only at localhost, and to no web page", 403)
        return backend

    return find


def given_keys(request: Request) -> list[str]:
    """Return the API keys that a request carries, in OpenAI's header or in Anthropic's."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    keys = [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return [key for key in keys if key]


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Return a JSON request's body. No more than `max_bytes` is ever held, whatever length it declares."""
    media_type = request.headers.get("content-type", "").partition(";")[0]
    # A web page can send a form or plain text without the browser asking first, but not this.
    if media_type.strip().lower() != "application/json":
        raise RequestError("the Content-Type must be application/json", 415)
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("the request's body must not be compressed", 415)
    too_large = RequestError(f"the request's body is over the limit of {max_bytes} bytes", 413, "request_too_large")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            if len(body) + len(chunk) > max_bytes:
                raise too_large
            body += chunk
    except ClientDisconnect:
        raise RequestError("the request's body ended early") from None
    return bytes(body)


def _host_name(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""
