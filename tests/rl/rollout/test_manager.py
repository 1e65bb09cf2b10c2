import subprocess
import sys
import time

import pytest
import torch

from ninefold.core.cluster import Resources
from ninefold.core.errors import ServiceLost
from ninefold.envs.catalog import FAMILIES, build_families
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.task_files import task_from_row
from ninefold.envs.types import Task
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.rollout.types import Stop
from ninefold.rl.rollout.weight_sync import as_bytes
from ninefold.rl.rollout.worker import RolloutConfig, RolloutWorker, run_episodes
from ninefold.rl.training.learners.local import LocalModel
from support.episodes import ScriptedEngine, after_steps, make_rollout
from support.models import make_policy, random_weights
from support.runs import renderer

JOINER = """
import sys
from ninefold.core.cluster import Cluster, RayConfig, Resources

class Locator:
    def node(self):
        import ray
        return ray.get_runtime_context().get_node_id()

with Cluster(RayConfig(sys.argv[1])) as cluster:
    actor = cluster.spawn(Locator, (), Resources())
    print(cluster.wait([actor.node.remote()], 120)[0])
"""


@pytest.fixture(scope="module")
def manager(ray_instance):
    manager = RolloutManager(RolloutConfig(actors=2), ray_instance, Resources(), renderer(), FAMILIES)
    yield manager
    manager.shutdown()


def generate(manager, policy, *arguments):
    model = LocalModel(policy)
    model.version = 7
    manager.update_weights(model.publish())
    return manager.generate(*arguments)


