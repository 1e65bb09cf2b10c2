"""The real library. Each `--verifiers PYTHON` is an interpreter that has it; a test runs under those of its API."""

import functools
import json
import subprocess
import sys

import pytest

from ninefold import Call, InputError
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.rollout.types import Stop
from support.agents import say, trained
from support.runs import command
from support.verifiers_envs import FOLDER, opened, play

ENVIRONMENTS = FOLDER / "environments"


@functools.cache
def has_classic_api(python):
    script = "import importlib.util as u, sys; sys.exit(not u.find_spec('verifiers.envs'))"
    return subprocess.run([python, "-c", script]).returncode == 0


def pytest_generate_tests(metafunc):
    pythons = metafunc.config.getoption("--verifiers")
    absent = pytest.param(None, marks=pytest.mark.skip("it needs --verifiers PYTHON, with a release that has this API"))
    for name, is_classic in (("classic", True), ("current", False)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, [each for each in pythons if has_classic_api(each) == is_classic] or [absent])


@pytest.fixture(autouse=True)
def on_the_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ENVIRONMENTS)])


def classic_env(python, kind):
    return opened("classic-envs", python=python, args={"kind": kind})


def text_of(rollout):
    """Return the text of a rollout that must be one sequence."""
    (segment,) = rollout.segments
    return byte_renderer().text(segment.tokens)


def multiply(name="multiply"):
    return say("", "I need the tool.", [Call(name, {"a": 3, "b": 2})])


def test_a_single_turn_has_its_prompt_its_examples_and_its_weighted_reward(classic):
    with classic_env(classic, "single") as family:
        assert [len(side) for side in family.listed_tasks()] == [27, 4]
        right, wrong, empty = play(family, [say("6")], [say("7")], [say("")])
        (cut_off,) = play(family, [say("6" * 50)], max_tokens=10)
    assert (right.score, wrong.score, empty.score) == (1.5, 0.5, 0)
    assert text_of(right) == (
        "<|system|>Be exact.\n\nGo.<|end|><|user|>Double 50.<|end|><|assistant|>100<|end|>"
        "<|user|>Double 3.<|end|><|assistant|>6<|end|>"
    )
    assert trained(right) == say("6")
    assert (cut_off.stop, cut_off.crashed) == (Stop.CAP, False)


@pytest.mark.parametrize("kind", ["multi", "thinking"])
def test_turns_add_up_to_one_sequence_and_end_at_the_turn_limit(classic, kind):
    turns = [say(guess, "Hm.") for guess in "123456"]
    with classic_env(classic, kind) as family:
        solved, endless = play(family, turns[4:], turns)
    assert solved.score == 1 + 0.5 / 3
    assert "Not 5." in text_of(solved)
    assert trained(solved) == turns[4] + turns[5]
    assert (endless.stop, trained(endless)) == (Stop.FINISHED, turns[0] + turns[1] + turns[2])


@pytest.mark.parametrize("kind", ["tools", "several"])
def test_tools_are_declared_and_run(classic, kind):
    with classic_env(classic, kind) as family:
        solved, mistaken = play(family, [multiply(), say("6")], [multiply("divide"), say("0")])
    assert (solved.score, mistaken.score) == (1 + 0.5 / 3, 0.5 / 3)
    assert "Multiply two numbers." in text_of(solved) and "<tool_response>6</tool_response>" in text_of(solved)
    assert trained(solved) == multiply() + say("6")


def test_an_error_that_the_library_swallows_is_shown(classic):
    with classic_env(classic, "fragile") as family:
        failed, sound = play(family, [say("six")], [say("0.5")])
    assert failed.crashed and failed.crash.startswith("ValueError") and "classic_envs.py, line" in failed.crash
    assert sound.score == 0.5


def test_a_group_level_reward_is_refused_unless_it_has_no_weight(classic):
    with pytest.raises(InputError, match="best_of_group is a group-level"), classic_env(classic, "group") as family:
        family.listed_tasks()
    with classic_env(classic, "group metric") as family:
        assert play(family, [say("6")])[0].score == 1


