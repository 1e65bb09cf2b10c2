"""All that a harness remembers during an episode. It is stored with a paused rollout, so it must survive JSON."""

from dataclasses import dataclass, field
from typing import Any

from ninefold.harnesses.messages import ToolResult


@dataclass
class Exchange:
    """A past assistant turn and the results that it got."""

    start: int
    end: int
    """The turn is `tokens[start:end]` of the agent's segment."""
    results: list[ToolResult]
    note: str = ""
    """Text after the results: a summary, or the request for one."""
    user: str = ""
    """The user's answer, if the turn was a reply."""


@dataclass
class AgentState:
    """Where the main agent, or one sub-agent, is in its work."""

    task: str
    segment: int = 0
    """The index of its current context among the episode's segments."""
    turn_start: int = 0
    """The position in that segment where its latest turn starts."""
    results: list[ToolResult] = field(default_factory=list)
    """The results so far of that turn's calls."""
    exchanges: list[Exchange] = field(default_factory=list)
    """The exchanges in its context. They are recorded only if the harness clears or compacts."""
    summary: str = ""
    """Its latest summary, shown after the task. Empty if that follows the first exchange instead."""
    summarizing: bool = False
    """Whether it has been asked for a summary, which its next turn should be."""
    cleared_length: int = 0
    """The context's length in tokens after it was last cleared."""
    compacted_length: int = 0
    """The context's length in tokens after it was last compacted."""


@dataclass
class HarnessState:
    """One episode's counters, its agents, and what the built-in tools have stored."""

    turns: int = 0
    calls: int = 0
    malformed_calls: int = 0
    repeated_calls: int = 0
    """Calls that were the same as a recent one, and had the same result."""
    recent_calls: list[int] = field(default_factory=list)
    """A checksum of each recent call with its result."""
    cut_results: int = 0
    """Results that were truncated."""
    compactions: int = 0
    subagents: int = 0
    """Sub-agents started so far."""
    agents: list[AgentState] = field(default_factory=list)
    """A stack: the main agent, its sub-agent, and so on. It is the last one's turn."""
    todo: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    spills: dict[str, str] = field(default_factory=dict)
    """Results that were too long to show, by the path that they can be read at."""
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The state of each of a user's harness modules."""
