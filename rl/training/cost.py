"""What a stage cost in the policy's own tokens. Baselines are matched to the recipe by it."""

import json
from pathlib import Path
from typing import NamedTuple

from ninefold.core import formats
from ninefold.rl.training.tracking import METRICS

_FILE = "cost.json"


class Cost(NamedTuple):
    sampled: int = 0
    trained: int = 0

    @classmethod
    def of_steps(cls, stage: Path) -> "Cost":
        steps = list(map(json.loads, (stage / METRICS).read_text().splitlines()))
        return cls(*(sum(step.get(f"{kind}_tokens", 0) for step in steps) for kind in cls._fields))

    @classmethod
    def load(cls, stage: Path) -> "Cost":
        """A stage that only measures a model costs nothing."""
        saved = json.loads((stage / _FILE).read_text()) if (stage / _FILE).exists() else {}
        return cls(*(saved.get(kind, 0) for kind in cls._fields))

    def save(self, stage: Path) -> None:
        (stage / _FILE).write_text(json.dumps({"format": formats.COST.version, **self._asdict()}))
