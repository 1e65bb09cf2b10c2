"""The outside agents of one batch of episodes."""

from collections import deque
from collections.abc import Sequence
from typing import Self

from ninefold.rl.rollout.episode import BaseEpisode
from ninefold.rl.rollout.gateway.episode import GatewayEpisode
from ninefold.rl.rollout.heartbeat import Heartbeat


class AgentPool:
    """Starts each gateway episode's agent when there is room, and stops all that are left when its block ends."""

    def __init__(self, episodes: Sequence[BaseEpisode], programs: int, heartbeat: Heartbeat) -> None:
        """At most `programs` jails run at once. Episodes of other kinds are ignored, but keep their indices."""
        self._waiting = deque((index, each) for index, each in enumerate(episodes) if isinstance(each, GatewayEpisode))
        self._running: dict[int, GatewayEpisode] = {}
        self._programs = programs
        self._heartbeat = heartbeat

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for episode in self._running.values():
            episode.end()
        for episode in self._running.values():
            episode.join()

    @property
    def busy(self) -> bool:
        """Whether any agent is running, or has yet to."""
        return bool(self._waiting or self._running)

    def poll(self) -> list[int]:
        """Return the indices of the episodes that now have a request for the engine."""
        if not self.busy:
            return []
        # Agents have time limits of their own, so waiting for one is not hanging.
        self._heartbeat.progress()
        ready = [index for index, episode in self._running.items() if episode.poll()]
        self._running = {index: episode for index, episode in self._running.items() if episode.running}
        while self._waiting and self._has_room(self._waiting[0][1]):
            index, episode = self._waiting.popleft()
            self._running[index] = episode
            episode.start()
        return ready

    def _has_room(self, episode: GatewayEpisode) -> bool:
        programs = sum(other.rollout.harness.program is not None for other in self._running.values())
        return episode.rollout.harness.program is None or programs < self._programs
