import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from support.files import read_jsonl

BLOCK_BYTES, HEADER_BYTES = 32768, 7
EXPERTS = [f"{domain}-{effort}" for domain in ("general", "agents", "coding") for effort in ("max", "high", "low")]
OF_ROLLOUTS = {"reward", "score", "tokens", "over_budget", "groups_all_equal", "groups_all_over_budget"}


def records(path):
    """A .wandb file is a LevelDB log: records cut into chunks that never cross a block."""
    data, position, pending = path.read_bytes(), HEADER_BYTES, b""
    while position + HEADER_BYTES <= len(data):
        if (left := BLOCK_BYTES - position % BLOCK_BYTES) < HEADER_BYTES:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER_BYTES + length
        pending += data[position - length : position]
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.fixture(scope="module")
def runs(smoke):
    """By stage: its run record, its history and its folder."""
    found = {}
    for path in smoke[0].glob("wandb/offline-run-*/*.wandb"):
        every = list(records(path))
        run = next(record.run for record in every if record.HasField("run"))
        history = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in every
            if record.HasField("history")
        ]
        found[run.display_name] = run, history, path.parent
    return found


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


def test_json_lines_hold_the_same_metrics(runs, smoke):
    lines = read_jsonl(smoke[0] / "metrics.jsonl")
    for stage, (_, history, _) in runs.items():
        steps = [row for row in history if "trajectories.path" not in row]
        logged = [{key: value for key, value in row.items() if not key.startswith("_")} for row in steps]
        assert [line for line in lines if line["stage"] == stage] == [
            {"format": 1, "stage": stage, **r} for r in logged
        ]
