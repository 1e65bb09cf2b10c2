import itertools
import json
import random
import re
from collections import Counter

import pytest

from ninefold.envs.agents.relay import Relay, RelayConfig
from ninefold.envs.catalog import FAMILIES, build_families
from ninefold.envs.coding.repair import Repair, RepairConfig
from ninefold.envs.custom.family import UserGradedFamily
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.sources import GeneratedSource, ListedSource, MixedSource, distinct_tasks
from ninefold.envs.types import Call, TaskFamily, ToolError
from ninefold.envs.validate import validate_task
from support.tasks import EMBEDDED, GENERATED, TINY, make_task, require, solved, verdict


@pytest.mark.parametrize("name", GENERATED)
def test_a_careful_solver_passes_and_a_mere_claim_does_not(name, thorough):
    require(name)
    family = FAMILIES[name]
    if name in ("kernel", "web"):
        seeds = 10 if thorough else 1
    elif thorough or name in TINY:
        seeds = 100
    else:
        # Each level at least once, where that is cheap.
        seeds = max(family.max_level, 6) if name in EMBEDDED else 2
    for seed in range(seeds):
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
    source = GeneratedSource(FAMILIES[name], [2] if name == "reasoning" else [1])
    held_out = {task.key for task in distinct_tasks(source, random.Random(0), "held_out", 256)}
    assert len(held_out) == 256
    assert not held_out & {task.key for task in distinct_tasks(source, random.Random(1), "train", 1000)}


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
        tasks = itertools.islice(GeneratedSource(FAMILIES["word_problem"], [2]).draw(random.Random(0), split), 1000)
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


@pytest.mark.parametrize(
    ("name", "keys"),
    [("reasoning", ["reply"]), ("relay", ["people", "mail", "chat", "sent", "archived"]), ("repair", ["files"])],
)
def test_a_stored_snapshot_has_the_released_keys_and_is_enough_to_go_on_from(name, keys):
    task = make_task(name, 3)
    stored = json.loads(json.dumps(solved(task).snapshot()))
    assert list(stored) == keys
    env = FAMILIES[name].open(task)
    env.restore(stored)
    assert verdict(task, env).passed
    if name == "repair":
        assert env.call(Call("run")) == "All tests pass."
        assert env.files.texts == stored["files"]


@pytest.mark.parametrize(
    ("name", "target", "config"),
    [
        ("reasoning", "general.reasoning.ReasoningEnv", None),
        ("relay", "agents.relay.RelayEnv", "agents.relay.RelayConfig"),
        ("repair", "coding.repair.RepairEnv", "coding.repair.RepairConfig"),
    ],
)
def test_a_built_in_env_gives_the_same_tasks_and_tools_as_a_users(name, target, config):
    entry = {"_target_": f"ninefold.envs.{target}"}
    if config:
        entry["config"] = {"_target_": f"ninefold.envs.{config}"}
    own = build_families(SandboxConfig(), custom={"own": entry})["own"]
    task = own.generate(random.Random(0), 3)
    built_in = FAMILIES[name].generate(random.Random(0), 3)
    assert (task.key, task.prompt) == (built_in.key, built_in.prompt)
    assert own.open(task).tools == FAMILIES[name].open(built_in).tools
    validate_task(own, task, pausing=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_users_verifier_changes_only_how_a_family_is_graded(name):
    regraded = build_families(SandboxConfig(), custom={name: {"verifier": {"_target_": "own_code.exact"}}})[name]
    about_grading = {"is_user_code", "has_user_grader", "fingerprint", "uses_judge", "solves_by_quoting"}
    for member in {*vars(TaskFamily), "name", "domain"} - about_grading - {"can_be_shown"}:
        if member.startswith("_"):
            continue
        if callable(getattr(regraded, member)):
            assert member in vars(UserGradedFamily)
        else:
            assert getattr(regraded, member) == getattr(FAMILIES[name], member), member
    assert (regraded.is_user_code, regraded.uses_judge) == (True, False)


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
    parts = [
        GeneratedSource(FAMILIES["reasoning"], [3]),
        GeneratedSource(FAMILIES["writing"], [1]),
        ListedSource({}, []),
    ]
    drawn = Counter(
        task.env for task in itertools.islice(MixedSource(parts, [3, 1, 5]).draw(random.Random(0), "train"), 2000)
    )
    assert drawn == pytest.approx({"reasoning": 1500, "writing": 500}, abs=50)
