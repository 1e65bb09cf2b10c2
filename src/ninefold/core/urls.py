"""Requests to a URL that may hold credentials."""

import base64
import urllib.request
from urllib.parse import unquote, urlsplit


def build_request(url: str, route: str = "", query: str = "", body: bytes | None = None) -> urllib.request.Request:
    """Build an HTTP request, with `route` and `query` added to the URL's own path and query.

    A user and password in the URL are sent as a header, which a redirect drops. `body` is JSON.
    """
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    path = parts.path.rstrip("/") + route if route else parts.path
    full_query = "&".join(filter(None, (parts.query, query)))
    address = parts._replace(netloc=host, path=path, query=full_query)
    headers = {"Content-Type": "application/json"} if body else {}
    request = urllib.request.Request(address.geturl(), body, headers)
    if user:
        name, _, password = user.partition(":")
        credentials = base64.b64encode(unquote(f"{name}:{password}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    return request
