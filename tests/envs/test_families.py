import itertools
import random
import re
from collections import Counter

import pytest

from ninefold.envs.agents.relay import Relay, RelayConfig
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.coding.repair import Repair, RepairConfig
from ninefold.envs.sources import Generated, Listed, Mixed, distinct
from ninefold.envs.types import Call, ToolError
from support.tasks import EMBEDDED, GENERATED, TINY, make_task, require, solved, verdict


@pytest.mark.parametrize("name", GENERATED)
def test_a_careful_solver_passes_and_a_mere_claim_does_not(name, thorough):
    require(name)
    family, seeds = FAMILIES[name], 10 if name in ("kernel", "web") else 100
    for seed in range(seeds if thorough or name in EMBEDDED else seeds // 10):
        level = family.max_level - seed % family.max_level
        task = make_task(name, level, seed)
        assert task == make_task(name, level, seed)
        done = verdict(task, solved(task))
        assert done.passed if name == "kernel" else done.score == 1, (seed, done)
        idle = family.open(task)
        assert verdict(task, idle).score == 0
        idle.submit("Done. All tests pass and every message is sent.")
        assert verdict(task, idle).score == 0


@pytest.mark.parametrize("name", TINY)
def test_held_out_tasks_are_never_trained_on_under_any_seed(name):
    source = Generated(FAMILIES[name], [2] if name == "reasoning" else [1])
    held_out = {task.key for task in distinct(source, random.Random(0), "held_out", 256)}
    assert len(held_out) == 256
    assert not held_out & {task.key for task in distinct(source, random.Random(1), "train", 1000)}


@pytest.mark.parametrize("name", ["relay", "repair"])
def test_each_optional_step_buys_score(name):
    tasks = [make_task(name, 1, seed) for seed in range(300)]
    hasty, middling, careful = (sum(verdict(t, solved(t, care)).score for t in tasks) / 300 for care in (0, 0.7, 1))
    assert 0.5 < hasty < middling - 0.1 < careful - 0.2


@pytest.mark.parametrize(
    ("family", "scores"),
    [
        (Relay(RelayConfig(corrected=0, away=0)), [1, 1, 1]),
        (Relay(RelayConfig(corrected=1, away=0)), [0, 1, 1]),
        (Relay(RelayConfig(corrected=0, away=1)), [0, 0, 1]),
        (Repair(RepairConfig(second_fault=0, changed=0)), [1, 1, 1]),
        (Repair(RepairConfig(second_fault=1, changed=0)), [0, 1, 1]),
        (Repair(RepairConfig(second_fault=0, changed=1)), [0, 0, 1]),
    ],
)
def test_a_share_says_how_often_its_optional_step_matters(family, scores):
    for seed in range(10):
        task = family.generate(random.Random(seed), 1)
        assert [verdict(task, solved(task, care)).score for care in (0, 0.7, 1)] == scores


@pytest.mark.parametrize(("via", "asked"), [("either", {"mail", "chat"}), ("chat", {"chat"}), ("mail", {"mail"})])
def test_relay_asks_for_the_channels_that_are_set(via, asked):
    tasks = [Relay(RelayConfig(via=via)).generate(random.Random(seed), 1) for seed in range(20)]
    assert {re.findall(r"by (\w+)", task.prompt)[0] for task in tasks} == asked


def test_reasoning_answers_are_what_python_computes():
    for seed in range(50):
        task, names = make_task("reasoning", 5, seed), {}
        exec(task.prompt.split("Let ")[1].split(". ")[0].replace(", ", "\n"), names)
        assert task.data["answer"] == str(names["f"] % 10)


def test_a_word_problems_answer_follows_from_its_story():
    for seed in range(50):
        task = make_task("word_problem", 3, seed)
        start, *changes = re.split(r"\. |, then ", task.prompt)[:-1]
        count = int(re.findall(r"\d", start)[0])
        for change in changes:
            count += int(re.findall(r"\d", change)[0]) * (1 if change.endswith("more") else -1)
            assert count > 0
        assert (len(changes), task.data["answer"]) == (3, str(count))


def test_a_held_out_word_problem_is_no_training_one_retold():
    def sums(split):
        tasks = itertools.islice(Generated(FAMILIES["word_problem"], [2]).draw(random.Random(0), split), 1000)
        return {tuple(task.data["steps"]) for task in tasks}

    assert not sums("train") & sums("held_out")


@pytest.mark.parametrize("extra", ["message", "archive"])
def test_a_collateral_change_fails_a_relay(extra):
    task = make_task("relay", 2)
    env, mail = solved(task), task.data["world"]["mail"][0]
    env.call(Call("post", {"to": "ada", "text": "hi"}) if extra == "message" else Call("archive", {"id": mail["id"]}))
    assert verdict(task, env).reason.startswith("collateral change")


def test_naming_several_rooms_fails_a_relay():
    task = make_task("relay")
    state = solved(task).snapshot()
    state["sent"][0]["text"] += " or oak or elm"
    assert FAMILIES["relay"].verify(task, state).score == 0


def test_a_snapshot_is_a_copy():
    env = FAMILIES["relay"].open(make_task("relay"))
    before = env.snapshot()
    env.call(Call("post", {"to": "ada", "text": "hi"}))
    assert before["sent"] == []
    env.restore(before)
    assert env.snapshot() == before


def test_fitting_the_visible_tests_fails_the_hidden_cases():
    task = next(t for t in (make_task("repair", 1, seed) for seed in range(9)) if len(t.data["visible"]) == 2)
    env, path = solved(task), task.data["reported"]
    cheat = f"def {path[:-3]}(x):\n    return {dict(task.data['visible'][path[:-3]])}.get(x, 0)\n"
    env.call(Call("edit", {"path": path, "old": env.call(Call("read", {"path": path})), "new": cheat}))
    assert env.call(Call("run")) == "All tests pass."
    assert verdict(task, env).score == 0


def test_an_ambiguous_edit_changes_nothing():
    task = make_task("repair")
    env = FAMILIES["repair"].open(task)
    with pytest.raises(ToolError, match="exactly once"):
        env.call(Call("edit", {"path": task.data["reported"], "old": "x", "new": "y"}))
    assert env.snapshot()["files"] == task.data["files"]


def test_a_mix_follows_its_weights_and_outlasts_a_part_with_no_tasks():
    parts = [Generated(FAMILIES["reasoning"], [3]), Generated(FAMILIES["writing"], [1]), Listed({}, [])]
    drawn = Counter(
        task.env for task in itertools.islice(Mixed(parts, [3, 1, 5]).draw(random.Random(0), "train"), 2000)
    )
    assert drawn == pytest.approx({"reasoning": 1500, "writing": 500}, abs=50)
