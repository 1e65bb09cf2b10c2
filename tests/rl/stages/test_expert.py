from types import SimpleNamespace

from ninefold.rl.budgets import Budgets
from ninefold.rl.stages.expert import Reinforcement, RlConfig, _log
from support import ended


def course():
    bench = SimpleNamespace(seed=0, sample=None, judge=None, policy=SimpleNamespace(version=1))
    return Reinforcement(bench, RlConfig(), ("coding", "low"), [], Budgets({}, {}), [1.0])


def test_advantages_use_the_override_and_leave_out_crashes_and_equal_groups():
    varied = [ended(1, 2, budget=3), ended(1, 4, budget=3), ended(0, 3, budget=3), ended(None)]
    lesson = course().weigh([*varied, ended(1, group=1), ended(1, group=1)])
    assert [row.advantages for row in lesson.rows] == [[1] * 2, [-1] * 4, [0] * 3]


def test_a_step_whose_only_whole_group_crashed_teaches_nothing():
    lesson = course().weigh([ended(None)] * 2)
    assert (lesson.rows, lesson.metrics["crashed"]) == ([], 2)


def test_groups_that_stay_wholly_over_budget_bring_a_warning(monkeypatch):
    warnings, starving = [], course()
    monkeypatch.setattr(_log, "warning", lambda message, *values: warnings.append(message % values))
    for _ in range(5):
        assert not warnings
        assert starving.weigh([ended(1, 9, budget=3)] * 2).rows == []
    assert "Raise domains.coding.experts.low.tau" in warnings[0]
