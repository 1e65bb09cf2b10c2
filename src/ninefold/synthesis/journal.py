"""The cache on disk that lets synthesis resume."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ninefold.core import formats
from ninefold.core.errors import InputError
from ninefold.rl.inference.clients.types import ChatRequest

T = TypeVar("T")
_REPLIES_PER_SAVE = 16


class Journal:
    """A JSONL file of every reply from the model and the search service.

    The rest of synthesis is deterministic, so a rerun replays the replies and then goes on.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._replies: dict[str, Any] = {}
        with path.open("a+b") as file:
            file.seek(0)
            # A kill can leave half a line.
            whole_lines = file.read().rpartition(b"\n")[0]
            file.truncate(len(whole_lines) + 1 if whole_lines else 0)
        for number, line in enumerate(whole_lines.splitlines(), 1):
            try:
                row = json.loads(line)
                formats.SYNTHESIS_JOURNAL.check(row, path, "out")
                self._replies[row["key"]] = row["reply"]
            except (ValueError, LookupError, TypeError):
                raise InputError(f"{path}, line {number}: damaged; delete the line to go on") from None

    def replies(self, source: object, requests: Sequence[T], fetch: Callable[[list[T]], list[Any]]) -> list[Any]:
        """Return the reply to each request. `fetch` is given only those that `source` has not answered before."""
        keys = [_key(source, request) for request in requests]
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in self._replies}
        new_keys = list(new)
        for start in range(0, len(new_keys), _REPLIES_PER_SAVE):
            batch = new_keys[start : start + _REPLIES_PER_SAVE]
            fetched = dict(zip(batch, fetch([new[key] for key in batch]), strict=True))
            with self._path.open("a") as file:
                for key, reply in fetched.items():
                    row = formats.SYNTHESIS_JOURNAL.stamped({"key": key, "reply": reply})
                    file.write(json.dumps(row) + "\n")
            self._replies |= fetched
        return [self._replies[key] for key in keys]


def _key(source: object, request: object) -> str:
    if isinstance(request, ChatRequest):
        # This text is part of the stored format, so it must not follow the names in the class.
        text = (
            f"Ask(system={request.system!r}, turns={request.turns!r}, max_tokens={request.max_tokens!r}, "
            f"temperature={request.temperature!r}, seed={request.seed!r}, choices={request.choices!r})"
        )
    else:
        text = repr(request)
    return hashlib.sha256(f"({source!r}, {text})".encode()).hexdigest()
