"""The rollout actor that samples on a vLLM server."""

from pathlib import Path

from ninefold.rl.inference.vllm.client import VllmClient
from ninefold.rl.inference.vllm.engine import VllmEngine
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.rollout.worker import RolloutWorker


class VllmWorker(RolloutWorker):
    """A rollout actor that samples on a vLLM server. It has one to itself, since a pause stops all its requests."""

    def build(self, spec: PolicySpec) -> None:
        vllm = self._config.vllm
        client = VllmClient(vllm.urls[self._slot], self._config.timeout)
        self._vllm = VllmEngine(client, self._renderer.stop_ids, vllm.concurrency)
        self._engine = self._vllm

    def run(
        self, weights: Path, version: int, rollouts: list[Rollout], pause: PauseCondition, heartbeat: Heartbeat
    ) -> list[Rollout]:
        self._vllm.update_weights(weights, version)
        self._run_rollouts(rollouts, pause, heartbeat)
        return rollouts
