import json

import pytest

from support.files import read_jsonl
from support.wandb_files import offline_runs

EXPERTS = [f"{domain}-{effort}" for domain in ("general", "agents", "coding") for effort in ("max", "high", "low")]
OF_ROLLOUTS = {"reward", "score", "tokens", "over_budget", "groups_all_equal", "groups_all_over_budget"}


@pytest.fixture(scope="module")
def runs(smoke):
    """By stage: its run record, its history and its folder."""
    return {stage: rest for stage, *rest in offline_runs(smoke[0])}


def keys(runs, stage):
    return {key for row in runs[stage][1] for key in row}


def test_one_group_and_a_run_for_each_stage(runs):
    assert set(runs) == {"sft", "warmup", "mopd", "results", *(f"expert-{name}" for name in EXPERTS)}
    assert len({run.run_group for run, _, _ in runs.values()} - {""}) == 1


def test_every_listed_metric_is_there(runs):
    for stage in ("mopd", *(f"expert-{name}" for name in EXPERTS)):
        assert keys(runs, stage) >= OF_ROLLOUTS | {"tokens_per_second", "staleness/max", "groups_paused"}
        assert any(key.startswith("harness/") and key.endswith("/score") for key in keys(runs, stage))
    for stage in ("mopd", "expert-general-max"):
        assert keys(runs, stage) >= {"entropy", "engine_gap"}
    assert keys(runs, "mopd") >= {f"teacher/{name}/{key}" for name in EXPERTS for key in ("kl", "clip_rate")}


def test_held_out_scores_come_periodically(runs):
    for domain in ("general", "agents", "coding"):
        assert [row["step"] for row in runs["sft"][1] if f"held_out/{domain}/score" in row] == [30, 60]
    assert [row["step"] for row in runs["expert-general-low"][1] if "held_out/general/score" in row] == [1, 2]


def test_the_table_holds_trajectories(runs):
    _, history, folder = runs["mopd"]
    table = json.loads((folder / "files" / history[-1]["trajectories.path"]).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert {row["domain"] for row in rows} == {"general", "agents", "coding"}
    assert all("<|assistant|>" in row["text"] for row in rows)


def test_training_rollouts_have_a_table_of_their_own(runs):
    _, history, folder = runs["expert-general-max"]
    last = [row for row in history if "training_rollouts.path" in row][-1]
    table = json.loads((folder / "files" / last["training_rollouts.path"]).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert {row["step"] for row in rows} == {2}
    for group in {row["group"] for row in rows}:
        members = [row for row in rows if row["group"] == group]
        mean = sum(row["reward"] for row in members) / 8
        assert [row["advantage"] for row in members] == pytest.approx([row["reward"] - mean for row in members])


def test_json_lines_hold_the_same_metrics(runs, smoke):
    lines = read_jsonl(smoke[0] / "metrics.jsonl")
    for stage, (_, history, _) in runs.items():
        steps = [row for row in history if row.keys().isdisjoint({"trajectories.path", "training_rollouts.path"})]
        logged = [{key: value for key, value in row.items() if not key.startswith("_")} for row in steps]
        assert [line for line in lines if line["stage"] == stage] == [
            {"format": 1, "stage": stage, **r} for r in logged
        ]
