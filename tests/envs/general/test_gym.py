import random

import pytest

from ninefold.envs.general.gym import Gym, GymConfig
from ninefold.envs.sandboxes.shells import LOCAL
from ninefold.errors import InputError
from support.tasks import require


def gym(name):
    family = Gym(GymConfig([name]), LOCAL)
    task = family.generate(random.Random(0), 1)
    return task.data["answer"], lambda reply: family.verify(task, {"reply": reply}).score


def test_containing_the_answer_earns_nothing():
    answer, score = gym("leg_counting")
    assert [score(r) for r in (f"So.\nAnswer: {answer}", f"Answer: {answer} or 1", f"Answer: 1{answer}")] == [1, 0, 0]


def test_bold_marks_and_a_full_stop_are_no_part_of_the_answer():
    answer, score = gym("leg_counting")
    assert [score(r) for r in (f"**Answer:** {answer}.", f"Answer: **{answer}**", f"Answer: {answer}.5")] == [1, 1, 0]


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


def test_what_cannot_be_set_or_judged_is_refused(no_bubblewrap):
    Gym(GymConfig(), LOCAL).check()
    for name, reason in (("nonesuch", "cannot use 'nonesuch'"), ("countdown", "bubblewrap")):
        with pytest.raises(InputError, match=f"gym.datasets: .*{reason}"):
            Gym(GymConfig([name]), LOCAL).check()
