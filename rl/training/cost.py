"""What a stage cost in the policy's own tokens. Baselines are matched to the recipe by it."""

import json
from pathlib import Path
from typing import NamedTuple

from ninefold.core import formats
from ninefold.rl.training.tracking import read_steps

_FILE = "cost.json"


class Cost(NamedTuple):
    """The tokens that a stage sampled, and those that it trained on."""

    sampled: int = 0
    trained: int = 0

    @classmethod
    def of_steps(cls, stage: Path) -> "Cost":
        """Add up a training stage's logged steps."""
        steps = read_steps(stage)
        sampled = sum(step.get("sampled_tokens", 0) for step in steps)
        trained = sum(step.get("trained_tokens", 0) for step in steps)
        return cls(sampled, trained)

    @classmethod
    def load(cls, stage: Path) -> "Cost":
        """Read a finished stage's cost. One that only measures a model has none."""
        if not (stage / _FILE).exists():
            return cls()
        saved = json.loads((stage / _FILE).read_text())
        return cls(saved.get("sampled", 0), saved.get("trained", 0))

    def save(self, stage: Path) -> None:
        (stage / _FILE).write_text(json.dumps(formats.COST.stamped(self._asdict())))
