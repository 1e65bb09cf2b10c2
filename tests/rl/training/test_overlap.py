"""Sampling a step ahead of the learner, through the real loop, buffer, manager and engine."""

import itertools
import json
import math

import pytest
import torch

from ninefold.core import interrupts
from ninefold.core.cluster import Cluster, RayConfig, Resources
from ninefold.core.errors import ServiceLost
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Verdict
from ninefold.rl.algorithms.losses import LossConfig, policy_loss
from ninefold.rl.rollout.actor_pool import ActorPool
from ninefold.rl.rollout.buffer import PartialConfig, RolloutBuffer
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.algorithm import TrainBatch
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.loop import train
from ninefold.rl.training.optim.optimizers import OptimConfig
from ninefold.rl.training.resumption import Resumption
from ninefold.rl.training.tracking import METRICS, Tracker, WandbConfig
from support.actors import run_actors_here
from support.episodes import make_rollout
from support.models import make_policy, random_weights
from support.runs import compose, renderer

STEPS = 4


class Rescoring:
    """Like a judge, it changes the verdicts that it is given."""

    loss = staticmethod(policy_loss(LossConfig()))

    def __init__(self, events):
        self._events = events

    def build_batch(self, rollouts, step):
        self._events.append(f"learn {step}")
        for rollout in rollouts:
            rollout.verdict = Verdict(rollout.score + rollout.seed % 2 - 0.5, "")
        return TrainBatch([sample for rollout in rollouts for sample in rollout.training_samples(rollout.score)])


def draw(group, step):
    return [make_rollout(group=group, seed=2 * group + member, max_tokens=2 + 3 * (group % 2)) for member in range(2)]


def run(folder, lag=1, partial=None, fault=None, fault_in_wait=None):
    """Train, and return the weights, each step's metrics, and the order of events."""
    stage = folder / "stage"
    stage.mkdir(parents=True, exist_ok=True)
    events = []
    batches = itertools.count()
    with pytest.MonkeyPatch.context() as monkeypatch:
        run_actors_here(monkeypatch)
        start_here = ActorPool.start

        def start(*arguments):
            number = next(batches)
            events.append(f"start {number}")
            results = start_here(*arguments)

            def wait():
                events.append(f"wait {number}")
                if number == fault_in_wait:
                    raise fault
                return results()

            return wait

        monkeypatch.setattr(ActorPool, "start", start)
        policy = make_policy(vocabulary=renderer().vocabulary_size, quantize=False)
        learner = LocalLearner(policy, random_weights(policy.spec.config), OptimConfig("adamw", 1e-2), STEPS)
        manager = RolloutManager(RolloutConfig(actors=1), Cluster(RayConfig()), Resources(), renderer(), FAMILIES)
        data = RolloutBuffer(partial or PartialConfig(), manager, draw, prompts=2, samples=2, steps=STEPS, lag=lag)
        with Tracker(WandbConfig("disabled"), folder, renderer(), {}).stage("stage", stage) as log:
            resumption = Resumption(Checkpoints(CheckpointConfig(math.inf), stage), data, learner, log)
            train(data, Rescoring(events), learner, manager, resumption, log, probe=lambda step: None)
    steps = [json.loads(line) for line in (stage / METRICS).read_text().splitlines()]
    return learner.masters, steps, events


def test_the_next_batch_is_sampled_while_this_one_is_learnt(tmp_path):
    _, steps, events = run(tmp_path)
    overlapped = [event for step in range(3) for event in (f"start {step + 1}", f"learn {step}", f"wait {step + 1}")]
    assert events == ["start 0", "wait 0", *overlapped, "learn 3"]
    assert [step["staleness/mean"] for step in steps] == [0, 1, 1, 1]
    # The log-probabilities are those of the weights that sampled, so the loss's ratio corrects for the lag.
    first, *later = steps
    assert first["engine_gap"] < 1e-3
    assert "stale_gap" not in first
    assert all(step["stale_gap"] > 1e-3 and "engine_gap" not in step for step in later)


@pytest.mark.parametrize("max_staleness", [0, 1, 2])
def test_max_staleness_bounds_the_lag_and_the_pauses_together(tmp_path, max_staleness):
    _, steps, _ = run(tmp_path, partial=PartialConfig(0.25, max_staleness))
    assert max(step["staleness/max"] for step in steps) == max_staleness
    assert steps[-1]["groups_paused"] == 0


@pytest.mark.parametrize(("fault", "wait"), [(interrupts.Interrupted(15), 1), (ServiceLost("down"), 3)])
def test_a_run_that_stops_while_it_samples_ahead_resumes_bit_for_bit(tmp_path, fault, wait):
    partial = PartialConfig(0.25, 2)
    expected, unbroken_steps, _ = run(tmp_path / "unbroken", partial=partial)
    with pytest.raises(type(fault)):
        run(tmp_path / "broken", partial=partial, fault=fault, fault_in_wait=wait)
    weights, steps, events = run(tmp_path / "broken", partial=partial)
    assert next(event for event in events if "learn" in event) == f"learn {wait - 1}"
    assert all(torch.equal(weights[name], expected[name]) for name in expected)
    assert [step["loss"] for step in steps] == [step["loss"] for step in unbroken_steps]


@pytest.mark.parametrize(
    ("overrides", "lag"),
    [
        ([], 0),
        (["placement.lag=1"], 1),
        (["placement.mode=separate"], 1),
        (["placement.mode=separate", "placement.lag=0"], 0),
        (["rollout.actors=1", "rollout.vllm.urls=[http://127.0.0.1:8001]"], 1),
    ],
)
def test_overlap_is_the_default_where_engines_have_their_own_devices(overrides, lag):
    assert compose(*overrides).lag == lag
