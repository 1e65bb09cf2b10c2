import pytest

from ninefold.harnesses.harness import Harness
from ninefold.harnesses.state import HarnessState
from ninefold.rl.algorithms.budgets import BudgetConfig, Budgets, estimate
from ninefold.rl.algorithms.tau_schedule import multiplier
from ninefold.rl.rollout.domains import ExpertConfig
from ninefold.rl.rollout.types import Stop
from support.agents import program_harness
from support.episodes import finished_rollout


def test_b0_is_a_percentile_of_correct_finished_samples():
    samples = [
        finished_rollout(1, 4),
        finished_rollout(1, 6),
        finished_rollout(1, 20),
        finished_rollout(0, 50),
        finished_rollout(1, 90, stop=Stop.CAP),
        finished_rollout(None, 70),
    ]
    assert estimate(samples, BudgetConfig(percentile=50)).base == {"task": 6}
    assert estimate(samples, BudgetConfig(percentile=100)).base == {"task": 20}


def test_a_program_has_a_b0_of_its_own(tmp_path):
    program = program_harness()
    both = [finished_rollout(1, 10), finished_rollout(1, 300, harness=program)]
    only = [finished_rollout(1, 200, key="other", harness=program)]
    estimate(both, BudgetConfig()).extended(estimate(only, BudgetConfig())).save(tmp_path)
    budgets = Budgets.load(tmp_path)
    limits = [budgets.limit(key, style, 2) for key in ("task", "other") for style in (program.style, "hermes/exact")]
    assert limits == [600, 20, 400, 400]


def test_a_programs_short_failures_do_not_set_its_budget():
    program = program_harness()
    budgets = estimate([finished_rollout(1, 500), finished_rollout(0, 18, harness=program)], BudgetConfig())
    assert budgets.limit("task", program.style, 2) == 1000


def test_b0_has_a_floor():
    assert estimate([finished_rollout(1, 0)], BudgetConfig(floor=2)).base == {"task": 2}


def test_an_unsolved_problem_takes_its_levels_median_or_else_its_own_length():
    solved = [finished_rollout(1, length, key=f"solved {length}") for length in (4, 8, 30)]
    budgets = estimate(
        [*solved, finished_rollout(0, 3, key="same level"), finished_rollout(0, 11, key="harder", level=2)],
        BudgetConfig(),
    )
    assert (budgets.base["same level"], budgets.base["harder"], budgets.fallbacks) == (8, 11, 2)


def test_a_wordy_format_gets_a_larger_budget(tmp_path):
    samples = [finished_rollout(1, 30), finished_rollout(1, 50, harness=Harness("wordy", "", "qwen_xml"))]
    for sample in samples:
        sample.state = HarnessState(turns=3)
    estimate(samples, BudgetConfig()).save(tmp_path)
    assert [Budgets.load(tmp_path).limit("task", name, 1.0) for name in ("hermes/exact", "qwen_xml/exact")] == [30, 50]


@pytest.mark.parametrize(("tau", "b0", "limit"), [(0.7, 10, 7), (0.29, 100, 29), (0.7, 11, 7), (2, 3, 6)])
def test_the_limit_does_not_depend_on_float_rounding(tau, b0, limit):
    assert Budgets({"task": b0}, {}).limit("task", "hermes", tau) == limit


def test_the_multiplier_anneals_from_the_previous_experts_and_then_holds():
    config = ExpertConfig(steps=8, tau=1.0, anneal_share=0.5)
    assert [multiplier(config, 2.0, step) for step in range(8)] == [1.75, 1.5, 1.25, 1, 1, 1, 1, 1]
