"""Context management: appending observations, clearing old tool results, and compacting to a summary.

A context is never edited, since its sampled tokens must be trained on as they were sampled. Clearing or compacting it
starts a new segment.
"""

from collections.abc import Callable
from dataclasses import replace

from ninefold.harnesses.chat.turn_formats import TurnFormat
from ninefold.harnesses.harness import Harness, character_limit
from ninefold.harnesses.messages import ToolResult
from ninefold.harnesses.prompts import PHRASES
from ninefold.harnesses.state import AgentState, Exchange
from ninefold.harnesses.tokens.segments import Segment
from ninefold.harnesses.tools.truncation import keep_head

_MIN_GROWTH = 0.1
"""A context grows by this share of the window between rewrites, which keeps their total cost linear."""
_SUMMARY_ROOM = 0.1
"""The share of the window that is kept free for writing a summary."""


class ContextBuilder:
    """Writes the tokens of an agent's context that the policy does not sample."""

    def __init__(
        self,
        harness: Harness,
        turn_format: TurnFormat,
        window: int,
        segments: list[Segment],
        opening: Callable[[str], list[int]],
    ) -> None:
        """`opening` encodes a task, after the system prompt and the tools of the agent whose turn it is."""
        self._rules = harness.context
        self._format = turn_format
        self._window = window
        self._segments = segments
        self._opening = opening

    def begin(self, agent: AgentState) -> None:
        """Give the agent a new context, and measure growth from its length."""
        self._start_segment(agent)
        agent.cleared_length = agent.turn_start
        agent.compacted_length = agent.turn_start

    def observe(self, agent: AgentState, user: str = "") -> None:
        """Append the results of the agent's latest turn to its context, or the `user`'s answer to it.

        If they fill it, old results are cleared first. If it is still full, the observation asks for a summary.
        """
        rules = self._rules
        compacts = rules.compaction != "none"
        latest = Exchange(agent.turn_start, len(self._segments[agent.segment].tokens), agent.results, user=user)
        agent.results = []
        observation = self._render_observation(latest)

        if rules.clear_at and self._is_full(latest.end + len(observation), rules.clear_at, agent.cleared_length):
            latest = self._clear_old_results(agent, latest)
            agent.cleared_length = latest.end + len(observation)
        if compacts and self._is_full(latest.end + len(observation), rules.compact_at, agent.compacted_length):
            agent.summarizing = True
            observation = self._render_summary_request(latest)
        # Only a rewrite reads past exchanges.
        if rules.clear_at or compacts:
            agent.exchanges.append(latest)

        segment = self._segments[agent.segment]
        segment.add(observation)
        agent.turn_start = len(segment.tokens)

    def compact(self, agent: AgentState, summary: str) -> None:
        """Give the agent a new context: its task, its summary and, with `head_summary_tail`, a few exchanges."""
        note = f"\n\n{PHRASES['summary']}\n{summary}"
        head: list[Exchange] = []
        tail: list[Exchange] = []
        if self._rules.compaction == "head_summary_tail":
            # An earlier compaction that put its summary after the task has dropped the first exchange.
            if not agent.summary:
                # The summary that follows the first exchange is out of date, and does not count against it.
                head = self._fit_in_tail([replace(agent.exchanges[0], note="")])
            tail = self._fit_in_tail(agent.exchanges[len(head) :])

        if not tail and agent.exchanges[-1].user and len(agent.exchanges) > len(head):
            # The agent has yet to answer it.
            note += f"\n\n{agent.exchanges[-1].user}"
        # The summary follows the first exchange if that is kept, and otherwise the task.
        agent.exchanges = [replace(exchange, note=note) for exchange in head]
        agent.exchanges += [replace(exchange, note="") for exchange in tail]
        agent.summary = "" if head else note
        agent.summarizing = False
        self.begin(agent)

    def _start_segment(self, agent: AgentState) -> None:
        """Move the agent to a new segment, which holds its task and the exchanges that it still has."""
        segment = Segment()
        segment.add(self._opening(agent.task + agent.summary))
        moved = []
        for exchange in agent.exchanges:
            start = len(segment.tokens)
            # The turn's token ids are copied, and never encoded again.
            segment.add(self._segments[agent.segment].tokens[exchange.start : exchange.end])
            moved.append(replace(exchange, start=start, end=len(segment.tokens)))
            segment.add(self._render_observation(exchange))
        agent.segment = len(self._segments)
        agent.exchanges = moved
        agent.turn_start = len(segment.tokens)
        self._segments.append(segment)

    def _is_full(self, length: int, share: float, length_at_last_rewrite: int) -> bool:
        return length >= max(share * self._window, length_at_last_rewrite + _MIN_GROWTH * self._window)

    def _clear_old_results(self, agent: AgentState, latest: Exchange) -> Exchange:
        """Blank the results before the tail, in a new segment. Return `latest` at its position there."""
        tail = self._fit_in_tail(agent.exchanges)
        old = agent.exchanges[: len(agent.exchanges) - len(tail)]
        placeholder = PHRASES["cleared"]
        if all(len(result.text) <= len(placeholder) for exchange in old for result in exchange.results):
            return latest
        for exchange in old:
            exchange.results = [
                result if len(result.text) <= len(placeholder) else ToolResult(result.tool, placeholder)
                for result in exchange.results
            ]
        turn = self._segments[agent.segment].tokens[latest.start :]
        self._start_segment(agent)
        self._segments[agent.segment].add(turn)
        return replace(latest, start=agent.turn_start, end=agent.turn_start + len(turn))

    def _fit_in_tail(self, exchanges: list[Exchange]) -> list[Exchange]:
        """Return as many of the last exchanges as fit in the tail's share of the window."""
        room = self._rules.tail * self._window
        for count, exchange in enumerate(reversed(exchanges)):
            room -= exchange.end - exchange.start + len(self._render_observation(exchange))
            if room < 0:
                return exchanges[len(exchanges) - count :]
        return exchanges

    def _render_observation(self, exchange: Exchange) -> list[int]:
        return self._format.observation(exchange.results, exchange.user + exchange.note)

    def _render_summary_request(self, latest: Exchange) -> list[int]:
        """Render an observation that asks for a summary, with its results cut until there is room to write one."""
        request = f"\n\n{PHRASES['summarize']}"
        room = (1 - _SUMMARY_ROOM) * self._window - latest.end
        limit = character_limit(1, self._window)
        while True:
            results = [ToolResult(result.tool, keep_head(result.text, limit)) for result in latest.results]
            tokens = self._render_observation(replace(latest, results=results, note=request))
            if len(tokens) <= room or not limit:
                return tokens
            limit //= 2
