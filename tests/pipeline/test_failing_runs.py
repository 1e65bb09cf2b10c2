"""Whole runs with a reward that raises, and with a service that goes down."""

import functools

import own_code
import pytest

import ninefold
from support.files import read_jsonl, write_jsonl
from support.runs import ONE_CELL

pytestmark = pytest.mark.usefixtures("local_actors")


def run(folder, *words):
    common = ["experiment=smoke", *ONE_CELL, "stages=[sft,experts]", "probe.times=0", "wandb.mode=disabled"]
    return ninefold.run(*common, f"run_dir={folder}", *words)


def weights(folder):
    (expert,) = folder.glob("experts/*-max")
    return (expert / "model.safetensors").read_bytes()


def expert_steps(folder):
    return [step for step in read_jsonl(folder / "metrics.jsonl") if "tau" in step]


def test_a_reward_that_raises_on_wrong_replies_trains_and_scores_as_one_that_returns_0(tmp_path):
    def rows(reward):
        words = [f"+envs.reasoning.reward._target_=own_code.{reward}", "sft.steps=40", "eval.tasks=32"]
        return run(tmp_path / reward, *words)

    returning, raising = rows("lenient"), rows("touchy")
    assert [(row["score"], row["n"]) for row in raising] == [(row["score"], row["n"]) for row in returning]
    assert 0 < raising[1]["score"] < 0.5
    assert (raising[1]["n"], raising[1]["crashed"], raising[1]["lost"]) == (32, 32 * (1 - raising[1]["score"]), 0)
    assert weights(tmp_path / "touchy") == weights(tmp_path / "lenient")
    assert all(step["crashed"] for step in expert_steps(tmp_path / "touchy"))
    reports = [(tmp_path / reward / "report.html").read_text() for reward in ("lenient", "touchy")]
    assert ["Crashed and lost episodes" in report for report in reports] == [False, True]


def stopped_then_resumed(folder, words, recover, complaint):
    with pytest.raises(ninefold.RunError, match=complaint):
        run(folder, *words)
    (stage,) = folder.glob("stages/expert-*")
    assert not (stage / "stage.json").exists()
    assert not (folder / "results.json").exists()
    assert [path.name for path in stage.glob("checkpoints/step-*")] == ["step-000000001"]
    recover()
    return run(folder, *words)


def test_after_a_judges_outage_the_run_ends_on_the_weights_of_one_that_had_none(long_trial, tmp_path, endpoint):
    def judge(request):
        if down_from is not None and len(endpoint.requests) > down_from:
            return 503
        if "Reply with only" not in request["messages"][-1]["content"]:
            return "Be brief."
        texts = [line for line in request["messages"][1]["content"].splitlines() if line.startswith("Text ")]
        return ", ".join(f"{text[5]}: {len(text) % 5 + 1}" for text in texts)

    def recover():
        nonlocal down_from
        down_from = None

    endpoint.reply, down_from = judge, None
    briefs = [{"brief": f"Greet guest {n}.", "reference": "Hello there."[: 5 + n % 8]} for n in range(40)]
    words = [f"data.agents={write_jsonl(tmp_path / 'briefs.jsonl', briefs)}", "grid.domains=[agents]", "sft.steps=15"]
    words += [f"judge.url={endpoint.url}", "rl.prompts=6", "rl.samples=3", "rl.steps=3", "rl.optim.lr=1e-2"]
    words += ["checkpoint.steps=null", "judge.model=big", "eval.greedy=false", "judge.retries=0"]
    unbroken = run(tmp_path / "unbroken", *words)
    steps = expert_steps(tmp_path / "unbroken")
    assert all(step["judge/verdicts"] and step["trained_tokens"] for step in steps)

    # A verdict takes two requests, so this falls in the second step.
    down_from = len(endpoint.requests) + 1 + 2 * steps[0]["judge/verdicts"] + steps[1]["judge/verdicts"]
    assert stopped_then_resumed(tmp_path / "broken", words, recover, "503") == unbroken
    assert weights(tmp_path / "broken") == weights(tmp_path / "unbroken")


def test_so_does_one_whose_users_service_went_down(tmp_path, monkeypatch):
    tasks = write_jsonl(tmp_path / "t.jsonl", [{"prompt": f"say {n}"} for n in range(30)])
    words = ["+envs.own.reward._target_=own_code.dependent", "domains.general.env=own", f"data.general={tasks}"]
    words += ["stages=[experts]", "rl.budgets=false", "checkpoint.steps=null", "rl.partial.share=1"]
    monkeypatch.setattr(own_code, "OUTAGE", {"from": None, "calls": 0})
    ninefold.check("experiment=smoke", *ONE_CELL, *words)
    in_checks = own_code.OUTAGE["calls"]
    unbroken = run(tmp_path / "unbroken", *words)
    own_code.OUTAGE.update({"from": in_checks + 64 + 10, "calls": 0})
    complaint = "episodes lost a service.*the grading service does not answer"
    recover = functools.partial(own_code.OUTAGE.update, {"from": None})
    assert stopped_then_resumed(tmp_path / "broken", words, recover, complaint) == unbroken
    assert weights(tmp_path / "broken") == weights(tmp_path / "unbroken")
