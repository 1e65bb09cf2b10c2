import dataclasses
import json
import random
import re
from importlib import resources

import pytest

from ninefold.core.errors import InputError
from ninefold.envs.general.gym import Gym, GymConfig
from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.shells import LOCAL_SHELLS
from support.tasks import require


def gym(name):
    family = Gym(GymConfig([name]), LOCAL_SHELLS)
    task = family.generate(random.Random(0), 1)
    return task.data["answer"], lambda reply: family.verify(task, {"reply": reply}).score


def test_containing_the_answer_earns_nothing():
    answer, score = gym("leg_counting")
    assert [score(r) for r in (f"So.\nAnswer: {answer}", f"Answer: {answer} or 1", f"Answer: 1{answer}")] == [1, 0, 0]


def test_bold_marks_and_a_full_stop_are_no_part_of_the_answer():
    answer, score = gym("leg_counting")
    assert [score(r) for r in (f"**Answer:** {answer}.", f"Answer: **{answer}**", f"Answer: {answer}.5")] == [1, 1, 0]


def test_a_number_may_be_written_in_any_way_but_must_be_worked_out():
    answer, score = gym("lcm")
    right = [f"\\boxed{{{answer}}}", f"Answer: {int(answer):,}", f"<answer>{answer}</answer>"]
    wrong = [f"Answer: {answer}*1", f"<think>Answer: {answer}", f"Answer: 1\nAnswer: {answer}"]
    assert [score(reply) for reply in right + wrong] == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    "name",
    "base_conversion caesar_cipher countdown cryptarithm fraction_simplification list_functions mini_sudoku n_queens "
    "number_sorting rotate_matrix spell_backward spiral_matrix string_manipulation time_intervals "
    "tower_of_hanoi word_ladder word_sequence_reversal word_sorting".split(),
)
def test_order_case_and_digits_count_where_they_are_the_puzzle(name):
    family = Gym(GymConfig([name]), LOCAL_SHELLS)
    for seed in range(3):
        task = family.generate(random.Random(seed), 1)
        task = dataclasses.replace(task, data=task.data | {"own_scorer": False})
        answer = task.data["answer"]
        altered = {answer.swapcase(), answer[::-1], f"0{answer}", f"{answer}.0", f"{answer}\n{answer}"}
        altered |= {mark.join(reversed(answer.split(mark))) for mark in (" ", ", ", ",", "\n")}
        for reply in ("So.\nAnswer: {}", "**Answer:**\n```\n{}\n```", "\\boxed{{{}}}", "<answer>\n{}\n</answer>"):
            paid = {text for text in altered | {answer} if family.verify(task, {"reply": reply.format(text)}).passed}
            assert paid == {answer}


@pytest.mark.parametrize(("name", "junk"), [("complex_arithmetic", "nan"), ("gsm_symbolic", "{} or 7")])
def test_a_scorer_that_accepts_junk_is_not_believed(name, junk):
    require("repository")
    answer, score = gym(name)
    assert [score(f"Answer: {given}") for given in (answer, junk.format(answer))] == [1, 0]


def test_a_scorer_that_evaluates_answers_accepts_another_solution_and_runs_in_the_sandbox(tmp_path):
    require("repository")
    answer, score = gym("countdown")
    assert score(f"Answer: ({answer})") == 1
    assert score(f"Answer: {answer} + 1") == 0
    assert score(f"Answer: open({str(tmp_path / 'mark')!r}, 'w')") == 0
    assert not (tmp_path / "mark").exists()


SCORER_TRIALS = """
import json, score
paid = []
for name, answers in json.load(open("trials.json")).items():
    scorer = score.Scorer(name, 3)
    right = scorer._entry["answer"]
    integrand = scorer._entry["metadata"].get("integrand", "")
    answers = [answer.replace("RIGHT", right).replace("INTEGRAND", integrand) for answer in answers]
    paid.append([scorer.is_sound(), *map(scorer.accepts, answers)])
print(json.dumps(paid))
"""


def test_scorers_pay_other_right_answers_and_nothing_for_code_or_junk():
    require("repository")
    forge = """sympify('ex' + 'ec')("import pathlib; pathlib.Path('right').touch()")"""
    # Each dataset has one right answer, and then answers that do no work.
    trials = {
        "n_queens": ["RIGHT", "exit(0)", "open('right', 'w')"],
        "simple_integration": ["1 + RIGHT", "RIGHT or 7", "Integral(INTEGRAND, x)", forge, repr(forge)],
        "polynomial_multiplication": ["0 + RIGHT", forge],
        "puzzle24": ["(RIGHT)", "6*4*1*1", "8*3+1/9", forge],
        "countdown": ["(RIGHT)", "floor(RIGHT)", forge],
        "complex_arithmetic": [" RIGHT", "nan", "nan + nani"],
        "number_sorting": [" RIGHT", *(str(["nan"] * count) for count in range(3, 11))],
        "sokoban": ["RIGHT ", "UDLR"],
    }
    script = resources.files("ninefold.envs.general").joinpath("gym_scorer.py").read_text()
    files = {"score.py": script, "main.py": SCORER_TRIALS, "trials.json": json.dumps(trials)}
    result, left = LOCAL_SHELLS.run("python main.py", SandboxLimits(seconds=120, memory_bytes=2 << 30), files)
    assert "right" not in left
    paid = dict(zip(trials, json.loads(result.output.splitlines()[-1]), strict=True))
    assert paid == {name: [True, True] + [False] * (len(answers) - 1) for name, answers in trials.items()}


@pytest.mark.parametrize("name", ["coin_flip", "number_format", "game_of_life_halting"])
def test_a_plain_value_is_not_left_to_a_scorer_that_pays_for_a_wrong_one(name, no_bubblewrap):
    family = Gym(GymConfig([name]), LOCAL_SHELLS)
    tasks = (family.generate(random.Random(seed), 1) for seed in range(50))
    task = next(task for task in tasks if re.fullmatch(r"\d+\.\d{2,5}|False", task.data["answer"]))
    answer = task.data["answer"]
    wrong = "True" if answer == "False" else f"{float(answer) + 0.01:.6f}"
    assert [family.verify(task, {"reply": f"Answer: {given}"}).score for given in (answer, wrong, "0")] == [1, 0, 0]


def test_what_cannot_be_set_or_judged_is_refused(no_bubblewrap):
    Gym(GymConfig(), LOCAL_SHELLS).check_config()
    for name, reason in (("nonesuch", "cannot use 'nonesuch'"), ("countdown", "bubblewrap")):
        with pytest.raises(InputError, match=f"gym.datasets: .*{reason}"):
            Gym(GymConfig([name]), LOCAL_SHELLS).check_config()
