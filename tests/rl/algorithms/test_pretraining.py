import string
from pathlib import Path

import pytest

from ninefold.envs.general import gathering
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.pretraining import PretrainConfig, PretrainingData, encode, stage_ends
from support.files import ROOT, read_jsonl
from support.runs import ONE_CELL, command, renderer


def test_the_context_grows_in_stages_and_the_tokens_in_a_step_do_not():
    config = PretrainConfig(steps=6, batch_tokens=16, contexts=[4, 8, 16], shares=[1, 1, 1])
    data = PretrainingData(config, string.printable, byte_renderer(), 0)
    batches = [data.take(step) for step in range(6)]
    assert [(len(rows), len(rows[0].tokens)) for rows in batches] == [(4, 4)] * 2 + [(2, 8)] * 2 + [(1, 16)] * 2
    assert batches[0] != batches[1] == data.take(1)


def test_long_contexts_take_a_small_share_of_the_steps_and_none_is_skipped():
    assert stage_ends(PretrainConfig()) == [380, 475, 500]
    assert stage_ends(PretrainConfig(steps=4, contexts=[2, 4, 8, 16])) == [1, 2, 3, 4]
    assert stage_ends(PretrainConfig(steps=103, shares=[90, 9, 1])) == [91, 101, 103]


def test_generated_windows_take_their_share_and_nearly_fill_the_context():
    config = PretrainConfig(steps=1, batch_tokens=100 * 2000, contexts=[2000], gathering=0.25)
    windows = PretrainingData(config, "z" * 3000, byte_renderer(), 0).take(0)
    generated = [window.tokens for window in windows if len(set(window.tokens)) > 1]
    assert 15 <= len(generated) <= 35
    for tokens in generated:
        text = byte_renderer().text(tokens)
        assert 1500 < len(tokens) <= 2000
        assert text.endswith(gathering.working(gathering.follow(text)))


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
        (["data.text=short.txt", "pretrain.shares=[1,1]"], "pretrain.shares: needs one for each of the 3"),
        (["data.text=short.txt", "pretrain.steps=2"], "pretrain.steps: needs one for each of the 3"),
        (["pretrain.gathering=0.5"], "pretrain.gathering: below 1, it needs data.text"),
        (["pretrain.gathering=1", "pretrain.contexts=[8]"], "pretrain.contexts: with pretrain.gathering"),
    ],
)
def test_bad_text_is_refused(ninefold, words, named):
    Path("short.txt").write_text("Too short.")
    status, _, errors = ninefold("check", "experiment=smoke", *ONE_CELL, *words)
    assert (status, named in errors) == (2, True)


def test_k3_mini_reads_a_text_and_goes_through_every_stage(tmp_path, long_trial):
    words = ["model=k3_mini", f"data.text={ROOT / 'LICENSE'}", "pretrain.steps=12", "pretrain.contexts=[64,128]"]
    words += [
        "pretrain.batch_tokens=512",
        "pretrain.gathering=0.25",
        "pretrain.optim.lr=0.02",
        "rollout.routing_replay=true",
        "rl.optim.qk_clip=1",
    ]
    done = command("run", "experiment=smoke", "run_dir=run", *ONE_CELL, *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    steps = [m for m in read_jsonl(tmp_path / "run/metrics.jsonl") if "loss" in m]
    first, *_, last = (m for m in steps if m["stage"] == "pretrain")
    assert (first["context"], last["context"]) == (64, 128)
    assert last["loss"] < first["loss"] - 1
    assert 0 <= max(m["engine_gap"] for m in steps if "engine_gap" in m) < 0.05
    assert (tmp_path / "run/export/modeling.py").exists()
