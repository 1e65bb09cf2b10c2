from dataclasses import replace

import pytest

from ninefold.envs.types import Verdict
from ninefold.rl.algorithms.advantages import group_advantages
from ninefold.rl.algorithms.metrics import rollout_metrics
from ninefold.rl.algorithms.rewards import reward, training_rewards
from ninefold.rl.rollout.types import Stop, scored
from support.episodes import finished_rollout


@pytest.mark.parametrize(("score", "length", "expected"), [(1, 7, 1), (0, 7, 0), (1, 8, -1), (0, 8, -1)])
def test_the_limit_itself_is_within_the_budget(score, length, expected):
    assert reward(finished_rollout(score, length, budget=7)) == expected


def test_unfinished_at_the_cap_is_minus_one_whatever_the_verifier_said():
    assert reward(finished_rollout(1.0, stop=Stop.CAP)) == -1


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("count", [3, 8])
def test_equal_rewards_give_exactly_zero(normalize, count):
    assert group_advantages([0.1] * count, normalize=normalize) == [0] * count


def test_only_grpo_divides_by_the_deviation():
    assert group_advantages([0, 2, 4]) == [-2, 0, 2]
    assert group_advantages([0, 2, 4], normalize=True) == pytest.approx([-1, 0, 1], abs=1e-5)


def test_a_lost_episode_is_dropped_and_counted():
    rollouts = [finished_rollout(score) for score in (1, 3, 2, None)]
    assert group_advantages([reward(rollout) for rollout in scored(rollouts)]) == [-1, 1, 0]
    assert (rollout_metrics(rollouts)["reward"], rollout_metrics(rollouts)["lost"]) == (2, 1)


def test_a_text_that_no_judge_has_read_is_in_no_score():
    text = finished_rollout()
    text.task, text.verdict = replace(text.task, env="writing"), Verdict(1.0, provisional=True)
    assert rollout_metrics([text, finished_rollout(0.0)])["score"] == 0
    assert "score" not in rollout_metrics([text])


@pytest.mark.parametrize(("wrong", "expected"), [(0.25, [0.25, 0, -1]), (-0.5, [-0.5, -0.5, -1]), (-7, [-7, -7, -7])])
def test_neither_a_crash_nor_an_overrun_beats_a_wrong_answer(wrong, expected):
    crashed = finished_rollout()
    crashed.fail("it raised")
    group = [finished_rollout(wrong), crashed, finished_rollout(1.0, budget=1)]
    assert training_rewards([*group, finished_rollout(-99, group=1)]) == [*expected, -99]


def test_group_shares():
    lengths = {0: (9, 9), 1: (2, 9), 2: (2, 2), 3: (2, 9)}
    metrics = rollout_metrics(
        [finished_rollout(1.0, n, group=group, budget=5) for group, pair in lengths.items() for n in pair]
    )
    assert (metrics["score"], metrics["reward"], metrics["over_budget"]) == (1, 0, 0.5)
    assert (metrics["groups_all_equal"], metrics["groups_all_over_budget"]) == (0.5, 0.25)
