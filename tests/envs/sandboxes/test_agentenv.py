import contextlib

import pytest
from fake_agentenv import FATAL, TEMPLATE

from ninefold.core.errors import InputError
from ninefold.envs.catalog import build_families
from ninefold.envs.coding.terminal import TerminalEnv
from ninefold.envs.sandboxes.base import SandboxError, SandboxLimits
from ninefold.envs.sandboxes.shells import SandboxConfig, Shells
from ninefold.envs.types import Call, ToolError
from support.tasks import make_task, solved


def test_an_episode_is_paused_between_calls_and_leaves_nothing_on_the_server(agentenv):
    known = build_families(agentenv.shells.config)
    task = make_task("repository")
    with contextlib.closing(solved(task, families=known)) as env:
        assert [machine.paused for machine in agentenv.machines.values()] == [True]
        assert known["repository"].verify(task, env.snapshot()).score == 1
    assert (agentenv.machines, agentenv.snapshots) == ({}, {})
    asked = {
        (body["secure"], body["allow_internet_access"], body["timeout"], body["autoPause"]) for body in agentenv.created
    }
    assert asked == {(True, False, 300, False)}


@pytest.mark.parametrize("fault", ["a lost machine", "a lost machine and snapshot", "a refused request"])
def test_a_command_survives_a_fault_of_the_server(agentenv, fault):
    env = TerminalEnv(agentenv.shells.open(SandboxLimits(), {"log": "a"}))
    env.call(Call("shell", {"command": "printf b >>log"}))
    env.call(Call("edit", {"path": "log", "old": "ab", "new": "abc"}))
    (snapshot,) = agentenv.snapshots
    agentenv.requests_to_refuse = "refused" in fault
    if "machine" in fault:
        agentenv.machines.clear()
    if "snapshot" in fault:
        agentenv.snapshots.clear()
    assert env.call(Call("shell", {"command": "printf d >>log; cat log"})) == "abcd"
    assert agentenv.created[-1]["templateID"] == (TEMPLATE if "snapshot" in fault else snapshot)


def test_a_command_that_kills_its_machine_is_the_agents_mistake(agentenv):
    env = TerminalEnv(agentenv.shells.open(SandboxLimits(), {"log": "a"}))
    with pytest.raises(ToolError, match="broke the sandbox"):
        env.call(Call("shell", {"command": f"rm log; : {FATAL}"}))
    assert env.call(Call("shell", {"command": "cat log"})) == "a"


def test_a_fork_that_fails_inside_a_good_reply_is_tried_again(agentenv):
    sandbox = agentenv.shells.open(SandboxLimits(), {"log": "a"})
    agentenv.forks_to_fail = 2
    assert sandbox.fork().exec("cat log").output == "a"
    agentenv.forks_to_fail = 3
    with pytest.raises(SandboxError, match="the node is full"):
        sandbox.fork()


def test_wrong_settings_are_named(agentenv, monkeypatch):
    def refusal(**settings):
        with pytest.raises(InputError) as error:
            Shells(SandboxConfig("agentenv", **settings)).open(SandboxLimits(), {})
        return str(error.value)

    assert refusal(template=TEMPLATE).startswith("sandbox.url")
    assert refusal(url=agentenv.url).startswith("sandbox.template")
    assert "no such template" in refusal(url=agentenv.url, template="other")
    monkeypatch.setenv("E2B_API_KEY", "e2b_111111")
    assert "401" in refusal(url=agentenv.url, template=TEMPLATE)
    monkeypatch.delenv("E2B_API_KEY")
    assert "E2B_API_KEY" in refusal(url=agentenv.url, template=TEMPLATE)
