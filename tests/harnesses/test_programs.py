"""Harnesses that run a program: their files, and their place in the rotation."""

import random
from collections import Counter

import pytest

from ninefold.core.errors import InputError
from ninefold.harnesses.loading import PROGRAMS, load_harness
from ninefold.harnesses.rotation import HarnessConfig, Rotation


def load(tmp_path, text):
    path = tmp_path / "mine.yaml"
    path.write_text(text)
    return load_harness(str(path), "harness.train")["terse"]


def make_rotation(*train, **settings):
    return Rotation(HarnessConfig(list(train), **settings), [], workspaces={"repository"}, own_agents={"library"})


def names(rotation, env, **options):
    rng = random.Random(0)
    return Counter(rotation.draw(rng, env, **options).name for _ in range(1000))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_ready_made_program_is_served_natively_and_has_its_own_style(name):
    harness = load_harness(name, "")["terse"]
    assert (harness.format, harness.style) == ("native", f"program/{name}")


def test_a_file_can_change_part_of_a_ready_made_program(tmp_path):
    (tmp_path / "tools").mkdir()
    program = load(tmp_path, "base: codex_cli\nprogram: {seconds: 60, mounts: [tools], env: {A: b}}").program
    assert (program.seconds, program.mounts, program.env) == (60, (str(tmp_path / "tools"),), {"A": "b"})
    assert program.command[0] == "codex"


def test_a_programs_own_files_are_found_beside_the_harness_file(tmp_path):
    for name in ("agent.toml", "notes.txt"):
        (tmp_path / name).touch()
    program = load(
        tmp_path, "program: {command: [./run, agent.toml, notes.txt, '{task}'], mounts: [agent.toml]}"
    ).program
    assert program.command == (str(tmp_path / "run"), str(tmp_path / "agent.toml"), "notes.txt", "{task}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("program: {command: []}", "program.command"),
        ("program: {command: 'agent {task}'}", "program.command"),
        ("program: {command: [agent]}", "never given its task"),
        ("program: {command: [agent, '{{task}}', '${task}']}", "never given its task"),
        ("program: {command: [sh, -c, 'agent \"{task}\"']}", "must be a whole argument"),
        ("program: {command: [sh, -c, '{task}']}", "would run the task"),
        ("program: {command: ['{task}']}", "must be a whole argument"),
        ("program: {command: [a], files: {a.yaml: 'task: {task}'}}", "must be a whole argument"),
        ("program: {command: [a, '{task}'], files: {../a: b}}", "inside the home folder"),
        ("program: {command: [a, '{task}'], env: {A=B: c}}", "program.env"),
        ("program: {command: [a, '{task}'], mounts: [nowhere]}", "mounts: there is no 'nowhere'"),
        ("program: {command: [a, '{task}'], seconds: 0}", "program.seconds"),
        ("program: {command: [a, '{task}'], network: true}", "program.network: no such key"),
        ("program: {command: [a, '{task}']}\nprompt: Hello", "prompt: has no effect beside `program`"),
    ],
)
def test_a_bad_program_names_its_file_and_key(tmp_path, text, message):
    with pytest.raises(InputError, match=f"mine.yaml: .*{message}"):
        load(tmp_path, text)


def test_a_program_is_drawn_by_its_weight_and_only_where_it_can_act():
    rotation = make_rotation("codex", "mini_swe_agent", weights={"mini_swe_agent": 3}, held_out=["hermes", "codex_cli"])
    assert names(rotation, "repository") == pytest.approx({"codex": 250, "mini_swe_agent": 750}, abs=40)
    assert names(rotation, None) == pytest.approx({"codex": 250, "native": 750}, abs=40)
    assert names(rotation, "relay") == {"codex": 1000}
    assert names(rotation, "library") == {"native": 1000}
    assert names(rotation, "repository", held_out=True).keys() == {"hermes", "codex_cli"}
    assert names(rotation, "relay", held_out=True).keys() == {"hermes"}
    assert [harness.name for harness in rotation.examples()] == ["codex", "hermes", "native"]


def test_a_task_that_no_program_suits_is_drawn_for_as_in_a_run_with_none():
    assert names(make_rotation("sampled", "mini_swe_agent", "codex"), "relay") == names(
        make_rotation("sampled", "codex"), None
    )


def test_each_program_in_training_has_its_budget_measured_apart():
    def measured(rotation, env):
        return [[harness.style for harness in each] for each in rotation.for_budgets(random.Random(0), env, 2)]

    rotation = make_rotation("native", "mini_swe_agent", held_out=["codex_cli"])
    assert measured(rotation, "repository") == [["native/exact"], ["program/mini_swe_agent"]]
    assert measured(rotation, "relay") == [["native/exact"]]
    assert measured(make_rotation("mini_swe_agent"), "repository") == [["program/mini_swe_agent"]]


def test_the_one_harness_of_a_run_suits_all_its_tasks():
    rotation = make_rotation("codex", "mini_swe_agent", weights={"mini_swe_agent": 1e9})
    assert rotation.draw_for_all(random.Random(0), ["repository", "relay"]).name == "codex"
    rotation.fix(rotation.draw_for_all(random.Random(0), ["repository"]))
    assert (names(rotation, "repository"), names(rotation, None)) == ({"mini_swe_agent": 1000}, {"native": 1000})


def test_a_run_whose_tasks_and_programs_do_not_suit_is_refused():
    with pytest.raises(InputError, match=r"harness\.train: has only programs, and relay tasks"):
        make_rotation("mini_swe_agent").check_programs(["repository", "relay"])
    with pytest.raises(InputError, match=r"harness\.held_out: has only programs"):
        make_rotation("native", held_out=["codex_cli"]).check_programs(["repository", "relay"])
    with pytest.raises(InputError, match="mini_swe_agent runs a program, which needs tasks that are a workspace"):
        Rotation(HarnessConfig(["native", "mini_swe_agent"]), []).check_programs(["relay"])
