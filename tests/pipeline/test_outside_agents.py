"""Whole runs, and `ninefold eval`, under a harness that runs a program."""

import shutil

import fake_agent
import pytest

import ninefold
from ninefold.core.errors import InputError
from ninefold.pipeline.checks.preflight import prepare
from ninefold.rl.algorithms.budgets import Budgets
from ninefold.rl.rollout.manager import RolloutManager
from support.files import read_jsonl
from support.pretrained import pretrained
from support.runs import compose
from support.tasks import require

REPOSITORY = ["domains.coding.env=repository", "domains.coding.levels=[1]", "domains.coding.sft_levels=[1]"]


@pytest.fixture
def harness(tmp_path):
    require("repository")
    shutil.copy(fake_agent.__file__, tmp_path / "agent.py")
    path = tmp_path / "mine.yaml"
    path.write_text("program: {command: [python, agent.py, '{base_url}', '{task}'], mounts: [agent.py]}")
    return path


@pytest.fixture
def sampled(monkeypatch):
    """Every rollout that the actors send back."""
    rollouts = []

    def generate(*given, real=RolloutManager.generate):
        batch = real(*given)
        rollouts.extend(batch)
        return batch

    monkeypatch.setattr(RolloutManager, "generate", generate)
    return rollouts


def test_eval_scores_a_model_under_a_program(tmp_path, harness, local_actors):
    words = [pretrained(tmp_path / "model"), *REPOSITORY, f"harness.train=[{harness}]", f"out={tmp_path / 'out'}"]
    (row,) = ninefold.evaluate("experiment=rl", *words, "eval.tasks=2", "domains.coding.max_tokens=8")
    replies = read_jsonl(tmp_path / "out/replies.jsonl")
    assert (row["score"], [reply["harness"] for reply in replies]) == (0, ["mine", "mine"])
    assert all("Work." in reply["text"] and reply["tokens"] for reply in replies)


def test_default_limits_leave_a_program_more_room_than_the_solver_takes(tmp_path, harness):
    words = [pretrained(tmp_path / "model"), *REPOSITORY, f"harness.train=[{harness}]"]
    config = prepare(compose(*words, experiment="rl")).config
    assert (config.max_context, config.domains["coding"].max_tokens) == (16384, 4096)


def test_a_program_whose_prompt_does_not_fit_is_refused_before_the_run(tmp_path, harness):
    words = [pretrained(tmp_path / "model"), *REPOSITORY, f"harness.train=[{harness}]", "max_context=256"]
    with pytest.raises(InputError, match="max_context: is 256, and under the harness mine the first request"):
        prepare(compose(*words, experiment="rl"))


def test_a_program_needs_bubblewrap(tmp_path, harness, agentenv):
    words = [pretrained(tmp_path / "model"), *REPOSITORY, f"harness.train=[{harness}]", "sandbox.shell=agentenv"]
    config = agentenv.shells.config
    with pytest.raises(InputError, match=r"sandbox\.shell: a harness with a program needs bubblewrap"):
        prepare(compose(*words, f"sandbox.url={config.url}", f"sandbox.template={config.template}", experiment="rl"))


def test_the_recipe_rotates_a_program_with_simulated_harnesses(tmp_path, harness, long_trial, ray_instance, sampled):
    words = ["experiment=smoke", f"run_dir={tmp_path / 'run'}", "wandb.mode=disabled", "max_context=2048", *REPOSITORY]
    words += ["grid.domains=[general,coding]", "grid.efforts=[max]", "sft.steps=2", "rollout.actors=1"]
    words += [f"harness.train=[sampled,{harness}]", "rl.steps=2", "rl.partial.share=0.5", "rl.samples=2"]
    words += ["budget.tasks=2", "budget.samples=2", "mopd.prompts=4", "rl.prompts=4"]
    words += ["probe.times=0", "eval.tasks=2", "eval.greedy=false", "trajectories.per_expert=2"]
    ninefold.run(*words)

    programs = [rollout for rollout in sampled if rollout.harness.program]
    assert {rollout.task.env for rollout in programs} == {"repository"}
    assert all(rollout.stop and rollout.sampled and not rollout.crash for rollout in programs)
    assert any(rollout.task.env == "repository" and not rollout.harness.program for rollout in sampled)
    (folder,) = (tmp_path / "run/stages").glob("budgets-coding-*")
    budgets = Budgets.load(folder)
    assert budgets.programs["program/mine"].keys() == budgets.base.keys()

    # An unchanged agent redoes nothing, and an edited one does.
    sampled.clear()
    ninefold.run(*words)
    assert not sampled
    with (tmp_path / "agent.py").open("a") as file:
        file.write("# Edited.\n")
    ninefold.run(*words, "stages=[sft]")
    assert sampled
