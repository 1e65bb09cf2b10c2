import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ninefold import InputError
from ninefold.rl.algorithms.advantages import AdvantageConfig, advantage_rule
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.algorithms.policy_gradient import (
    JointConfig,
    PolicyGradient,
    Problems,
    RlConfig,
    budgeted_rollouts,
    joint_steps,
)
from ninefold.rl.algorithms.stalls import StallMonitor
from ninefold.rl.algorithms.tau_schedule import joint_taus
from ninefold.rl.rollout.domains import DomainConfig, ExpertConfig
from support.episodes import finished_rollout
from support.runs import smoke_plan


def algorithm(monitor=None, **settings):
    config = RlConfig(**settings)
    advantages = advantage_rule(config.advantage, "centred")
    return PolicyGradient(
        config, Objective(LossConfig(), None), advantages, {("coding", "low"): [1.0]}, {}, None, monitor
    )


def late_tokens_count_more(group, power):
    return [[each.reward * place**power for place in range(len(each.tokens))] for each in group]


def best_of_group(group):
    return [max(each.score for each in group)]


def test_a_users_advantage_gets_whole_rollouts_and_may_give_each_token_its_own():
    group = [finished_rollout(2, 2), finished_rollout(1, 2, budget=1)]
    group[0].segments += finished_rollout(length=1).segments
    own = AdvantageConfig(_target_=f"{__name__}.late_tokens_count_more", arguments={"power": 2})
    batch = algorithm(advantage=own).build_batch(group, 0)
    assert [sample.advantages for sample in batch.samples] == [[0, 2], [8], [0, -1]]
    with pytest.raises(InputError, match=r"rl\.advantage: must return, for each trajectory"):
        algorithm(advantage=AdvantageConfig(_target_=f"{__name__}.best_of_group")).build_batch(group, 0)


def test_equal_groups_can_be_kept():
    assert len(algorithm(equal_groups="keep").build_batch([finished_rollout()] * 2, 0).samples) == 2


def test_advantages_use_the_override_and_leave_out_lost_episodes_and_equal_groups():
    varied = [
        finished_rollout(1, 2, budget=3),
        finished_rollout(1, 4, budget=3),
        finished_rollout(0, 3, budget=3),
        finished_rollout(None),
    ]
    batch = algorithm().build_batch([*varied, finished_rollout(1, group=1), finished_rollout(1, group=1)], 0)
    assert [sample.advantages for sample in batch.samples] == [[1] * 2, [-1] * 4, [0] * 3]


def test_a_step_whose_only_whole_group_is_lost_teaches_nothing():
    batch = algorithm().build_batch([finished_rollout(None)] * 2, 0)
    assert (batch.samples, batch.metrics["lost"]) == ([], 2)


def test_groups_that_stay_wholly_over_budget_bring_a_warning(caplog):
    starving = algorithm(StallMonitor(smoke_plan().domains["coding"], "low"))
    caplog.clear()
    for _ in range(5):
        assert not caplog.messages
        assert starving.build_batch([finished_rollout(1, 9, budget=3)] * 2, 0).samples == []
    assert "Raise domains.coding.experts.low.tau" in caplog.messages[0]


def test_the_joint_model_follows_each_chain_as_far_as_each_efforts_expert():
    experts = {"max": ExpertConfig(1, 4.0), "high": ExpertConfig(2, 2.0, anneal_share=1), "low": ExpertConfig(1, 1.0)}
    domains = {"d": DomainConfig(experts=experts)}

    def taus(config):
        return joint_taus(domains, list(experts), joint_steps(config, domains))

    assert list(taus(JointConfig()).values()) == [[4, 4, 4, 4], [4, 3, 2, 2], [4, 3, 2, 1]]
    assert taus(JointConfig(8))["d", "low"] == [4, 4, 3, 3, 2, 2, 1, 1]
    assert taus(JointConfig(1))["d", "low"] == [1]


@pytest.mark.parametrize(("budgets", "limits"), [(True, [20, 10, 5] * 3), (False, [None] * 9)])
def test_a_joint_step_sets_each_task_at_every_effort_with_that_efforts_budget(budgets, limits):
    prompts = smoke_plan().prompts
    generator = SimpleNamespace(generate=lambda rollouts, _: [finish(rollout) for rollout in rollouts])
    tasks = {domain: prompts.tasks(domain, "train", 4) for domain in prompts.domains}
    problems = {domain: Problems(own, Budgets({task.key: 10 for task in own}, {})) for domain, own in tasks.items()}
    taus = dict(zip(prompts.cells, itertools.cycle([[2], [1], [0.5]])))
    firsts = budgeted_rollouts(RlConfig(9, 2, budgets=budgets), prompts, generator, problems, taus).take(0)[::2]
    assert [(rollout.domain, rollout.effort) for rollout in firsts] == prompts.cells
    assert len({(rollout.task.key, rollout.harness) for rollout in firsts}) == 3
    assert [rollout.limits.budget for rollout in firsts] == limits


def finish(rollout):
    return replace(rollout, stop=finished_rollout().stop)
