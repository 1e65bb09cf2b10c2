"""Every reply that synthesis has paid for. The rest is deterministic, so a rerun replays them and then goes on."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ninefold.core import formats
from ninefold.core.errors import InputError

T = TypeVar("T")
_BETWEEN_SAVES = 16


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._replies = path, dict[str, Any]()
        with path.open("a+b") as file:
            file.seek(0)
            # A kill can leave half a line.
            whole = file.read().rpartition(b"\n")[0]
            file.truncate(len(whole) + bool(whole))
        for number, line in enumerate(whole.splitlines(), 1):
            try:
                row = json.loads(line)
                if row["format"] > formats.SYNTHESIS_JOURNAL.version:
                    raise InputError(f"out: {path} was written by a newer version of Ninefold")
                self._replies[row["key"]] = row["reply"]
            except (ValueError, LookupError, TypeError):
                raise InputError(f"{path}, line {number}: damaged; delete the line to go on") from None

    def recall(self, source: object, questions: Sequence[T], find: Callable[[list[T]], list[Any]]) -> list[Any]:
        """`find` is given the questions that `source` has not answered before."""
        keys = [hashlib.sha256(repr((source, question)).encode()).hexdigest() for question in questions]
        new = list({k: q for k, q in zip(keys, questions, strict=True) if k not in self._replies}.items())
        for start in range(0, len(new), _BETWEEN_SAVES):
            batch = dict(new[start : start + _BETWEEN_SAVES])
            found = dict(zip(batch, find(list(batch.values())), strict=True))
            with self._path.open("a") as file:
                file.writelines(
                    json.dumps({"format": formats.SYNTHESIS_JOURNAL.version, "key": k, "reply": r}) + "\n"
                    for k, r in found.items()
                )
            self._replies |= found
        return [self._replies[key] for key in keys]
