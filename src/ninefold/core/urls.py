"""Requests to a URL that may hold credentials."""

import base64
import urllib.request
from urllib.parse import unquote, urlsplit


def request_to(url: str, route: str = "", query: str = "", body: bytes | None = None) -> urllib.request.Request:
    """`route` and `query` are added to the URL's own. A user and password go in a header, which redirects drop."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    path = parts.path.rstrip("/") + route if route else parts.path
    address = parts._replace(netloc=host, path=path, query="&".join(filter(None, (parts.query, query))))
    request = urllib.request.Request(address.geturl(), body, {"Content-Type": "application/json"} if body else {})
    if user:
        name, _, password = user.partition(":")
        credentials = base64.b64encode(unquote(f"{name}:{password}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    return request
