"""The real agents, unmodified. Each is skipped unless it is on PATH."""

import itertools
from dataclasses import replace

import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.sandboxes.installations import find_installation
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.rewards import reward
from ninefold.rl.rollout.gateway.trial import first_prompt
from ninefold.rl.rollout.types import Stop
from support.agents import play_program, repair_command, run, say, trained
from support.tasks import make_task, require

# Each agent's shell tool, that tool's argument, and the turn that ends an episode.
AGENTS = {
    "mini_swe_agent": ("bash", "command", run("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")),
    "codex_cli": ("exec_command", "cmd", say("Fixed.", "It passes.")),
}


def installed(name):
    require("repository")
    harness = load_harness(name, "harness")["terse"]
    if find_installation(harness.program.command[0]) is None:
        pytest.skip(f"it is not installed: {harness.program.install}")
    return harness


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_repairs_a_repository_and_gets_its_reward(name):
    harness = installed(name)
    tool, argument, last = AGENTS[name]
    task = make_task("repository")
    # A task's file must not pass for the agent's own settings.
    task = replace(task, data={**task.data, "files": {**task.data["files"], "mini.yaml": "name: other"}})
    commands = ["python -m unittest", repair_command(task), "python -m unittest"]
    script = [*(run(command, tool, argument) for command in commands), last]

    rollout = play_program(harness, script, task)

    assert (rollout.crash, rollout.stop, reward(rollout)) == (None, Stop.FINISHED, 1)
    assert trained(rollout) == list(itertools.chain(*script))
    (segment,) = rollout.segments
    text = byte_renderer().text(segment.tokens)
    assert task.prompt in text
    assert text.index("FAILED (failures") < text.rindex("OK")


def test_codex_is_told_the_context_and_its_own_compaction_starts_new_segments():
    harness = installed("codex_cli")
    task = make_task("repository")
    opening = len(first_prompt(FAMILIES[task.env], task, harness, byte_renderer(), "Go.", 100_000))
    commands = ["which apply_patch; seq 1300", repair_command(task)]
    script = [*(run(command, "exec_command", "cmd") for command in commands), say("A summary."), say("Fixed.")]

    # The numbers take over 5,000 tokens, and it compacts at nine tenths of the context.
    rollout = play_program(harness, script, task, max_context=opening + 8500)

    assert (rollout.crash, rollout.stop, reward(rollout)) == (None, Stop.FINISHED, 1)
    assert trained(rollout) == list(itertools.chain(*script))
    first, _, last = (byte_renderer().text(segment.tokens) for segment in rollout.segments)
    assert "/apply_patch" in first
    assert "A summary." in last
    assert "1299" not in last
