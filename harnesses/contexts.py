"""Context management. A context is never edited: clearing or compacting it starts a new segment."""

from collections.abc import Callable
from dataclasses import replace

from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness, characters
from ninefold.harnesses.messages import Opening, ToolResult
from ninefold.harnesses.prompts import WORDS
from ninefold.harnesses.state import Agent, Exchange
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.harnesses.tools.truncation import head

_GROWTH = 0.1
"""A context grows by this share of the window between rewrites, which keeps their total cost linear."""
_SUMMARY_ROOM = 0.1


class Contexts:
    def __init__(
        self, harness: Harness, renderer: Renderer, window: int, segments: list[Segment], system: Callable[[], str]
    ) -> None:
        """`system` gives the system prompt of the agent that has the turn."""
        self._policy, self._format = harness.context, FORMATS[harness.format]
        self._renderer, self._window, self._segments, self._system = renderer, window, segments, system

    def begin(self, agent: Agent) -> None:
        """Open a context from which growth is counted afresh."""
        self._open(agent)
        agent.cleared_length = agent.compacted_length = agent.turn_start

    def observe(self, agent: Agent) -> None:
        """Show the agent its results. If that fills the context, clear old ones, and then ask for a summary."""
        policy, segment = self._policy, self._segments[agent.segment]
        latest, agent.results = Exchange(agent.turn_start, len(segment.tokens), agent.results), []
        tokens = self._observation(latest)
        if policy.clear_at and self._due(latest.end + len(tokens), policy.clear_at, agent.cleared_length):
            latest = self._clear(agent, latest)
            segment, agent.cleared_length = self._segments[agent.segment], latest.end + len(tokens)
        if policy.compaction != "none" and self._due(
            latest.end + len(tokens), policy.compact_at, agent.compacted_length
        ):
            agent.summarizing, tokens = True, self._request_summary(latest)
        if policy.clear_at or policy.compaction != "none":
            agent.exchanges.append(latest)
        segment.add(tokens)
        agent.turn_start = len(segment.tokens)

    def compact(self, agent: Agent, summary: str) -> None:
        note, first, tail = f"\n\n{WORDS['summary']}\n{summary}", list[Exchange](), list[Exchange]()
        if self._policy.compaction == "head_summary_tail":
            # The summary that follows the first exchange is out of date, and does not count against it.
            if not agent.summary:
                first = self._latest([replace(agent.exchanges[0], note="")])
            tail = self._latest(agent.exchanges[1:] if first else agent.exchanges)
        agent.exchanges = [replace(exchange, note=note) for exchange in first] + [replace(e, note="") for e in tail]
        agent.summary, agent.summarizing = "" if first else note, False
        self.begin(agent)

    def _open(self, agent: Agent) -> None:
        """Give the agent a new segment, with its task and the exchanges that it still has."""
        segment, kept = Segment(), []
        segment.add(self._renderer.opening(Opening(self._system(), agent.task + agent.summary)))
        for exchange in agent.exchanges:
            start = len(segment.tokens)
            segment.add(self._segments[agent.segment].tokens[exchange.start : exchange.end])
            kept.append(replace(exchange, start=start, end=len(segment.tokens)))
            segment.add(self._observation(exchange))
        agent.segment, agent.exchanges, agent.turn_start = len(self._segments), kept, len(segment.tokens)
        self._segments.append(segment)

    def _due(self, length: int, share: float, last_length: int) -> bool:
        return length >= max(share * self._window, last_length + _GROWTH * self._window)

    def _clear(self, agent: Agent, latest: Exchange) -> Exchange:
        """Returns `latest` at its new place."""
        old = agent.exchanges[: len(agent.exchanges) - len(self._latest(agent.exchanges))]
        cleared = WORDS["cleared"]
        if all(len(result.text) <= len(cleared) for exchange in old for result in exchange.results):
            return latest
        for exchange in old:
            exchange.results = [ToolResult(each.tool, min(each.text, cleared, key=len)) for each in exchange.results]
        turn = self._segments[agent.segment].tokens[latest.start :]
        self._open(agent)
        self._segments[agent.segment].add(turn)
        return replace(latest, start=agent.turn_start, end=agent.turn_start + len(turn))

    def _request_summary(self, latest: Exchange) -> list[int]:
        """The latest results are cut as far as it takes to leave room for the summary."""
        limit, room = characters(1, self._window), (1 - _SUMMARY_ROOM) * self._window - latest.end
        while True:
            results = [ToolResult(result.tool, head(result.text, limit)) for result in latest.results]
            tokens = self._observation(replace(latest, results=results, note=f"\n\n{WORDS['summarize']}"))
            if len(tokens) <= room or not limit:
                return tokens
            limit //= 2

    def _latest(self, exchanges: list[Exchange]) -> list[Exchange]:
        """As many from the end as fit in the tail."""
        room = self._policy.tail * self._window
        for count, exchange in enumerate(reversed(exchanges)):
            room -= exchange.end - exchange.start + len(self._observation(exchange))
            if room < 0:
                return exchanges[len(exchanges) - count :]
        return exchanges

    def _observation(self, exchange: Exchange) -> list[int]:
        return self._renderer.observation((*self._format.results(exchange.results), exchange.note))
