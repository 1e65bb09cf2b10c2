"""What RL draws: curricula, and new groups in place of equal ones."""

import itertools
import json
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ninefold import ServiceLost
from ninefold.envs.types import Task, Verdict
from ninefold.rl.algorithms.curriculum import Curriculum, CurriculumConfig
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.algorithms.policy_gradient import Problems, RlConfig, budgeted_rollouts
from ninefold.rl.rollout.failures import FailureMonitor
from ninefold.rl.rollout.types import Rollout, Stop
from support.episodes import finished_rollout
from support.runs import smoke_plan

TASKS = [Task("reasoning", str(number), "", {}, 1 + number % 3) for number in range(30)]


def buffer_of(score, kind="none", **settings):
    """`score` is given a task, and a rollout's place in its batch."""

    def generate(rollouts, pause=None):
        verdicts = [Verdict(score(rollout.task, place)) for place, rollout in enumerate(rollouts)]
        return [replace(each, stop=Stop.FINISHED, verdict=own) for each, own in zip(rollouts, verdicts, strict=True)]

    config = RlConfig(6, 2, budgets=False, curriculum=CurriculumConfig(kind, groups=4), **settings)
    curriculum = None if kind == "none" else Curriculum(config.curriculum, {"reasoning": [1, 2, 3]}, 0)
    problems = {"general": Problems(TASKS, None, in_order=True)}
    taus = {("general", "max"): [1.0] * 99}
    generator = SimpleNamespace(generate=generate, top_up=generate)
    return budgeted_rollouts(config, smoke_plan().prompts, generator, problems, taus, curriculum=curriculum)


def tasks_of(buffer, steps):
    return [[rollout.task for rollout in buffer.take(step)[::2]] for step in steps]


def test_the_level_rises_only_as_far_as_the_policy_passes():
    first, *later = tasks_of(buffer_of(lambda task, _: task.level == 1, "levels"), range(30))
    assert {task.level for task in first} == {1}
    levels = Counter(task.level for task in itertools.chain(*later))
    assert levels[3] == 0
    assert 0.1 < levels[1] / levels[2] < 0.35


def test_rows_that_are_sometimes_passed_are_drawn_most():
    buffer = buffer_of(lambda task, place: {1: 1, 2: place % 2, 3: 0}[task.level], "rows")
    steps = tasks_of(buffer, range(60))
    assert [task for step in steps[:5] for task in step] == TASKS
    levels = Counter(task.level for task in itertools.chain(*steps[5:]))
    assert levels[2] > 3 * max(levels[1], levels[3]) > 0


@pytest.mark.parametrize("kind", ["levels", "rows"])
def test_a_resumed_stage_draws_what_an_unbroken_one_does(kind):
    def new():
        return buffer_of(lambda task, place: task.level == 1 or place % 4 == 0, kind, equal_groups="refill")

    unbroken, resumed = new(), new()
    tasks_of(unbroken, range(4))
    state = unbroken.state_dict()
    expected = [unbroken.take(step) for step in range(4, 9)]
    resumed.load_state_dict(json.loads(json.dumps(state, default=Rollout.to_dict)))
    assert [resumed.take(step) for step in range(4, 9)] == expected


@pytest.mark.parametrize(("refills", "drawn"), [(1, 6 + 4), (2, 6 + 4 + 3), (9, 17)])
def test_dapo_draws_a_new_group_for_each_equal_one_until_the_batch_is_full(refills, drawn):
    buffer = buffer_of(lambda task, place: task.level == 2 and place % 2, loss=LossConfig("dapo"), refills=refills)
    assert tasks_of(buffer, [0]) == [TASKS[:drawn]]


def test_a_mix_keeps_its_weights():
    curriculum = Curriculum(CurriculumConfig("levels"), {"reasoning": [1, 2, 3]}, 0)
    rng = random.Random(0)
    mixed = (replace(rng.choice(TASKS), env=rng.choice(["reasoning", "file"])) for _ in itertools.count())
    envs = Counter(task.env for task in itertools.islice(curriculum.chosen(mixed), 400))
    assert 170 < envs["file"] < 230


def test_one_bad_task_in_a_refill_is_no_outage():
    lost = [finished_rollout(None, key="bad")] * 2
    batch = [finished_rollout(key=str(group)) for group in range(8)]
    FailureMonitor(0.05).review(lost, batch)
    with pytest.raises(ServiceLost):
        FailureMonitor(0.05).review([finished_rollout(None, key=str(group)) for group in range(3)], batch)
