"""All that a harness remembers during an episode, as data that survives JSON."""

from dataclasses import dataclass, field
from typing import Any

from ninefold.harnesses.messages import ToolResult


@dataclass
class Exchange:
    """A past assistant turn, by its place in the agent's segment, and what came back."""

    start: int
    end: int
    results: list[ToolResult]
    note: str = ""


@dataclass
class Agent:
    task: str
    segment: int = 0
    turn_start: int = 0
    results: list[ToolResult] = field(default_factory=list)
    """Of the latest turn's calls, so far."""
    exchanges: list[Exchange] = field(default_factory=list)
    summary: str = ""
    """Shown after the task, where no first exchange was kept for it to follow."""
    summarizing: bool = False
    cleared_length: int = 0
    compacted_length: int = 0


@dataclass
class HarnessState:
    turns: int = 0
    calls: int = 0
    malformed_calls: int = 0
    repeated_calls: int = 0
    """The same as a recent one, and with the same result."""
    recent_calls: list[int] = field(default_factory=list)
    """A checksum of each, with its result."""
    cut_results: int = 0
    compactions: int = 0
    subagents: int = 0
    agents: list[Agent] = field(default_factory=list)
    """The main agent, then each one's sub-agent. The last has the turn."""
    todo: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    spills: dict[str, str] = field(default_factory=dict)
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)
