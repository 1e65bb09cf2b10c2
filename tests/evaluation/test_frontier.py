"""The cold start's frontier, on samples that can be worked by hand."""

import pytest

from ninefold.evaluation.frontier import frontier, later_columns, score_at, start_columns
from ninefold.evaluation.results import EpisodeResult, EvalResult


def episodes(**tasks):
    """Each task has a (tokens, score) for each sample, and then perhaps False, if it was cut off."""
    return [
        EpisodeResult(key, "env", "style", score, score == 1, tokens, all(finished), 0, 0, 0, 0, 0, 0)
        for key, samples in tasks.items()
        for tokens, score, *finished in samples
    ]


def result(greedy=(), **tasks):
    return EvalResult("agents", "max", "seen", episodes(**tasks), list(greedy))


def test_a_check_that_matters_on_half_the_tasks_gives_a_line_which_knowing_when_beats():
    cold_start = result(safe=[(10, 1), (20, 1)], trap=[(10, 0), (20, 1)])
    assert start_columns(cold_start) == {
        "frontier_corners": [[10, 0.5], [20, 1]],
        "frontier_pass_at": {"1": 0.75, "2": 1},
    }
    assert later_columns(cold_start, result(safe=[(10, 1)], trap=[(20, 1)]), 15) == {"frontier": 0.75}
    assert later_columns(cold_start, result(trap=[(15, 1)]), 15) == {"frontier": 0.5}
    assert later_columns(cold_start, result(other=[(15, 1)]), 15) == {}


def test_no_filter_chooses_by_score():
    samples = result(a=[(10, 0), (10, 1)], b=[(10, 1), (10, 0)])
    assert frontier(samples, "ab") == [(10, 0.5)]


def test_a_cap_on_length_spends_tokens_where_they_are_cheap():
    samples = result(a=[(2, 0), (4, 1)], b=[(2, 0), (20, 1)])
    assert frontier(samples, "ab") == [(2, 0), (3, 0.5), (12, 1)]


def test_a_cut_off_sample_is_passed_over():
    samples = result(a=[(2, 0), (8, 1), (30, 0, False)], b=[(2, 0), (4, 0), (8, 1)])
    assert frontier(samples, "ab")[-1] == (8, 1)


def test_greedy_decoding_counts_and_the_ends_are_level():
    corners = frontier(result(episodes(a=[(6, 0.9)]), a=[(4, 0.2), (5, 0.3), (9, 0.8)]), "a")
    assert corners == [(4, 0.2), (6, 0.9)]
    assert [score_at(corners, tokens) for tokens in (1, 5, 50)] == pytest.approx([0.2, 0.55, 0.9])
