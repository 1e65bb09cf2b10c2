from concurrent.futures import ThreadPoolExecutor

import pytest

from ninefold.envs.general import symbolic
from ninefold.envs.general.answers import grade


@pytest.mark.parametrize(
    ("reply", "expected", "score"),
    [
        ("First 3, then 4.\n#### 1,200", "1200", 1),
        ("The answer is $18.00 a day.", "18", 1),
        ("**Answer:** -3", "-3", 1),
        ("Answer: 3", "-3", 0),
        ("Answer: 3 or 4", "3", 0),
        ("Answer: 3\nNo, wait.\nAnswer: 4", "3", 0),
        ("So \\boxed{\\frac{2}{4}}.", "0.5", 1),
        ("\\boxed{(x+1)^2}", "x^2+2x+1", 1),
        ("\\boxed{(x+1)^2}", "x^2+1", 0),
        ("Answer: paris", "Paris", 1),
        ("Answer: The queen.", "queen", 1),
        ("Answer: 21", "21 days", 1),
        ("Answer: 21 weeks", "21 days", 0),
        ("Answer: 2", "2 million", 0),
        ("Answer: A B", "B", 0),
        ("", "3", 0),
        ("Answer: " + "9" * 5000, "3", 0),
    ],
    ids=range(17),
)
def test_grading(reply, expected, score):
    assert grade(reply, expected).score == score


def test_grading_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(grade, "\\boxed{\\sqrt{16}}", "4").result().score == 1


def test_a_tower_of_powers_is_stopped_and_the_next_answer_is_graded():
    assert grade("\\boxed{9^{9^{9^{9^{9}}}}}", "4").reason == "comparing the answer timed out"
    assert symbolic.equal("2^{2}", "4")
