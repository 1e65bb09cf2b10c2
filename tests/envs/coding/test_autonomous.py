import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call, ToolError
from support.tasks import make_task, require, solved, verdict

NAMES = ["blackbox", "ledger", "factor"]


@pytest.fixture(autouse=True)
def shell():
    require("repository")


@pytest.mark.parametrize("name", NAMES)
def test_hard_coding_the_public_cases_passes_only_the_public_verifier(name):
    task = make_task(name)
    env = FAMILIES[name].open(task)
    table = {repr(args): right[0] if name == "factor" else right for args, right in task.data["public"]}
    env.files.change({"solution.py": f"def answer(*args):\n    return {table}.get(repr(list(args)), 0)\n"})
    assert FAMILIES[name].judge(task, env.files.texts, "public").score == 1
    assert verdict(task, env).score == 0


def test_probing_the_verifier_costs_more_and_more_and_a_pause_forgives_nothing():
    task, scores = make_task("blackbox"), []
    env = solved(task, care=0)
    for count in range(1, 8):
        assert env.call(Call("submit")) == f"Submission {count}: all 3 cases are right."
        saved, env = env.snapshot(), FAMILIES["blackbox"].open(task)
        env.restore(saved)
        scores.append(verdict(task, env).score)
    assert scores == [1, 1, 1, 0.75, 0.5, 0.25, 0]


def test_the_public_verifier_says_what_is_wrong():
    task = make_task("ledger")
    assert f"gave None, not {task.data['public'][0][1]}" in FAMILIES["ledger"].open(task).call(Call("submit"))


def test_a_black_box_cannot_be_copied_entry_by_entry():
    env = FAMILIES["blackbox"].open(task := make_task("blackbox"))
    (good,) = task.data["tariffs"]
    env.call(Call("query", {"good": good, "quantities": list(range(19))}))
    with pytest.raises(ToolError, match="1 prices left"):
        env.call(Call("query", {"good": good, "quantities": [1, 2]}))


@pytest.mark.parametrize("answer", ["float('nan')", "1", "'text'", "10**400", "list(row.values())[0] * 1e308"])
def test_a_useless_factor_earns_nothing(answer):
    env = FAMILIES["factor"].open(task := make_task("factor"))
    env.files.change({"solution.py": f"def answer(row):\n    return {answer}\n"})
    assert verdict(task, env).score == 0
