"""A search service in place of a local corpus. It must answer as SearXNG's JSON API does."""

import json
import urllib.parse
import urllib.request
from http.client import HTTPException

from ninefold.core.errors import InputError, ServiceLost, first_line
from ninefold.core.redaction import redacted
from ninefold.core.urls import build_request
from ninefold.data.reading.cells import check_json
from ninefold.envs.general.corpus import PASSAGE_CHARACTERS, Passage

_MAX_RESPONSE_BYTES = 10 << 20


def search(url: str, timeout: float, query: str, count: int) -> list[Passage]:
    """Return the first results' own extracts as passages. No page that they point to is fetched."""
    if not url.startswith(("http://", "https://")):
        raise InputError("search_url: must start with http:// or https://")
    try:
        request = build_request(url, query=urllib.parse.urlencode({"q": query, "format": "json"}))
        with urllib.request.urlopen(request, timeout=timeout) as response:
            results = redacted(json.loads(response.read(_MAX_RESPONSE_BYTES))["results"])
        check_json(results)
        found = [
            Passage(str(result["title"]), result["content"][:PASSAGE_CHARACTERS])
            for result in results
            if result.get("content")
        ]
    except (OSError, HTTPException) as error:
        raise ServiceLost(f"search_url: {url} does not answer: {first_line(error)}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"search_url: no results from {url}: {first_line(error)}") from error
    return found[:count]
