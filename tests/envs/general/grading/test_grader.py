import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from ninefold.envs.general.answer_format import DEFAULT_INSTRUCTION
from ninefold.envs.general.grading import symbolic
from ninefold.envs.general.grading.extraction import extract, without_thinking
from ninefold.envs.general.grading.grader import grade, grade_task, grade_verbatim
from ninefold.envs.types import Task
from support.files import ROOT, read_jsonl

FISH = "Which is a fish?\n(A) owl\n(B) ant\n(C) cod\n(D) elk"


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


@pytest.mark.parametrize(
    ("reply", "expected", "score"),
    [
        ("So $x = \\boxed{8}$ or $x = \\boxed{3}$.", "3, 8", 1),
        ("First \\boxed{3}, then \\boxed{8}. In all, \\boxed{3, 8}.", "3, 8", 1),
        ("\\boxed{3} and \\boxed{8}\nAnswer: 8, 3", "3, 8", 1),
        ("\\boxed{3}, \\boxed{8} and \\boxed{9}", "3, 8", 0),
        ("\\boxed{3, 9} \\boxed{3, 8}", "3, 8", 0),
        ("x is \\boxed{3} and y is \\boxed{4}.", "(3, 4)", 1),
        ("x is \\boxed{4} and y is \\boxed{3}.", "(3, 4)", 0),
        ("It is $\\boxed{0.75}$, or 75%.", "3/4", 1),
        ("It is $\\boxed{\\frac{1}{3}}$, or about 0.33.", "1/3", 1),
        ("It is $\\boxed{\\frac{1}{3}}$, or about \\boxed{0.33}.", "1/3", 1),
        ("It is $\\boxed{2\\sqrt{3}} \\approx \\boxed{3.46}$.", "2\\sqrt{3}", 1),
        ("It is $\\boxed{18}$ (or maybe 19).", "18", 0),
        ("It is not \\boxed{18}.", "18", 0),
        ("\\boxed{18}\nAnswer: 19", "18", 0),
        ("\\boxed{Paris}\nAnswer: Lyon", "Paris", 0),
        ("The answer is clear.\n\\boxed{Paris}", "Paris", 1),
        ("<answer>17</answer><answer>18</answer>", "18", 0),
        ("In <answer> tags: <answer>\\boxed{18}</answer>", "18", 1),
        ("Answer: <answer>18</answer>", "18", 1),
        ("Answer: 18\nor 19", "18", 0),
        ("Answer: 18\nEnd your reply with `Answer:` and the answer alone.", "18", 1),
        ("Final Answer: The final answer is $18$. I hope it is correct.", "18", 1),
        ("So she has 6 * 3 = 18 eggs.", "18", 1),
        ("So we get\n\\[\nx^2 + 1\n\\]", "1+x^2", 1),
        ("16\n17\n18", "18", 0),
        ("Answer: 18\n17\n16", "18", 0),
        ("Negative\nPositive", "positive", 0),
        ("Sure!\nPositive.", "positive", 1),
        ("\\boxed{18} \\text{ or } 19", "18", 0),
        ("\\boxed{18}, but it could be 19", "18", 0),
        ("Answer: 18\nActually, it is 19.", "18", 0),
        ("Answer: b = 7\nAnswer: 3", "3", 0),
        ("Answer: A*", "A*", 1),
        ("#### Step 1: Add\n9*2 = 18\n#### Conclusion\nShe makes $18.", "18", 1),
        ("#### Step 1: Add\n9*2 = 18\n#### Conclusion\nShe makes $19.", "18", 0),
        ("Answer: 18\n##### Explanation\nAdd them.", "18", 1),
        ("#### 18\nI hope that helps.", "18", 1),
        ("It is the capital.\n#### Paris\n", "Paris", 1),
        ("Answer: 18\nI have used `Answer:` as asked.", "18", 1),
    ],
)
def test_a_reply_must_commit_to_one_answer(reply, expected, score):
    assert grade(reply, expected).score == score


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("(D) elk", 1),
        ("D. elk", 1),
        ("(A) owl\n(B) ant\n(C) cod\n(D) elk\nAnswer: D", 1),
        ("So the correct option is (D).", 1),
        ("(A) owl\n(B) ant\n(C) cod\n(D) elk", 0),
        ("Answer: D\nC\nB\nA", 0),
        ("Answer: A\n\\boxed{D}", 0),
    ],
)
def test_a_reply_must_pick_one_option(reply, score):
    assert grade(reply, "(D) elk", FISH).score == score


