from pathlib import Path

import pytest

import ninefold as api
from ninefold.cli.composing.suggestions import similar_keys
from ninefold.pipeline.config import Config


@pytest.mark.parametrize(
    ("unknown", "meant"),
    [
        ("sft.step", "sft.steps"),
        ("rl.optim.lrr", "rl.optim.lr"),
        ("rll.optim.lr", "rl.optim.lr"),
        ("rl.lr", "rl.optim.lr"),
        ("rl.optim.prompts", "rl.prompts"),
        ("rl.kind", "rl.loss.kind rl.optim.kind rl.advantage.kind rl.curriculum.kind"),
        ("lr", "pretrain.optim.lr sft.optim.lr rl.optim.lr warmup.optim.lr mopd.optim.lr"),
        ("modle", "model"),
        ("Seed", "seed"),
        ("domains.coding.experts.low.tua", "domains.coding.experts.low.tau"),
        ("domains.coding.tau", "domains.coding.experts.EFFORT.tau"),
        ("domain.coding.levels", "domains.coding.levels"),
        ("env.search.url", "envs.search.url"),
        ("xyzzy", ""),
    ],
)
def test_the_keys_that_are_suggested(unknown, meant):
    assert sorted(similar_keys(unknown, Config)) == sorted(meant.split())


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("run rl.optim.lrr=1", "rl.optim.lrr: no such key; did you mean rl.optim.lr?"),
        ("run +sft.step=3", "sft.step: no such key; did you mean sft.steps?"),
        ("run loss.kind=grpo", "loss.kind: no such key; did you mean rl.loss.kind or mopd.loss.kind?"),
        ("run domains.genral.env=a", "domains.genral.env: no such key; did you mean domains.general.env?"),
        ("run domains.maths.env=a", "domains.maths.env: no such key; to add it, write +domains.maths.env=..."),
        ("run experimnt=smoke", "experimnt: no such key; did you mean experiment?"),
        ("run experiment=smok", "did you mean smoke? Choose from distill, full, gpu,"),
        ("run variant=jiont", "did you mean joint? Choose from average,"),
        ("prune rundir=a", "rundir: no such key; did you mean run_dir?"),
        ("prune xyzzy=1", "xyzzy: no such key; --cfg job lists the keys"),
        ("evl", "'evl' is not a command; did you mean eval? Choose from run,"),
        ("xyzzy", "'xyzzy' is not a command; choose from run,"),
    ],
)
def test_a_misspelling_exits_2_with_one_line_that_suggests(ninefold, words, line):
    status, output, errors = ninefold(*words.split())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert line in errors


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("domains: {maths: {experts: {low: {tua: 1}}}}", "domains.maths.experts.low.tau"),
        ("defaults: [smok, _self_]", "smoke"),
    ],
)
def test_so_does_one_in_a_users_experiment(ninefold, text, meant):
    Path("experiment").mkdir()
    Path("experiment/own.yaml").write_text(f"# @package _global_\n{text}\n")
    status, _, errors = ninefold("check", "--config-dir", ".", "experiment=own")
    assert (status, errors.count("\n")) == (2, 1)
    assert f"did you mean {meant}?" in errors


def test_the_python_api_suggests_too():
    with pytest.raises(api.InputError, match=r"^rl\.lr: no such key; did you mean rl\.optim\.lr\?$"):
        api.check("rl.lr=1e-4")
