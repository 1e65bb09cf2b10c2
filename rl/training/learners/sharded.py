"""The driver's side of the sharded backend. It sends samples and paths to the ranks, and never holds a weight."""

import contextlib
import functools
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from ninefold.core.background import in_background
from ninefold.core.cluster import ActorLost, Cluster, Resources, node_address
from ninefold.core.errors import RunError, first_line
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.predictions import NO_SCORES, TokenScores
from ninefold.rl.models.storage.store import ModelSource, ModelStore
from ninefold.rl.rollout.heartbeat import report_activity
from ninefold.rl.rollout.weight_sync import WeightHandle
from ninefold.rl.training.learners.base import Learner, LearnerConfig, LoadedModel, Loss, Scorer
from ninefold.rl.training.learners.dealing import Pack, deal
from ninefold.rl.training.learners.rank import SAVED, Rank
from ninefold.rl.training.learners.scoring import trained_tokens
from ninefold.rl.training.learners.shards import Share, Training
from ninefold.rl.training.learners.teacher_cache import working_copies
from ninefold.rl.training.optim.optimizers import OptimConfig

# A collective also waits while another rank loads or saves, so it is the driver that tells a hang from long work.
_COLLECTIVE_SECONDS = 7 * 24 * 3600
_POLL_SECONDS = 0.05
_log = logging.getLogger(__name__)


class LearnerGroup:
    """The ranks, as Ray actors. They start when they are first called, and serve every later stage."""

    def __init__(
        self, config: LearnerConfig, cluster: Cluster, resources: Resources, device: str, seconds: float
    ) -> None:
        """`resources` is for each rank. They count as lost after `seconds` in which none makes progress."""
        self.size = config.ranks
        self._config = config
        self._cluster = cluster
        self._resources = resources
        self._device = device
        self._seconds = seconds
        self._ranks: list[Any] = []
        self._activity = uuid.uuid4().hex

    def start(self) -> None:
        if self._ranks:
            return
        settings = (self.size, self._config.cpus_per_rank, _COLLECTIVE_SECONDS)
        self._ranks = [self._cluster.spawn(Rank, (rank, *settings), self._resources, rank) for rank in range(self.size)]
        self._wait([rank.__ray_call__.remote(report_activity, self._activity) for rank in self._ranks])
        (address,) = self._wait([self._ranks[0].host.remote(node_address)])
        experts = (self._config.expert_parallel, self._config.copy_experts)
        self._wait([rank.join.remote(*address, self._device, *experts) for rank in self._ranks])

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of `Rank` on every rank."""
        self.start()
        return self._wait([getattr(rank, method).remote(*arguments) for rank in self._ranks])

    def call_model(self, method: str, *arguments: Any, shares: Sequence[Share] | None = None) -> list[Any]:
        """Call a method of the loaded model on every rank. Each of `shares` is one rank's first argument."""
        if shares is None:
            return self.call("call", method, *arguments)
        pairs = zip(self._ranks, shares, strict=True)
        return self._wait([rank.call.remote(method, share, *arguments) for rank, share in pairs])

    def run(self, job: Callable[[], None]) -> list[tuple[int, str]]:
        """Run a job on the first rank, and return what it logged. It shows no progress, so it has no time limit."""
        self.start()
        records: list[tuple[int, str]] = self._wait([rank.run.remote(job) for rank in self._ranks], timed=False)[0]
        return records

    def share_weights(self) -> Any:
        """Have the ranks put the working copy in Ray's object store, and return its reference."""
        calls = [rank.share_weights.options(num_returns=2).remote() for rank in self._ranks]
        self._wait([done for done, _ in calls])
        return calls[0][1]

    def start_saving(self, folder: Path, masters: bool = True) -> Future[None]:
        """Have each rank start writing its state. The future is done when all have stopped, even if one has failed."""
        keys = [uuid.uuid4().hex for _ in self._ranks]
        pairs = zip(self._ranks, keys, strict=True)
        self._wait([rank.start_saving.remote(folder, key, masters) for rank, key in pairs])
        return in_background(functools.partial(self._finish_saving, list(self._ranks), keys))

    def shutdown(self) -> None:
        while self._ranks:
            self._cluster.kill(self._ranks.pop())

    def _finish_saving(self, ranks: list[Any], keys: list[str]) -> None:
        """Wait for the ranks' writes. They report by notes, since one that is stuck in a collective answers no call."""
        outcomes = [self._outcome_of_write(rank, key) for rank, key in zip(ranks, keys, strict=True)]
        failed = [rank for rank, outcome in zip(ranks, outcomes, strict=True) if outcome != SAVED]
        if failed:
            self._wait([rank.finish_saving.remote() for rank in failed])

    def _outcome_of_write(self, rank: Any, key: str) -> str | None:
        """Return the note that a rank posts after its write, or None if it has died or hung."""
        deadline = time.monotonic() + self._seconds
        ping = rank.__ray_ready__.remote()
        while self._cluster.read_note(key) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if self._cluster.ready([ping], 0):
                try:
                    self._cluster.wait([ping], None)
                except ActorLost:
                    break
                ping = rank.__ray_ready__.remote()
        outcome = self._cluster.read_note(key)
        self._cluster.drop_note(key)
        return outcome

    def _wait(self, calls: list[Any], *, timed: bool = True) -> list[Any]:
        with _lost_rank_stops_the_run():
            try:
                return self._cluster.wait(calls, self._seconds if timed else None, self._activity)
            except RuntimeError:
                # When a rank dies, the others' collectives may fail first.
                self._cluster.check_alive(self._ranks)
                raise


