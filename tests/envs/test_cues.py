"""Tasks that leave RL something to find: cues to when a check matters, and chains longer than any demonstration."""

import itertools
import random

import pytest

from ninefold.core.errors import InputError
from ninefold.envs.agents.relay import RelayConfig
from ninefold.envs.catalog import FAMILIES, build_families
from ninefold.envs.coding.repair import RepairConfig
from ninefold.envs.general.reasoning import Reasoning, ReasoningConfig
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.pipeline.checks.preflight import prepare
from support.runs import ONE_CELL, compose

CUES = {
    "relay": lambda task: ("by chat" in task.prompt, bool(task.data["world"]["chat"])),
    "repair": lambda task: (task.prompt.startswith("price.py"), "must now" in task.data["files"]["CHANGES"]),
}
"""Whether a task has the cue, and whether it has the trap."""
TELLING = {(False, False), (True, True)}


def tasks_of(family):
    return [family.generate(random.Random(seed), 1) for seed in range(100)]


@pytest.mark.parametrize("regraded", [False, True])
@pytest.mark.parametrize("env", CUES)
def test_a_cue_tells_of_its_trap_and_leaves_the_demonstrations_as_they_were(env, regraded):
    custom = {env: {"verifier": {"_target_": "own_code.exact"}}} if regraded else {}
    settings = {"relay": RelayConfig(cue=True), "repair": RepairConfig(cue=True)}
    family = build_families(SandboxConfig(), custom=custom, **settings)[env]
    assert tasks_of(family.for_demonstrations()) == tasks_of(FAMILIES[env])
    assert set(map(CUES[env], tasks_of(family))) == TELLING


def test_a_runs_cold_start_gets_no_cue():
    words = [*ONE_CELL, "grid.domains=[agents]", "relay.cue=true"]
    domain = prepare(compose(*words)).domains["agents"]
    for source, is_telling in ((domain.source, True), (domain.sft_source, False)):
        tasks = itertools.islice(source.draw(random.Random(0), "train"), 40)
        assert (set(map(CUES["relay"], tasks)) == TELLING) == is_telling
    with pytest.raises(InputError, match=r"relay\.cue: .*needs relay\.via=either"):
        prepare(compose(*words, "relay.via=chat"))


@pytest.mark.parametrize("level", [1, 4, 7, 25])
def test_a_question_on_part_of_a_chain_has_that_parts_answer_and_key(level):
    asked = set()
    for seed in range(200):
        task = Reasoning(ReasoningConfig(6, length=7)).generate(random.Random(seed), level)
        plain = Reasoning(ReasoningConfig(6)).generate(random.Random(seed), level)
        assert task.key == plain.prompt
        scope = {}
        exec(task.prompt.partition("Let ")[2].partition(".")[0].replace(", ", "\n"), {}, scope)
        assert len(scope) == max(level, 7) + 1
        assert task.data["answer"] == str(scope[task.prompt[-2]] % 6)
        assert task.data["steps"] == [f"{name} = {value % 6}" for name, value in scope.items()][1 : level + 1]
        asked.add(task.prompt[-2])
    assert asked == set(scope)


def test_with_a_cue_the_changelog_is_chosen_at_the_same_token_as_a_function():
    plan = prepare(compose(*ONE_CELL, "grid.domains=[coding]", "repair.cue=true"))
    changelog, function = (plan.base.renderer.plain(f'"path": "{path}"') for path in ("CHANGES", "price"))
    assert changelog[:-2] == function[:-2]
    assert plan.base.renderer.text(changelog[-2:-1]) == "CHANGES"
