"""What the stage cache has for each stage of a graph, as `ninefold check` prints it."""

import enum
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ninefold.pipeline.graph import StageGraph

_REASONS_SHOWN = 4
_WIDTH = 110


class State(enum.StrEnum):
    """What a run would do about one stage."""

    CACHED = "cached"
    COPY = "to copy"
    """It is finished in the run that `reuse` names."""
    RESUME = "to resume"
    EXTEND = "to extend"
    """It goes on from a finished version with fewer steps."""
    RUN = "to run"
    """It was never begun, or it waits for an input. If that comes out as before, it is cached after all."""
    REDO = "to redo"
    """The run folder has it, but with other settings or damaged."""


class StageForecast(NamedTuple):
    """One stage's state."""

    state: State
    reasons: Sequence[str] = ()
    """Why it is redone."""

    @property
    def is_built(self) -> bool:
        return self.state not in (State.CACHED, State.COPY)


@dataclass(frozen=True)
class Forecast:
    """The state of every stage in a graph."""

    graph: StageGraph
    stages: Mapping[str, StageForecast]

    @property
    def missing(self) -> dict[str, bool]:
        """The stages that the run folder lacks, each with whether it must be built rather than copied."""
        return {name: own.is_built for name, own in self.stages.items() if own.state is not State.CACHED}

    def __str__(self) -> str:
        total = len(self.stages)
        lines = [f"stages: {total - len(self.missing)} of {total} cached"]
        name_width = max(map(len, self.stages))
        for stage in self.graph:
            own = self.stages[stage.name]
            start = f"  {stage.name:{name_width}}  {own.state:9}  "
            notes = [f"<- {', '.join(each.name for each in stage.inputs)}" if stage.inputs else ""]
            if own.reasons:
                notes.append(f"because {listed(own.reasons)}")
            wrapped = [line for note in notes for line in _wrap(note, _WIDTH - len(start))]
            lines.append((start + f"\n{' ' * len(start)}".join(wrapped)).rstrip())
        return "\n".join(lines)


def listed(reasons: Sequence[str]) -> str:
    """Join the first few reasons, and count the rest."""
    hidden = len(reasons) - _REASONS_SHOWN
    more = f"; and {hidden} more" if hidden > 0 else ""
    return "; ".join(reasons[:_REASONS_SHOWN]) + more


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, max(width, 40), subsequent_indent="   ", break_on_hyphens=False, break_long_words=False)