class ShardedModel(LoadedModel):
    """A `LoadedModel` on the ranks. It is valid until the backend loads another."""

    def __init__(self, group: LearnerGroup, spec: PolicySpec) -> None:
        self.spec = spec
        self.version = 0
        self._group = group

    def publish(self) -> WeightHandle:
        return WeightHandle(self, self.version)

    def share_weights(self, cluster: Cluster) -> Any:
        return self._group.share_weights()

    def with_working_copy(self, action: Callable[[Policy], None]) -> None:
        self._group.call_model("with_working_copy", action)

    def scores(
        self,
        samples: Sequence[TrainingSample],
        temperature: float = 1.0,
        teacher: Scorer | None = None,
        *,
        top_k: int = 0,
        replay: bool = False,
    ) -> list[TokenScores]:
        packs = deal(samples, self.spec, self._group.size, replay=replay)
        shares = self._shares(samples, packs)
        by_rank = self._group.call_model("scores", temperature, _absolute(teacher), top_k, replay, shares=shares)
        results = [NO_SCORES] * len(samples)
        for rank, scored in enumerate(by_rank):
            for pack, by_sample in zip(packs[rank :: self._group.size], scored, strict=True):
                for index, fields in by_sample.items():
                    results[pack.indices[index]] = TokenScores(*map(torch.tensor, fields))
        return results

    def kl(self, samples: Sequence[TrainingSample], teacher: Scorer) -> float:
        shares = self._shares(samples, deal(samples, self.spec, self._group.size))
        sums = self._group.call_model("kl_sum", _absolute(teacher), shares=shares)
        return sum(sums) / max(1, trained_tokens(samples))

    def _shares(self, samples: Sequence[TrainingSample], packs: Sequence[Pack]) -> list[Share]:
        """Return each rank's micro-batches."""
        ranks = self._group.size
        padded = [[samples[index] for index in pack.indices] for pack in packs] + [None] * (-len(packs) % ranks)
        return [padded[rank::ranks] for rank in range(ranks)]


class ShardedLearner(ShardedModel, Learner):
    """A `Learner` on the ranks."""

    def __init__(self, group: LearnerGroup, spec: PolicySpec, steps: int) -> None:
        super().__init__(group, spec)
        self.steps = steps

    def backward(self, samples: Sequence[TrainingSample], loss: Loss) -> None:
        shares = self._shares(samples, deal(samples, self.spec, self._group.size, replay=True))
        self._group.call_model("backward", trained_tokens(samples), loss, self.version, shares=shares)

    def update(self, same_step: bool = False) -> dict[str, float]:
        metrics: dict[str, float] = self._group.call_model("update", same_step)[0]
        if "grad_norm" in metrics:
            self.version += 1
        return metrics

    def start_saving(self, folder: Path, masters: bool = True) -> Future[None]:
        return self._group.start_saving(folder.resolve(), masters)

    def load_state(self, folder: Path, version: int) -> None:
        self._group.call_model("load_state", folder.resolve())
        self.version = version

    def save_model(self, store: ModelStore, folder: Path) -> None:
        self._group.call_model("save_model", store, folder.resolve())


class ShardedBackend:
    """A `Backend` on FSDP2 ranks. Every rank must see the run folder and the model's at the driver's paths."""

    def __init__(self, group: LearnerGroup, store: ModelStore, resident_teachers: int | None = None) -> None:
        self._group = group
        self._store = store
        self._resident_teachers = working_copies(resident_teachers, group.size, store.lora is not None)

    def load(self, source: ModelSource, spec: PolicySpec) -> ShardedModel:
        self._load(source, spec, None)
        return ShardedModel(self._group, spec)

    def learner(
        self, source: ModelSource, spec: PolicySpec, optim: OptimConfig, steps: int, temperature: float = 1.0
    ) -> ShardedLearner:
        self._load(source, spec, Training(optim, steps, temperature, self._resident_teachers))
        return ShardedLearner(self._group, spec, steps)

    def run(self, job: Callable[[], None]) -> None:
        for level, message in self._group.run(job):
            _log.log(level, "%s", message)

    def shutdown(self) -> None:
        self._group.shutdown()

    def _load(self, source: ModelSource, spec: PolicySpec, training: Training | None) -> None:
        self._group.call("load", self._store, _absolute(source), spec, training)


def _absolute(source: ModelSource) -> ModelSource:
    return source.resolve() if isinstance(source, Path) else source


@contextlib.contextmanager
def _lost_rank_stops_the_run() -> Iterator[None]:
    try:
        yield
    except ActorLost as error:
        raise RunError(f"a rank of the learner was lost: {first_line(error)}") from error
