import pytest

from ninefold.cli.printing import listing
from ninefold.evaluation.evaluate import billed
from ninefold.evaluation.results import EpisodeResult, EvalResult, PriceConfig, pass_at_k, summarize
from ninefold.harnesses.tokens.segments import Segment


def episode(key, score, env="relay", tokens=5, **changes):
    return EpisodeResult(key, env, "style", score, score == 1, tokens, True, 100, 1000, 10, 4, 0, 0)._replace(**changes)


def row_of(*episodes, price=None, limit=None):
    return summarize("student", EvalResult("agents", "max", "seen", list(episodes)), price or PriceConfig(), limit)


@pytest.mark.parametrize(("k", "chance"), [(1, 2 / 5), (2, 7 / 10), (3, 9 / 10), (4, 1), (8, 1)])
def test_pass_at_k_is_the_chance_that_k_samples_include_a_pass(k, chance):
    assert pass_at_k([True, False, False, True, False], k) == pytest.approx(chance)


def test_tasks_weigh_the_same_however_many_samples_are_left_and_the_interval_counts_tasks():
    row = row_of(episode("a", 1), episode("a", 0), episode("a", 0.5), episode("b", 0))
    assert (row["score"], row["n"]) == (0.25, 2)
    assert row["pass_at"] == pytest.approx({"1": 1 / 6, "2": 1 / 3, "3": 1 / 2})
    assert row["ci"] == pytest.approx([0.027, 0.802], abs=0.001)


def test_scores_may_have_any_scale():
    row = row_of(episode("a", -1), episode("b", 2), episode("c", 5))
    assert (row["score"], row["ci"]) == (2, pytest.approx([2 - 1.96 * 3**0.5, 2 + 1.96 * 3**0.5]))


def test_crashed_episodes_count_in_n_and_lost_ones_do_not():
    result = EvalResult("agents", "max", "seen", [episode("a", 1), episode("b", 0, crashed=True)], lost=3)
    row = summarize("student", result, PriceConfig())
    assert (row["score"], row["n"], row["crashed"], row["lost"]) == (0.5, 2, 1, 3)
    assert "1 episodes crashed and score 0, and 3 lost a service" in listing([row])


def test_an_overrun_keeps_its_score_and_loses_its_score_in_budget():
    episodes = episode("a", 1), episode("b", 1, tokens=6), episode("c", 1, finished=False), episode("d", 0)
    row = row_of(*episodes, limit=lambda *_: 5)
    assert (row["score"], row["score_in_budget"], row["over_budget"]) == (0.75, 0.25, 0.5)


def test_cost_is_for_a_task_at_prices_for_a_million_tokens():
    assert row_of(episode("a", 1), price=PriceConfig(3, 0.3, 15))["cost"] == pytest.approx(750e-6)
    assert "cost" not in row_of(episode("a", 1))


def test_each_turn_pays_for_what_is_new_and_reads_the_rest_from_a_cache():
    # A prompt of 3, a turn of 2, a result of 4, a turn of 1, and a result that nobody reads; then a new context.
    segments = [Segment(kinds=[0, 0, 0, 3, 4, 0, 0, 0, 0, 2, 0, 0]), Segment(kinds=[0, 0, 1, 2])]
    assert billed(segments) == (3 + 4 + 2, 5, 2 + 1 + 2)


def test_the_listing_has_each_environment_of_a_mix_and_the_process_measures():
    row = row_of(episode("a", 1, malformed_calls=1), episode("b", 0, env="hr", repeated_calls=3))
    heading, whole, *parts = (line.split() for line in listing([row]).splitlines())
    assert dict(zip(heading[-5:], whole[-5:], strict=True)) == {
        "calls": "4.00",
        "malformed": "0.50",
        "repeated": "1.50",
        "tokens": "5.0",
        "n": "2",
    }
    assert [part[:2] for part in parts] == [["hr", "0.000"], ["relay", "1.000"]]