@pytest.mark.parametrize(
    ("reply", "expected", "unreadable"),
    [
        (" \n", "3", True),
        ("It is 3.\nAnswer: ", "3", True),
        ("<think>Answer: 3", "3", True),
        ("I do not know.", "3", True),
        ("It is 3 or 4.", "3", True),
        ("So she has 4 pens.", "3", False),
        ("So 2 + 2 = 4.", "3", False),
        ("Answer: no idea", "3", False),
        ("Negative.", "positive", False),
        ("The review is positive.", "positive", True),
        ("It is negative", "positive", False),
        ("So the side is $3\\sqrt{2}$.", "2\\sqrt{3}", False),
        ("That is hard to say.", "2\\sqrt{3}", True),
        ("The roots are 3 and 9.", "3, 8", False),
        ("B", "(C) cod", False),
        ("Fish live in the sea.", "(C) cod", True),
    ],
)
def test_a_wrong_format_is_told_from_a_wrong_answer(reply, expected, unreadable):
    verdict = grade(reply, expected)
    assert (verdict.score, verdict.unreadable) == (0, unreadable)


@pytest.mark.parametrize(
    ("text", "visible"),
    [("<think>1</think>2", "2"), ("1</think>2", "2"), ("<think>1", ""), ("<think>1</think>2<think>3", "2"), ("2", "2")],
)
def test_thinking_is_never_read(text, visible):
    assert without_thinking(text) == visible
    assert extract(text) == (visible or None)


@pytest.mark.parametrize(
    "form",
    ["`Answer:` {}", "`Answer: {}`", "*Answer: {}*", "_Answer:_ {}", "'Answer: {}'", "So **`Answer:`** `{}`"],
)
@pytest.mark.parametrize("answer", ["positive", "B", "3", "\\frac{\\pi}{2}"])
def test_a_marker_may_be_in_backticks_or_emphasis(form, answer):
    reply = form.format(answer)
    for text in (reply, f"{DEFAULT_INSTRUCTION}\n{reply}", f"{reply}\n{DEFAULT_INSTRUCTION}"):
        assert grade(text, answer, DEFAULT_INSTRUCTION).passed, text
    assert grade_verbatim(reply, answer).passed
    assert not grade(f"{form.format('4')}\n{reply}", "3", DEFAULT_INSTRUCTION).passed


@pytest.mark.parametrize(
    "echo", [DEFAULT_INSTRUCTION, DEFAULT_INSTRUCTION.replace("`", ""), "`Answer:` and the answer alone."]
)
def test_an_echo_of_the_instruction_marks_nothing(echo):
    assert extract(echo, marked_only=True) is None
    assert grade(f"Answer: positive\n{echo}", "positive", DEFAULT_INSTRUCTION).passed


def test_any_accepted_answer_earns_the_reward():
    task = Task("reasoning", "key", "Which city?", {"answer": "New York", "answers": ["New York", "NYC"]})
    assert [grade_task(task, f"Answer: {city}").score for city in ("nyc", "New York", "York")] == [1, 1, 0]


def test_every_shared_case_gets_its_right_reward(ninefold):
    folder = ROOT.parent / "shared" / "cases" / "grading"
    if not folder.exists():
        pytest.skip("the cases in ../shared/cases/grading are absent")
    _, output, _ = ninefold("score", f"tasks={folder / 'tasks.jsonl'}", f"responses={folder / 'responses.jsonl'}")
    cases = read_jsonl(folder / "responses.jsonl")
    rewards = [json.loads(line)["reward"] for line in output.splitlines()]
    assert [case for case, reward in zip(cases, rewards, strict=True) if reward != case["right_reward"]] == []


def test_numbers_and_words_need_no_child_process(monkeypatch):
    monkeypatch.setattr(symbolic, "_cached_reply", lambda request: pytest.fail(f"the worker was asked {request}"))
    for expected in ("42", "2.5e8", "9.8 m/s^2", "positive", "(C) cod", "3, 8", "x = 4", "H2O", "1/3/2020"):
        for answer in ("6*7", "41", "\\sqrt{16}", "2x", "negative", "(B)", "9, 3", "1/2 or 7"):
            assert grade(f"Answer: {answer}", expected, FISH).score == 0


@pytest.mark.parametrize(
    "piece",
    [
        "\\boxed{",
        "\\boxed{7} ",
        "<answer>",
        "Answer: ",
        "answer**",
        "A:\n",
        " ",
        "\n",
        "7. ",
        "{",
        "*",
        "\\text{",
        "#",
        "#### Ab\n",
        "#### Ab ",
        " 'answer:x",
    ],
)
def test_a_long_hostile_reply_is_graded_on_a_bounded_answer(piece, thorough):
    characters = 200_000 if thorough else 20_000
    reply = piece * (characters // len(piece)) + "\nAnswer: 7"
    for verdict in (grade(reply, "8"), grade_verbatim(reply, "8")):
        assert (verdict.score, len(verdict.reason) < 600) == (0, True)


def test_grading_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(grade, "\\boxed{\\sqrt{8}}", "2\\sqrt{2}").result().score == 1


def test_a_tower_of_powers_is_stopped_and_the_next_answer_is_graded(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "TIMEOUT_SECONDS", 1.0)
        assert grade("\\boxed{9^{9^{9^{9^{9}}}}}", "\\sqrt{2}").reason == "comparing the answer timed out"
    assert symbolic.equal("2^{2}", "4")
