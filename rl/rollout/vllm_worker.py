"""The rollout actor that samples on a vLLM server."""

import contextlib

from ninefold.core.errors import RunError
from ninefold.rl.inference.vllm.client import VllmClient
from ninefold.rl.inference.vllm.engine import VllmEngine
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.rollout.weight_sync import ServedWeights
from ninefold.rl.rollout.worker import RolloutWorker


class VllmWorker(RolloutWorker):
    """A rollout actor that samples on a vLLM server. It has one to itself, since a pause stops all its requests."""

    def build(self, spec: PolicySpec) -> None:
        """The server has the model."""

    def run(
        self, weights: ServedWeights, version: int, rollouts: list[Rollout], pause: PauseCondition, heartbeat: Heartbeat
    ) -> list[Rollout]:
        """Run rollouts. Raises RunError unless the server had these weights from the first token to the last."""
        server = weights.servers[self._slot]
        make_ready(server, weights)
        engine = VllmEngine(server, self._renderer.stop_ids, self._config.vllm.concurrency, version)
        with contextlib.closing(engine):
            self._engine = engine
            self._run_rollouts(rollouts, pause, heartbeat)
        # It may have restarted while every episode was in a tool call, and so with no request failing.
        _check_has(server, weights)
        return rollouts


def make_ready(server: VllmClient, weights: ServedWeights) -> None:
    """See that a server has some weights, and is not paused."""
    if weights.folder and server.weights_tag() != weights.tag:
        with server.changing_weights(weights.tag):
            server.load(weights.folder)
    _check_has(server, weights)
    # An actor that was lost may have left it paused.
    server.resume()


def _check_has(server: VllmClient, weights: ServedWeights) -> None:
    if server.weights_tag() != weights.tag:
        raise RunError(
            f"the vLLM server at {server.url} no longer has this run's weights: it has restarted, or another run "
            "uses it. What it sampled is discarded; run the same command again to resume."
        )
