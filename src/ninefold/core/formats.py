"""The version of every format that Ninefold stores.

What a release stored must open in every later one. So a change that older code would misread raises its format's
version, and comes with a migration. `pipeline/cache/migration.py` has those for the first release's run folders.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ninefold.core.errors import InputError


class StoredFormat(NamedTuple):
    """One kind of JSON record, which carries its version under the key `format`."""

    version: int

    def stamped(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return the record with this format's version first in it."""
        return {"format": self.version, **record}

    def check(self, record: Mapping[str, Any], path: object, key: str = "run_dir") -> None:
        """Refuse a record that a newer Ninefold wrote. `key` is the setting that led to `path`."""
        if record["format"] > self.version:
            raise InputError(f"{key}: {path} was written by a newer version of Ninefold")


# At the top of a run folder.
RESULTS = StoredFormat(1)
METRICS = StoredFormat(1)
LAST_RUN = StoredFormat(2)
DIGESTS = StoredFormat(1)
FIRST_PRECISION = StoredFormat(1)

# In a stage's folder.
STAGE = StoredFormat(1)
FINGERPRINT = StoredFormat(1)
CHECKPOINT = StoredFormat(1)
TRAJECTORY = StoredFormat(1)
ROLLOUT_LOG = StoredFormat(1)
BUDGETS = StoredFormat(1)
COST = StoredFormat(1)
EVALUATION = StoredFormat(1)
EXPORT = StoredFormat(1)

# Written by `ninefold synthesize`.
SYNTHESIZED_TASK = StoredFormat(1)
CONCEPT_GRAPH = StoredFormat(1)
SYNTHESIS_JOURNAL = StoredFormat(1)
