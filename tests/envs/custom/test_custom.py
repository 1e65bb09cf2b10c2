import contextlib
import copy
import functools
import json
import pickle
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import own_code
import pytest

from ninefold import Call, InputError, ToolError
from ninefold.envs.catalog import build_families
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.validate import validate_task
from ninefold.harnesses.demonstrations import DemonstrationSpec, Demonstrator, Draft
from ninefold.harnesses.modules import load_modules
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.pipeline.checks.preflight import prepare
from support.episodes import HERMES, ScriptedAgent
from support.files import write_jsonl
from support.runs import ONE_CELL, compose

OWN = [*ONE_CELL, "domains.general.env=own", "domains.general.levels=[1]"]
OWN += ["domains.general.sft_levels=[1]", "domains.general.max_reply_tokens=null"]


def family(**entry):
    return build_families(SandboxConfig(), custom={"own": entry})["own"]


composed = functools.cache(compose)


def refusal(envs, *words, file=None):
    """What the checks before a run refuse about these `envs`, if anything. Composing a config is most of their cost."""
    config = copy.deepcopy(composed(*words))
    config.data.general = file
    try:
        prepare(replace(config, envs=envs))
    except InputError as error:
        return str(error)
    return None


def test_a_methods_signature_declares_its_tool_and_the_family_travels():
    own = pickle.loads(pickle.dumps(family(_target_="own_code.Tally")))
    (add,) = own.open(task := own.generate(random.Random(0), 1)).tools
    assert (add.description, add.optional) == ("Add to the total.", ("note",))
    assert add.parameters == {"amount": {"type": "integer"}, "note": {"type": "string"}}
    validate_task(own, task, pausing=True)


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("fault=unseeded", "all its randomness from `rng`"),
        ("fault=constant", "too few different tasks"),
        ("fault=set", "does not survive JSON"),
        ("fault=typo", "KeyError: 'totl' (own_code.py, line"),
        ("fault=lax", "doing nothing passes"),
        ("fault=strict", "its own solution fails"),
        ("fault=text", "a finite number, not '7'"),
        ("fault=silent", "must end by yielding an Answer"),
        ("colour=red", "unexpected keyword argument 'colour'"),
        ("_target_=own_code.Taly", "own_code.py has no Taly"),
        ("_target_=absent.Tally", "there is no module absent"),
        ("_target_=broken.Tally", "No module named 'nothing' (broken.py, line 1)"),
        ("_target_=own_code.Pedometer", "subclass of ninefold.Env"),
    ],
)
def test_check_names_the_fault_in_a_users_environment(tmp_path, monkeypatch, override, complaint):
    monkeypatch.chdir(tmp_path)
    Path("broken.py").write_text("import nothing")
    key, value = override.split("=")
    message = refusal({"own": {"_target_": "own_code.Tally", key: value}}, *OWN)
    assert "\n" not in message
    assert "envs.own" in message
    assert complaint in message


def test_the_command_reports_such_a_fault_as_bad_input(ninefold):
    status, _, errors = ninefold("check", "experiment=smoke", *OWN, "+envs.own={_target_: own_code.Tally, fault: typo}")
    assert (status, errors.count("\n")) == (2, 1)
    assert "envs.own: KeyError: 'totl' (own_code.py, line" in errors


def test_a_reward_function_and_a_verifier_grade_responses(ninefold):
    def rewards(responses, *words):
        write_jsonl(Path("r.jsonl"), [{"task": 0, "response": response} for response in responses])
        output = ninefold("score", "tasks=t.csv", "responses=r.jsonl", *words)[1]
        return [json.loads(line)["reward"] for line in output.splitlines()]

    Path("t.csv").write_text("Question,Answer\nhello,7\n")
    reward = ["env=own", "+envs.own.reward._target_=own_code.shouting", "+envs.own.reward.weight=0.5"]
    assert rewards(["HELLO", "7"], *reward) == [0.5, 0]
    assert rewards(["Answer: 7", "7"], "+envs.reasoning.verifier._target_=own_code.exact") == [1, 0]


@pytest.mark.parametrize("more", [{}, {"answer": "not shouted"}])
def test_prompts_with_no_passing_answers_can_have_rl_and_no_cold_start(tmp_path, more):
    file = str(write_jsonl(tmp_path / "t.jsonl", [{"prompt": f"say {n}"} | more for n in range(30)]))
    envs = {"own": {"reward": {"_target_": "own_code.shouting"}}}
    assert "leave sft out of `stages`" in refusal(envs, *OWN, file=file)
    assert refusal(envs, *OWN, "stages=[experts]", file=file) is None


