"""Reserving a run's cores and GPUs all at once, as a Ray placement group."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ninefold.core import interrupts
from ninefold.core.errors import RunError

_SECONDS_BEFORE_SAYING_WHY = 10
_log = logging.getLogger(__name__)


class Bundle(NamedTuple):
    """One part of a placement group: cores and GPUs that are reserved together, on the node with this id or on any."""

    cpus: float
    gpus: int = 0
    node: str | None = None


class Reservation:
    """A run's bundles, which are reserved when the first actor needs one."""

    def __init__(self, ray: Any, bundles: Sequence[Bundle], wait_seconds: float) -> None:
        self._ray = ray
        self._bundles = list(bundles)
        self._wait_seconds = wait_seconds
        self._groups: list[Any] = []
        self._reserved: list[tuple[Any, int]] = []
        """For each bundle, its placement group and its index there."""
        self._reserving = threading.Lock()

    def place_of(self, bundle: int) -> tuple[Any, int]:
        """Return a bundle's placement group and its index there. The first call reserves every bundle, or none."""
        with self._reserving:
            if not self._reserved:
                group = self._request(self._bundles)
                self._await(group)
                self._reserved = [(group, index) for index in range(len(self._bundles))]
            node = self._bundles[bundle].node
            if node is not None and node not in {each["NodeID"] for each in self._ray.nodes() if each["Alive"]}:
                # A node that comes back has a new id. Until there is room somewhere, the other actors do the work.
                self._bundles[bundle] = self._bundles[bundle]._replace(node=None)
                self._reserved[bundle] = (self._request([self._bundles[bundle]]), 0)
            return self._reserved[bundle]

    def release(self) -> None:
        """Give back every placement group that was asked for."""
        while self._groups:
            self._ray.util.remove_placement_group(self._groups.pop())

    def _request(self, bundles: Sequence[Bundle]) -> Any:
        """Ask for a placement group, which lasts until `release`."""
        group = self._ray.util.placement_group(
            [{"CPU": bundle.cpus, "GPU": bundle.gpus} for bundle in bundles],
            bundle_label_selector=[on_node(bundle.node) for bundle in bundles],
        )
        self._groups.append(group)
        return group

    def _await(self, group: Any) -> None:
        """Wait until a group is placed. Ray itself would wait for ever."""
        cpus = sum(bundle.cpus for bundle in self._bundles)
        gpus = sum(bundle.gpus for bundle in self._bundles)
        needed = f"the {cpus:g} CPUs and {gpus} GPUs that the run needs"
        start = time.monotonic()
        has_said_why = False
        while not group.wait(1):
            interrupts.check()
            waited = time.monotonic() - start
            if waited >= self._wait_seconds:
                free = self._ray.available_resources()
                raise RunError(
                    f"Ray did not reserve {needed} within ray.wait_seconds, and has {free.get('CPU', 0):g} CPUs and "
                    f"{free.get('GPU', 0):g} GPUs free. Stop other jobs, or lower learner.ranks or rollout.actors"
                )
            if waited >= _SECONDS_BEFORE_SAYING_WHY and not has_said_why:
                _log.warning("Waiting for Ray to reserve %s.", needed)
                has_said_why = True


def on_node(node: str | None) -> dict[str, str]:
    """Return the label selector for the node with this id, or for any."""
    return {} if node is None else {"ray.io/node-id": node}
