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
        ("A: 1,000", "1000", 1),
        ("\\boxed{1{,}000}", "1,000", 1),
        ("Answer: 1\u202f000.", "1000", 1),
        ("#### $18.00", "18", 1),
        ("Answer: 18", "$18.00", 1),
        ("\\boxed{\\$18.00}", "18", 1),
        ("Answer: 1/2", "0.5", 1),
        ("Answer: .5", "1/2", 1),
        ("Answer: 1 1/2 cups", "1.5", 1),
        ("Answer: 1/3", "0.33", 0),
        ("Answer: 60 km/h", "60", 1),
        ("Answer: 5kg", "5 kg", 1),
        ("\\boxed{12\\text{ cm}^2}", "12", 1),
        ("Answer: 50%", "50", 1),
        ("Answer: 50%", "0.5", 1),
        ("Answer: \u22124 \u00b0C", "-4", 1),
        ("Answer: 2 million", "2,000,000", 1),
        ("Answer: 2 million", "2", 0),
        ("Answer: 2x", "2", 0),
        ("Answer: 2 pi", "2", 0),
        ("Answer: 3-4", "3", 0),
        ("The answer is **18**.", "18", 1),
        ("Answer: (B)", "B", 1),
        ("Answer: (A)", "B", 0),
        ("So she makes 18 dollars a day!", "18", 1),
        ("#### Step 1\nAdd them.\n#### 18", "18", 1),
        ("The answer is 18.\n\\boxed{18.0}", "18", 1),
        ("A: 3\nB: 4\nAnswer: B", "B", 1),
        ("\\boxed{17} \\boxed{18}", "18", 0),
        ("\\boxed{18} or 19", "18", 0),
        ("17 or \\boxed{18}", "18", 0),
        ("\\boxed{17, 18}", "18", 0),
        ("#### 17\n#### 18", "18", 0),
        ("A: 17\nA: 18", "18", 0),
        ("#### 17\n\\boxed{18}", "18", 0),
        ("The answer is 17. The answer is 18.", "18", 0),
        ("Answer: Lyon\nAnswer: Paris", "Paris", 0),
        ("Answer: 18 or nineteen", "18", 0),
        ("Answer: 1/3 or 1/2", "0.5", 0),
        ("Answer: at least 18", "18", 0),
        ("Answer: not 18", "18", 0),
        ("The answer is A.\nThe answer is B.", "B", 0),
        ("#### 1. Add the eggs\n\\boxed{18}", "18", 1),
        ("Answer: Let's see.\nFinal Answer: 18", "18", 1),
        ("#### Final Answer\n18", "18", 1),
        ("The answer is:\n\\[\n18\n\\]", "18", 1),
        ("So she has **18** eggs.", "18", 1),
        ("Answer: B. Paris", "(B) Paris", 1),
        ("Answer: Paris", "(B) Paris", 1),
        ("Answer: b", "(B) Paris", 1),
        ("Answer: (B) Lyon", "(B) Paris", 0),
        ("Answer: (B) or (C)", "B", 0),
        ("Answer: 1", "1-x", 0),
        ("Answer: 2", "2xy", 0),
        ("Answer: x - 1", "x-1", 1),
        ("Answer: 5", "x = 5", 1),
        ("Answer: 1,2", "1, 2", 1),
        ("Answer: 5 ft", "5 feet", 1),
        ("Answer: 5 m", "5 miles", 0),
        ("Answer: 5 cm^2", "5 cm^3", 0),
        ("Answer: 5 km/h", "5 km/s", 0),
        ("Answer: negative 5", "5", 0),
        ("Answer: 0.1", "0.10000000149011612", 1),
        ("Answer: 1/3", "0.333333333333333", 1),
        ("Answer: " + "9" * 5000, "3", 0),
    ],
    ids=lambda value: str(value)[:24],
)
def test_grading(reply, expected, score):
    assert grade(reply, expected).score == score


def test_grading_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(grade, "\\boxed{\\sqrt{16}}", "4").result().score == 1


def test_a_tower_of_powers_is_stopped_and_the_next_answer_is_graded():
    assert grade("\\boxed{9^{9^{9^{9^{9}}}}}", "4").reason == "comparing the answer timed out"
    assert symbolic.equal("2^{2}", "4")