@pytest.mark.parametrize(
    ("reward", "complaint"),
    [
        ("misspelt", "KeyError: 'anwser' (own_code.py, line"),
        ("batched", "a finite number, not [0.0]"),
        ("lonely", "is called as f(task, reply)"),
        ("touchy", None),
        ("unbound", None),
    ],
)
def test_check_refuses_a_reward_whose_fault_no_reply_causes(tmp_path, reward, complaint):
    file = str(write_jsonl(tmp_path / "t.jsonl", [{"prompt": f"say {n}", "answer": n} for n in range(30)]))
    message = refusal({"own": {"reward": {"_target_": f"own_code.{reward}"}}}, *OWN, "stages=[experts]", file=file)
    assert complaint in message if complaint else message is None


@pytest.mark.parametrize("every", [1, 7])
def test_check_bears_a_reward_that_fails_now_and_then_but_not_always(every, caplog):
    own_code.ASKED.clear()
    message = refusal({"reasoning": {"reward": {"_target_": "own_code.patchy", "every": every}}}, *ONE_CELL)
    assert (message is not None) == (every == 1), message
    assert "raised SystemExit(1) (own_code.py, line" in caplog.text


def test_a_demonstration_in_which_a_tool_crashes_is_passed_over(caplog):
    broken, sound = (family(_target_="own_code.Tally", fault=fault) for fault in ("typo", None))
    task = sound.generate(random.Random(0), 1)
    briefs = [DemonstrationSpec(replace(task, env=env), HERMES, "Go.", 1.0, ()) for env in ("broken", "sound")]
    source = SimpleNamespace(families={"broken": broken, "sound": sound})
    assert len(list(Demonstrator(byte_renderer(), 8192).stream(source, map(Draft, briefs)))) == 1
    assert "KeyError: 'totl' (own_code.py, line" in caplog.text


@pytest.mark.parametrize(("wrong", "right", "refused"), [(-1, 2, False), (1, 5, False), (2, 10, False), (1, 1, True)])
def test_a_scale_may_go_above_1_but_must_not_pay_nothing_as_much_as_a_solution(wrong, right, refused):
    reward = {"_target_": "own_code.scaled", "wrong": wrong, "right": right}
    assert (refusal({"reasoning": {"reward": reward}}, *ONE_CELL) is not None) == refused


def test_a_reward_is_asked_about_a_row_once_and_rows_with_one_question_are_told_apart():
    (asked := own_code.ASKED).clear()
    own = family(reward={"_target_": "own_code.noting"})
    tasks = [own.read({"prompt": "hi", "answer": answer}) for answer in ("HI", "ho")]
    assert [own.can_solve(task) for task in tasks * 3] == [True, False] * 3
    assert (asked.count("HI"), asked.count("ho")) == (1, 1)
    assert pickle.loads(pickle.dumps(own)).can_solve(tasks[0])


def test_a_harness_module_has_its_say_its_tools_and_its_state():
    load_modules({"pedometer": {"_target_": "own_code.Pedometer"}}, "modules")
    seat = ScriptedAgent(replace(HERMES, modules=("pedometer",)))
    assert "steps() - How many calls you have made." in seat.context
    assert "Your calls are counted.\n\nGo." in seat.context
    assert [seat.call("steps"), seat.call("absent"), seat.call("steps")][::2] == ["0", "2"]
    assert seat.state.modules == {"pedometer": {"calls": 3}}


def test_an_mcp_server_backs_an_environment_and_a_pause_replays_its_calls(thorough):
    own = family(_target_="own_code.Notes")
    task = own.generate(random.Random(0), 1)
    if thorough:
        # Each pause starts the SDK's server again. test_outside_effects.py does this with a lighter one.
        validate_task(own, task, pausing=True)
    with contextlib.closing(own.open(task)) as env:
        assert [tool.name for tool in env.tools] == ["keep", "luck"]
        with pytest.raises(ToolError, match="text"):
            env.call(Call("keep"))
        assert env.call(Call("keep", {"text": "a"})) == "2 kept"
        snapshot = env.snapshot()
        assert json.loads(snapshot["server"]) == ["first", "a"]
        env.restore(snapshot)
        assert env.call(Call("keep", {"text": "b"})) == "3 kept"
        env.call(Call("luck"))
        env.restore(env.snapshot())
        with pytest.raises(RuntimeError, match="luck gave another result"):
            env.call(Call("luck"))
