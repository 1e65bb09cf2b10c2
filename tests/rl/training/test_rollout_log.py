import json

import pytest

from ninefold.envs.types import Verdict
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.training.algorithm import Graded
from ninefold.rl.training.rollout_log import RolloutLog, RolloutLogConfig
from support.episodes import finished_rollout
from support.files import read_jsonl


def graded(text, score, group):
    prompt, reply = byte_renderer().plain(f"Task {group}."), byte_renderer().plain(text)
    rollout = finished_rollout(length=len(reply), group=group)
    rollout.verdict = Verdict(score, f"because {score}")
    rollout.segments[0].tokens = prompt + reply
    rollout.segments[0].kinds[:1] = [0] * len(prompt)
    return Graded(rollout, score, score - 0.5)


def write(stage, step, replies, groups=3, **config):
    batch = [graded(text, score, group) for group in range(groups) for text, score in replies]
    stage.mkdir(parents=True, exist_ok=True)
    RolloutLog(RolloutLogConfig(**config), stage, byte_renderer()).write(step, batch)
    return stage / f"rollouts/step-{step:06}.jsonl"


@pytest.mark.parametrize(("length", "kept"), [(10, 8), (500, 3), (50_000, 1)])
def test_whole_groups_are_kept_within_the_size(tmp_path, length, kept):
    path = write(tmp_path, 1, [("<" + "é" * (length // 2) + ">", score) for score in (0, 1, 0)], 20, kilobytes=16)
    groups = read_jsonl(path)
    assert (len(groups), path.stat().st_size <= 16_000) == (kept, True)
    for group in groups:
        assert group["prompt"] == f"Task {group['group']}."
        assert [(each["reward"], each["advantage"]) for each in group["rollouts"]] == [(0, -0.5), (1, 0.5), (0, -0.5)]
        assert {each["response"][0] + each["response"][-1] for each in group["rollouts"]} == {"<>"}


@pytest.fixture
def run(tmp_path):
    """A run that is still in its first expert."""
    stage = tmp_path / "run/stages/expert-general-max-0123456789ab"
    write(stage, 1, [("wrong\x1b[2J", 0), ("right", 1)])
    write(stage, 2, [("all of 1 2 3", 1), ("right", 1)])
    (stage / "fingerprint.json").write_text(json.dumps({}))
    return f"run_dir={tmp_path / 'run'}"


@pytest.mark.parametrize(
    ("words", "step", "shown"),
    [
        ("step=1", 1, ["wrong\\x1b[2J", "right"]),
        ("step=-1", 2, ["all of 1 2 3", "right"]),
        ("failed=true", 1, ["wrong\\x1b[2J"]),
        ("step=1 failed=false", 1, ["right"]),
        ("contains=all", 2, ["all of 1 2 3"]),
    ],
)
def test_show_prints_a_steps_rollouts_by_group_while_the_run_goes_on(ninefold, run, words, step, shown):
    status, output, _ = ninefold("show", run, *words.split())
    lines = output.splitlines()
    assert status == 0
    assert [line.split(":")[0] for line in lines if line[:3] == "==="] == [
        f"=== training step {step}, group {group}" for group in range(3)
    ]
    assert [lines[index + 1] for index, line in enumerate(lines) if line.startswith("--- reward")] == shown * 3
    assert "advantage +0.50: score 1" in output or "(because 0)" in output


def test_show_counts_the_matches_in_every_step(ninefold, run):
    assert "matches by step: 1: 0/6, 2: 3/6\n" in ninefold("show", run, "contains=all")[1]


def test_show_says_when_nothing_matches_or_a_step_is_not_there(ninefold, run):
    assert "no stored training rollout matches" in ninefold("show", run, "step=2", "failed=true")[1]
    status, _, errors = ninefold("show", run, "step=7")
    assert (status, "steps 1 to 2, and none of 7" in errors) == (2, True)
