"""Agents that run outside Ninefold's agent loop, and reach the policy by making requests to a gateway."""

import socket
import threading
from typing import Protocol


class Gateway(Protocol):
    """One episode's model server, as its agent sees it."""

    model: str
    """The model's name. A request may give any other."""
    max_context: int
    over: threading.Event
    """Set when the episode has ended. Every request is then refused, and the agent must return."""

    def serve(self, listener: socket.socket, key: str | None = None) -> None:
        """Answer OpenAI's and Anthropic's APIs on a listening socket, which is closed when the agent returns.

        A socket that others could reach needs a `key`.
        """

    def own_seconds(self) -> float:
        """Return how long the agent has run, less the time that it has waited for the model."""


class AgentCutOff(Exception):
    """The agent broke a limit of its own, such as on time. Its episode counts as cut off."""


class OutsideAgent:
    """Something that plays one episode by making requests: a program in a jail, or a library's own loop."""

    output = ""
    """The end of what it has printed, to show if it fails."""

    def run(self, gateway: Gateway) -> None:
        """Play the episode to its end, in a thread that is the agent's own.

        AgentCutOff cuts the episode off, ServiceLost leaves it out, and any other error scores it 0.
        """
        raise NotImplementedError
