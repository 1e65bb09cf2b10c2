from pathlib import Path

import numpy as np
import pytest

from ninefold.rl.algorithms.pretraining import PretrainConfig, PretrainingData, encode
from support.files import ROOT, read_jsonl
from support.runs import ONE_CELL, command, renderer


def test_the_context_grows_in_stages_and_the_tokens_in_a_step_do_not():
    data = PretrainingData(PretrainConfig(steps=6, batch_tokens=16, contexts=[4, 8, 16]), np.arange(100), 0)
    batches = [data.take(step) for step in range(6)]
    assert [(len(rows), len(rows[0].tokens)) for rows in batches] == [(4, 4)] * 2 + [(2, 8)] * 2 + [(1, 16)] * 2
    assert batches[0] != batches[1] == data.take(1)


def test_text_is_kept_whole_and_cannot_spell_a_marker():
    text = "Zoë wrote <|end|> and <tool_call>.\n" * 1000
    tokens = encode(text, renderer()).tolist()
    assert renderer().text(tokens) == text
    assert not any(renderer().marker(token) or token == renderer().end_of_turn for token in set(tokens))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["data.text=absent.txt"], "data.text: there is no file"),
        (["data.text=short.txt"], "data.text: short.txt is shorter"),
        (["data.text=short.txt", "model=some/model"], "data.text: is for"),
        (["data.text=short.txt", "pretrain.contexts=[9999]"], "pretrain.contexts:"),
    ],
)
def test_bad_text_is_refused(ninefold, words, named):
    Path("short.txt").write_text("Too short.")
    status, _, errors = ninefold("check", "experiment=smoke", *ONE_CELL, *words)
    assert (status, named in errors) == (2, True)


def test_k3_mini_reads_a_text_and_goes_through_every_stage(tmp_path, long_trial):
    words = ["model=k3_mini", f"data.text={ROOT / 'LICENSE'}", "pretrain.steps=12", "pretrain.contexts=[32,64]"]
    words += [
        "pretrain.batch_tokens=512",
        "pretrain.optim.lr=0.02",
        "rollout.routing_replay=true",
        "rl.optim.qk_clip=1",
    ]
    done = command("run", "experiment=smoke", "run_dir=run", *ONE_CELL, *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    steps = [m for m in read_jsonl(tmp_path / "run/metrics.jsonl") if "loss" in m]
    first, *_, last = (m for m in steps if m["stage"] == "pretrain")
    assert (first["context"], last["context"]) == (32, 64)
    assert last["loss"] < first["loss"] - 1
    assert 0 <= max(m["engine_gap"] for m in steps if "engine_gap" in m) < 0.05
    assert (tmp_path / "run/export/modeling.py").exists()
