import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.policy_gradient import JointConfig, PolicyGradient, Problems, RlConfig, _log, joint_schedule
from ninefold.rl.rollout.domains import DomainConfig, ExpertConfig
from support.episodes import ended
from support.runs import smoke_plan


def course():
    with smoke_plan().workbench() as bench:
        return PolicyGradient(bench, RlConfig(), {"coding": Problems([], Budgets({}, {}))}, {("coding", "low"): [1.0]})


def test_advantages_use_the_override_and_leave_out_lost_episodes_and_equal_groups():
    varied = [ended(1, 2, budget=3), ended(1, 4, budget=3), ended(0, 3, budget=3), ended(None)]
    lesson = course().weigh([*varied, ended(1, group=1), ended(1, group=1)])
    assert [row.advantages for row in lesson.rows] == [[1] * 2, [-1] * 4, [0] * 3]


def test_a_step_whose_only_whole_group_is_lost_teaches_nothing():
    lesson = course().weigh([ended(None)] * 2)
    assert (lesson.rows, lesson.metrics["lost"]) == ([], 2)


def test_groups_that_stay_wholly_over_budget_bring_a_warning(monkeypatch):
    warnings, starving = [], course()
    monkeypatch.setattr(_log, "warning", lambda message, *values: warnings.append(message % values))
    for _ in range(5):
        assert not warnings
        assert starving.weigh([ended(1, 9, budget=3)] * 2).rows == []
    assert "Raise domains.coding.experts.low.tau" in warnings[0]


def test_the_joint_model_follows_each_chain_as_far_as_each_efforts_expert():
    experts = {"max": ExpertConfig(1, 4.0), "high": ExpertConfig(2, 2.0, anneal_share=1), "low": ExpertConfig(1, 1.0)}
    domains = {"d": SimpleNamespace(config=DomainConfig(experts=experts))}
    bench = SimpleNamespace(domains=domains, efforts=experts, cells=[("d", effort) for effort in experts])
    assert list(joint_schedule(bench, JointConfig()).values()) == [[4, 4, 4, 4], [4, 3, 2, 2], [4, 3, 2, 1]]
    assert joint_schedule(bench, JointConfig(8))["d", "low"] == [4, 4, 3, 3, 2, 2, 1, 1]
    assert joint_schedule(bench, JointConfig(1))["d", "low"] == [1]


@pytest.mark.parametrize(("budgets", "limits"), [(True, [20, 10, 5] * 3), (False, [None] * 9)])
def test_a_joint_step_sets_each_task_at_every_effort_with_that_efforts_budget(budgets, limits):
    with smoke_plan().workbench() as bench:
        bench = replace(bench, pool=SimpleNamespace(run=lambda _, rollouts, __: [finish(r) for r in rollouts]))
        tasks = {domain: bench.tasks(domain, "train", 4) for domain in bench.domains}
        pools = {domain: Problems(own, Budgets({task.key: 10 for task in own}, {})) for domain, own in tasks.items()}
        taus = dict(zip(bench.cells, itertools.cycle([[2], [1], [0.5]])))
        firsts = PolicyGradient(bench, RlConfig(9, 2, budgets=budgets), pools, taus).collect(0)[::2]
    assert [(rollout.domain, rollout.effort) for rollout in firsts] == bench.cells
    assert len({(rollout.task.key, rollout.harness) for rollout in firsts}) == 3
    assert [rollout.limits.budget for rollout in firsts] == limits


def finish(rollout):
    return replace(rollout, stop=ended().stop)
