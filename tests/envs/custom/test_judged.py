"""A user's Env that leaves its scores to the judge."""

import pytest

import ninefold as api
from support.files import read_jsonl
from support.runs import ONE_CELL

GREETING = ["experiment=smoke", *ONE_CELL, "+envs.own._target_=own_code.Greeting", "domains.general.env=own"]
GREETING += ["domains.general.levels=[1]", "domains.general.sft_levels=[1]", "domains.general.max_reply_tokens=null"]


def judge(request):
    """Gives every text 4 of 5."""
    asked = request["messages"][-1]["content"]
    if "Reply with only" not in asked:
        return "Be brief."
    return "A: 4, B: 4" if "B: score" in asked else "A: 4"


def test_the_judge_scores_it_in_training_and_in_evaluation(tmp_path, endpoint, local_actors, thorough):
    endpoint.reply = judge
    words = [*GREETING, "judge.model=big", f"judge.url={endpoint.url}", f"run_dir={tmp_path}", "wandb.mode=disabled"]
    words += ["stages=[sft,experts]", "sft.steps=12", "rl.steps=1", "rl.prompts=4", "rl.samples=3", "probe.times=0"]
    rows = api.run(*words)
    (step,) = [row for row in read_jsonl(tmp_path / "metrics.jsonl") if "judge/verdicts" in row]
    assert step["judge/verdicts"] > 0
    assert (step["judge/unreadable"], step["crashed"]) == (0, 0)
    assert {row["score"] for row in rows} == {0.75}
    assert "Greet guest" in endpoint.requests[-1]["messages"][1]["content"]

    if not thorough:
        return

    # The judge is part of the stage's fingerprint.
    asked = len(endpoint.requests)
    api.run(*words, "judge.model=bigger")
    assert len(list(tmp_path.glob("stages/expert-*"))) == 2
    assert {request["model"] for request in endpoint.requests[asked:] if "model" in request} == {"bigger"}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (GREETING, "judge.model"),
        ([*GREETING, "+envs.own.fault=undeclared"], "envs.own: returned a provisional Verdict"),
        ([*GREETING, "+envs.own.fault=lax"], "doing nothing is left to the judge"),
        (["experiment=smoke", "+envs.reasoning.reward._target_=own_code.undecided"], "set `uses_judge = True`"),
    ],
)
def test_check_refuses_what_no_judge_would_score(ninefold, words, complaint):
    status, _, errors = ninefold("check", *words)
    assert (status, errors.count("\n")) == (2, 1)
    assert complaint in errors
