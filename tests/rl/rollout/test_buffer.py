import json
import random
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from ninefold.envs.agents.relay import Relay, RelayConfig
from ninefold.envs.catalog import FAMILIES
from ninefold.rl.rollout.buffer import PartialConfig, PauseCondition, RolloutBuffer
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.rollout.worker import run_episodes
from support.episodes import ScriptedEngine, after_steps, make_rollout, solution
from support.runs import renderer
from support.tasks import make_task


def reply(length):
    return renderer().turn(("1" * (length - 1),))


def lengths_when_paused(pause, *groups):
    rollouts = [make_rollout(group=number) for number, group in enumerate(groups) for _ in group]
    engine = ScriptedEngine(*(reply(length) for group in groups for length in group))
    run_episodes(rollouts, engine, FAMILIES, renderer(), pause.watch(rollouts))
    return [rollout.sampled for rollout in rollouts]


@pytest.mark.parametrize(
    ("pause", "groups", "expected"),
    [
        (PauseCondition(1.0), [(2, 3), (4, 9)], [2, 3, 4, 9]),
        (PauseCondition(0.75), [(2, 3), (4, 9)], [2, 3, 4, 4]),
        (PauseCondition(0.5), [(2, 6), (3, 9)], [2, 6, 3, 6]),
        (PauseCondition(0.3, frozenset({1})), [(2, 2), (3, 7), (9, 9)], [2, 2, 3, 7, 7, 7]),
    ],
    ids=["waits for all", "share reached", "needs a whole group", "needs the due group"],
)
def test_when_sampling_pauses(pause, groups, expected):
    assert lengths_when_paused(pause, *groups) == expected


@pytest.mark.parametrize("max_staleness", [0, 1, 3])
@pytest.mark.parametrize("tool_threads", [0, 4])
def test_every_group_trains_once_whole_and_in_time_across_restarts(max_staleness, tool_threads):
    scripts, began, offered, step = {}, {}, [], 0

    def draw(group, _):
        task = make_task("relay", level=random.Random(group).choice([1, 1, 1, 7]), seed=group)
        if group not in began:
            began[group], scripts[group] = step, solution(task)
        return [make_rollout(task, group=group) for _ in range(2)]

    def sample(rollouts, pause):
        offered.append([rollout.group for rollout in rollouts if rollout.stop is None])
        engine = ScriptedEngine(*(scripts[r.group][r.sampled :] for r in rollouts if r.stop is None))
        run_episodes(rollouts, engine, FAMILIES, renderer(), pause.watch(rollouts), tool_threads)
        return rollouts

    saved, trained, ages = None, Counter(), set()
    for step in range(8):
        # Every step is the first after a restart.
        buffer = RolloutBuffer(
            PartialConfig(0.5, max_staleness), SimpleNamespace(generate=sample), draw, prompts=6, samples=2, steps=8
        )
        if saved:
            buffer.load_state_dict(json.loads(saved))
        batch = buffer.take(step)
        saved = json.dumps(buffer.state_dict(), default=Rollout.to_dict)
        assert set(Counter(rollout.group for rollout in batch).values()) == {2}
        assert {rollout.score for rollout in batch} == {1}
        trained.update({rollout.group for rollout in batch})
        ages |= {step - began[rollout.group] for rollout in batch}
    assert trained == dict.fromkeys(began, 1)
    # With threads, how long a group takes depends on the clock.
    assert max(ages) <= max_staleness if tool_threads else max(ages) == max_staleness
    assert all(groups == sorted(groups) and 10 < len(groups) <= 12 for groups in offered)


def test_staleness_counts_updates_since_each_token_was_sampled():
    rollout = make_rollout()
    run_episodes([rollout], ScriptedEngine(reply(4)), FAMILIES, renderer())
    rollout.segments[0].versions = [2, 5, 5, 5]
    generator = SimpleNamespace(weights=SimpleNamespace(version=5))
    metrics = RolloutBuffer(PartialConfig(), generator, None, prompts=1, samples=1, steps=1).describe([rollout])
    assert (metrics["staleness/mean"], metrics["staleness/max"]) == (0.75, 3)


def test_others_go_on_while_a_tool_is_slow_and_a_pause_waits_for_it():
    task, others_done = make_task("relay"), threading.Event()

    class Slow(Relay):
        def open(self, task):
            env = super().open(task)
            call = env.call
            env.call = lambda made: call(made) if others_done.wait(60) else pytest.fail("sampling waited")
            return env

    def should_pause():
        if other.stop:
            others_done.set()
        return others_done.is_set()

    slow, other, script = make_rollout(task), make_rollout(), solution(task)
    slow_relay = Slow(RelayConfig())
    run_episodes(
        [slow, other], ScriptedEngine(script, reply(200)), FAMILIES | {"relay": slow_relay}, renderer(), should_pause, 2
    )
    expected = make_rollout(task)
    run_episodes([expected], ScriptedEngine(script), FAMILIES, renderer(), after_steps(slow.sampled))
    assert slow.state.turns == 1
    assert slow == expected