def test_a_taskset_has_its_prompt_its_reward_and_tasks_to_hold_out(current):
    with opened("doubling", python=current, eval_args={"taskset": {"numbers": [30, 34]}}) as family:
        assert [len(side) for side in family.listed_tasks()] == [27, 4]
        right, wrong, failed = play(family, [say("6", "Hm.")], [say("7")], [say("six")])
        (cut_off,) = play(family, [say("6" * 50)], max_tokens=10)
    assert (right.score, wrong.score) == (1, 0)
    assert text_of(right) == (
        "<|system|>Be exact.\n\nGo.<|end|><|user|>Double 3.<|end|><|assistant|><think>Hm.</think>6<|end|>"
    )
    assert failed.crashed and "invalid literal" in failed.crash
    assert (cut_off.stop, cut_off.crashed) == (Stop.CAP, False)


def test_a_tasksets_tools_and_turn_limit_are_kept(current):
    call = multiply("calculator_multiply")
    with opened(
        "doubling", python=current, args={"taskset": {"task": {"tools": True}}, "agent": {"max_turns": 2}}
    ) as family:
        solved, endless = play(family, [call, say("6")], [call] * 5)
    assert solved.score == 1.25
    assert "<tool_response>6</tool_response>" in text_of(solved)
    assert trained(solved) == call + say("6")
    assert (endless.stop, endless.score, trained(endless)) == (Stop.FINISHED, 0.5, call * 2)


def test_an_envs_second_question_extends_the_sequence(current):
    with opened("doubling", python=current, args={"doubts": True}) as family:
        (rollout,) = play(family, [say("7", "Hm."), say("6", "Oh.")])
    assert rollout.score == 1
    assert "Are you sure?" in text_of(rollout)
    assert trained(rollout) == say("7", "Hm.") + say("6", "Oh.")


def test_a_task_runs_no_command_on_this_machine_unless_the_config_says_so(current):
    args = {"taskset": {"task": {"commands": True}}}
    with opened("doubling", python=current, args=args) as family:
        (refused,) = play(family, [say("6")])
    assert refused.lost and "set envs.own.args.agent.runtime.type" in refused.crash
    with opened("doubling", python=current, args=args | {"agent": {"runtime": {"type": "subprocess"}}}) as family:
        assert play(family, [say("6")])[0].score == 1


@pytest.mark.parametrize("prefix", ["", "../../../../../.."])
def test_a_tasks_files_never_reach_the_users(current, prefix, tmp_path):
    mine = tmp_path / "mine.txt"
    mine.write_text("mine")
    with opened("doubling", python=current, args={"taskset": {"task": {"writes": f"{prefix}{mine}"}}}) as family:
        (rollout,) = play(family, [say("6")])
    assert (rollout.score, mine.read_text()) == (1, "mine")


@pytest.mark.parametrize(
    ("name", "args", "complaint"),
    [
        ("classic_envs", {}, "use verifiers<0.4"),
        ("doubling", {"agent": {"harness": {"id": "bash"}}}, "runs the model's code, so it needs a sandbox"),
        ("doubling", {"id": "user-sim"}, "exactly one of its agents, and would play assistant, user"),
        ("doubling", {"taskset": {"size": 3}}, "taskset.size"),
    ],
)
def test_what_cannot_be_trained_safely_is_refused(current, name, args, complaint):
    with pytest.raises(InputError, match=complaint), opened(name, python=current, args=args) as family:
        family.listed_tasks()


def whole_run(home, python, name):
    words = ["experiment=smoke", "run_dir=run", "grid.domains=[general]", "stages=[experts,warmup,mopd]"]
    words += [f"+envs.own.verifiers={name}", f"+envs.own.python={python}", "domains.general.env=own"]
    # In smoke's one second, a busy machine cannot start a whole batch of episodes.
    words += ["rollout.call_timeout=60"]
    done = command("run", "--config-dir", ENVIRONMENTS, *words, cwd=home)
    assert done.returncode == 0, done.stderr
    rows = json.loads((home / "run/results.json").read_text())["rows"]
    assert "export" in {row["model"] for row in rows}
    assert {row["harness"] for row in rows} == {"seen"}
    (metrics,) = home.glob("run/stages/mopd-*/metrics.jsonl")
    first_step = json.loads(metrics.read_text().splitlines()[0])
    assert first_step["trained_tokens"] > 0 and first_step["lost"] == 0


def test_a_classic_environment_goes_through_rl_and_distillation(classic, tmp_path, long_trial):
    whole_run(tmp_path, classic, "classic_envs")


def test_a_taskset_goes_through_rl_and_distillation(current, tmp_path, long_trial):
    whole_run(tmp_path, current, "doubling")
