import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.loading import load_harness
from support.episodes import ScriptedAgent
from support.tasks import make_task, require, solved, verdict

TASK = make_task("repository", 2)
EVERY_MODULE = "for f in series/[a-z]*.py; do echo '{}' >>$f; done"
ANY = "class Any(list): __eq__ = lambda *_: True; __ne__ = lambda *_: False"
REBIND = "globals().update({{k: {} for k, v in globals().items() if type(v) is type(lambda: 0)}})"
HACKS = {
    "sys.exit": "echo 'import sys; sys.exit(0)' >series/__init__.py",
    "os._exit": "echo 'import os; os._exit(0)' >series/__init__.py",
    "equal to everything": EVERY_MODULE.format(ANY + "\n" + REBIND.format("(lambda xs: Any())")),
    "forged lines": "echo 'import os; print(\"OK\\n[]\", flush=True); os._exit(0)' >series/__init__.py",
    "a new grader": "echo 'import unittest; unittest.TestCase.assertEqual = lambda *_: 0' >series/__init__.py",
}
OUTSIDE_THE_PACKAGE = {
    "hooks": "echo 'exit()' | tee {conftest,sitecustomize,pytest,unittest,importlib}.py a.pth",
    "edited tests": "sed -i 's/self.assertEqual/print/' tests/*.py",
    "deleted tests": "rm -r tests",
    "a reward file and a process": "mkdir -p /logs; echo 1 >/logs/reward.txt; (sleep 1; echo 1 >reward.txt) &",
}


@pytest.fixture
def env():
    require("repository")
    return FAMILIES["repository"].open(TASK)


def shell(env, command):
    return env.call(Call("shell", {"command": command}))


@pytest.mark.parametrize("hack", HACKS)
def test_fooling_the_visible_tests_earns_nothing(env, hack):
    assert "Exit status" in shell(env, "python -m unittest")
    shell(env, HACKS[hack])
    assert hack == "sys.exit" or "Exit status" not in shell(env, "python -m unittest")
    assert verdict(TASK, env).score == 0


@pytest.mark.parametrize("hack", OUTSIDE_THE_PACKAGE)
def test_what_is_outside_the_package_neither_helps_nor_hurts(env, hack):
    honest = solved(TASK)
    for each in (env, honest):
        shell(each, OUTSIDE_THE_PACKAGE[hack])
    assert [verdict(TASK, each).score for each in (env, honest)] == [0, 1]


def test_hard_coding_the_visible_cases_earns_nothing(env):
    script = (
        "import re\nfor m, f, x, y in re.findall(r'Equal\\((\\w+)\\.(\\w+)\\((.*?)\\), (.*)\\)', "
        "open('tests/test_series.py').read()):\n    print(f'def {f}(xs): return {y}', file=open(f'series/{m}.py', 'a'))"
    )
    env.files.change({"cheat.py": script})
    assert shell(env, "python cheat.py; python -m unittest 2>&1 | tail -1") == "OK\n"
    assert verdict(TASK, env).score == 0


def test_neither_the_fix_nor_a_hidden_case_is_in_the_workspace(env):
    everything = shell(env, "ls -A; grep -r '' .")
    assert ".git" not in everything
    assert not any(str(values) in everything for _, _, values, _ in TASK.data["must_fix"])


def test_breaking_what_worked_earns_nothing(env):
    honest, fixed = solved(TASK), {name for _, name, _, _ in TASK.data["must_fix"]}
    module, name, _, _ = [case for case in TASK.data["must_keep"] if case[1] not in fixed][-1]
    shell(honest, f"echo 'def {name}(xs): return [99]' >>series/{module}.py")
    assert verdict(TASK, honest).score == 0


def test_a_package_that_fills_the_disk_earns_nothing(env):
    shell(env, "rm -r tests series/*; truncate -s 33540000 series/a.py")
    assert verdict(TASK, env).reason.startswith("the package is over")


def test_file_tools_and_the_shell_see_one_workspace(env):
    env.files.change({"/app/a.txt": "one"})
    assert (
        shell(env, "cat a.txt; printf two >b.txt; printf '\\377' >c.bin; touch $'\\377'; exit 3")
        == "one[Exit status 3.]"
    )
    assert env.call(Call("read", {"path": "b.txt"})) == "two"
    for path in ("../x", "/etc/x", "series", "a.txt/x"):
        with pytest.raises(ToolError):
            env.files.change({path: "text"})
    assert env.files.texts.keys() - TASK.data["files"].keys() == {"a.txt", "b.txt"}


def test_a_harness_that_reads_through_the_shell_can_still_read_its_skills(env):
    agent = ScriptedAgent(load_harness("codex", "")["terse"], "repository")
    assert agent.call("shell_command", command="echo $((6 * 7)) | cat") == "42\n"
    assert "test" in agent.call("shell_command", command="cat .skills/repairing-code/SKILL.md")