def samples(manager, policy):
    return generate(manager, policy, [make_rollout(group=seed // 4, seed=seed, max_tokens=6) for seed in range(8)])


def test_samples_differ_across_actors_and_a_rerun_repeats_them(manager):
    policy = make_policy(vocabulary=renderer().vocabulary_size)
    policy.load({name: torch.zeros_like(parameter) for name, parameter in policy.parameters.items()})
    first, again = ([tuple(r.segments[0].tokens) for r in samples(manager, policy)] for _ in range(2))
    assert len(set(first)) == 8
    assert again == first


def test_actors_sample_from_the_latest_weights(manager):
    policy = make_policy("qwen3_moe", renderer().vocabulary_size)
    samples(manager, policy)
    policy.load(random_weights(policy.spec.config, seed=1))
    rollouts = samples(manager, policy)
    assert [rollout.seed for rollout in rollouts] == list(range(8))
    for rollout in rollouts:
        assert set(rollout.segments[0].versions) == {7}
        assert policy.logprobs(rollout.training_samples(), 1.0)[0].tolist() == pytest.approx(
            rollout.segments[0].logprobs, abs=1e-4
        )


def test_a_handle_never_gives_a_later_versions_weights(manager):
    model = LocalModel(make_policy())
    manager.update_weights(model.publish())
    model.version += 1
    with pytest.raises(RuntimeError, match="version 0 of the weights was replaced by 1"):
        manager.generate([make_rollout()])


def test_actors_pause_when_the_condition_is_met(manager):
    rollouts = [make_rollout(group=group, seed=group, max_tokens=1 if group < 2 else 400) for group in range(4)]
    finished = generate(manager, make_policy(vocabulary=renderer().vocabulary_size), rollouts, PauseCondition(0.5))
    assert [(rollout.stop is None, rollout.sampled) for rollout in finished] == [(False, 1)] * 2 + [(True, 1)] * 2


def test_actors_record_routes_for_replay():
    policy = make_policy("qwen3_moe", renderer().vocabulary_size)
    worker = RolloutWorker(
        RolloutConfig(routing_replay=True, cpus_per_actor=torch.get_num_threads()), renderer(), FAMILIES
    )
    worker.build(policy.spec)
    (rollout,) = worker.run(
        policy.flat.view(torch.uint8).numpy(), 1, [make_rollout(max_tokens=3)], PauseCondition(), Heartbeat()
    )
    assert len(rollout.segments[0].routes) == len(rollout.segments[0].tokens) - 1


def test_an_environment_that_cannot_start_stops_the_run(manager):
    broken = [make_rollout(Task("relay", f"key {group}", "The prompt.", {}), group=group) for group in range(2)]
    sound = [make_rollout(group=group, max_tokens=3) for group in (2, 3)]
    with pytest.raises(ServiceLost, match=r"2 of 4 episodes could not start.*relay task 'The prompt.': KeyError"):
        generate(manager, make_policy(vocabulary=renderer().vocabulary_size), broken + sound)


def test_a_reward_that_ends_the_process_costs_one_episode(ray_instance, long_trial, caplog):
    entry = {"reward": {"_target_": "own_code.moody"}}
    known = build_families(SandboxConfig(), custom={"own": entry})
    manager = RolloutManager(RolloutConfig(actors=1, call_timeout=1), ray_instance, Resources(), renderer(), known)
    moods = ["fine", "dies", "freezes", "fine"]
    rollouts = [make_rollout(Task("own", m, m, {}), group=n, seed=n, max_tokens=2) for n, m in enumerate(moods)]
    try:
        finished = generate(manager, make_policy(vocabulary=renderer().vocabulary_size), rollouts)
    finally:
        manager.shutdown()
    assert [(rollout.score, rollout.crashed) for rollout in finished] == [(1, False), (0, True), (0, True), (1, False)]
    assert all(rollout.sampled for rollout in finished)
    assert "task 'dies': its environment or verifier ended the actor's process" in caplog.text


def test_a_batch_may_take_longer_than_the_time_limit(ray_instance, long_trial, caplog):
    class SlowWorker(RolloutWorker):
        def engine(self, policy, stop_ids):
            # With no way to stop, a rollout takes all its tokens.
            engine = super().engine(policy, ())
            step = engine.step
            engine.step = lambda: time.sleep(0.25) or step()
            return engine

    manager = RolloutManager(RolloutConfig(actors=1), ray_instance, Resources(), renderer(), FAMILIES, None, SlowWorker)
    policy = make_policy(vocabulary=renderer().vocabulary_size)
    try:
        generate(manager, policy, [make_rollout(max_tokens=2)])
        # Only now, so that the imports are not timed.
        manager._actors._seconds = 5
        start = time.monotonic()
        generate(manager, policy, [make_rollout(max_tokens=60)])
    finally:
        manager.shutdown()
    assert time.monotonic() - start > 15
    assert "is replaced" not in caplog.text


def test_math_verify_grades_inside_an_actor(manager):
    rollout, script = (
        make_rollout(task_from_row({"question": "Halve one.", "answer": "0.5"})),
        renderer().turn(("\\boxed{\\frac{1}{2}}",)),
    )
    run_episodes([rollout], ScriptedEngine(script), FAMILIES, renderer(), after_steps(len(script) - 1))
    # All that is left for the actor's policy to say is the end of the turn.
    policy = make_policy(vocabulary=renderer().vocabulary_size)
    weights = {name: torch.ones_like(p) * ("proj" not in name) for name, p in policy.parameters.items()}
    weights["lm_head.weight"][renderer().end_of_turn] = 2
    policy.load(weights)
    (done,) = generate(manager, policy, [rollout])
    assert (done.stop, done.score) == (Stop.FINISHED, 1)


def test_another_process_joins_by_address(ray_instance):
    import ray

    context = ray.get_runtime_context()
    assert context.gcs_address.startswith("127.0.0.1:")
    joined = subprocess.run([sys.executable, "-c", JOINER, context.gcs_address], capture_output=True, text=True)
    assert joined.stdout.split() == [context.get_node_id()], joined.stderr


def test_an_actor_holds_weights_and_a_cache_only_while_it_samples(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    policy = make_policy(vocabulary=renderer().vocabulary_size)
    worker = RolloutWorker(RolloutConfig(), renderer(), FAMILIES)
    for _ in range(2):
        worker.build(policy.spec)
        assert worker._policy.flat.is_meta
        (rollout,) = worker.run(as_bytes(policy.flat), 0, [make_rollout(max_tokens=2)], PauseCondition(), Heartbeat())
        assert rollout.sampled == 2
        assert worker._policy.flat.is_meta
        assert not worker._engine._cache._store
