"""Plain RL, the order of a file's rows, and `ninefold eval`, on a model from a folder."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ninefold
from ninefold.cli import printing
from ninefold.rl.models.storage.checkpoint import load_weights
from ninefold.rl.rollout.manager import RolloutManager
from support.files import read_jsonl, write_jsonl
from support.pretrained import pretrained
from support.runs import ONE_CELL

ROWS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(30)]


@pytest.fixture
def sampled(monkeypatch):
    """Each batch that the actors are given, as it comes back."""
    batches, run = [], RolloutManager.generate
    monkeypatch.setattr(RolloutManager, "generate", lambda *given: batches.append(run(*given)) or batches[-1])
    return batches


def test_plain_rl_uses_the_models_own_format_and_gives_a_cut_reply_0(tmp_path, local_actors, sampled):
    words = [pretrained(tmp_path / "model"), f"data.general={write_jsonl(tmp_path / 'q.jsonl', ROWS)}", "rl.steps=2"]
    words += [f"run_dir={tmp_path / 'run'}", "domains.general.max_tokens=12", "wandb.mode=disabled"]
    rows = ninefold.run("experiment=rl", "precision=fp32", *words)
    stages = json.loads((tmp_path / "run/results.json").read_text())["stages"]
    assert [name for name in stages if not name.startswith("eval")] == ["base", "expert-general-max", "export"]

    tokenizer, first = AutoTokenizer.from_pretrained(tmp_path / "run/export"), sampled[0][0]
    assert tokenizer.get_vocab() == AutoTokenizer.from_pretrained(tmp_path / "model").get_vocab()
    opening = tokenizer.apply_chat_template([{"role": "user", "content": first.task.prompt}])["input_ids"]
    assert first.segments[0].tokens[: first.segments[0].sampled[0]] == opening

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/export").state_dict()
    for name, master in load_weights(tmp_path / "run/experts/general-max").items():
        assert torch.equal(exported[name], master), name

    steps = [step for step in read_jsonl(tmp_path / "run/metrics.jsonl") if "reward" in step]
    assert [(step["reward"], step["cut_off"] > 0.8) for step in steps] == [(0, True)] * 2
    *_, expert, note = printing.grid(rows).splitlines()
    assert "0.00*" in expert
    assert "cut off. Raise domains.general.max_tokens (now 12)" in note
    assert "Raise domains.general.max_tokens" in (tmp_path / "run/report.html").read_text()


def test_a_chain_meets_every_row_before_any_twice_and_measures_only_those_it_meets(tmp_path, local_actors, sampled):
    words = ["experiment=smoke", *ONE_CELL, "grid.efforts=[max,high,low]", "stages=[sft,experts]", "probe.times=0"]
    words += [f"data.general={write_jsonl(tmp_path / 'q.jsonl', ROWS)}", f"run_dir={tmp_path / 'run'}"]
    words += ["rl.prompts=5", "rl.samples=2", "rl.partial.share=0.5", "budget.tasks=3", "wandb.mode=disabled"]
    ninefold.run(*words, "eval.tasks=1")
    groups = {(r.effort, r.group): r.task.key for batch in sampled for r in batch if r.limits.budget is not None}
    keys = list(groups.values())
    rows = len(set(keys))
    assert (len(keys), 20 < rows < 30, len(set(keys[:rows]))) == (30, True, rows)
    for stage, count in (("general", 10), ("general-high", 20), ("general-low", 30)):
        (path,) = tmp_path.glob(f"run/stages/budgets-{stage}-{'?' * 12}/budgets.json")
        assert json.loads(path.read_text())["base"].keys() == set(keys[:count])


def test_eval_scores_every_row_with_the_replies_that_transformers_writes(tmp_path, local_actors):
    rows = [*ROWS[:9], ROWS[9] | {"system": "Be brief."}, ROWS[0], {"question": "A long one. " * 50, "answer": 1}]
    words = [pretrained(tmp_path / "model", context=512), f"tasks={write_jsonl(tmp_path / 'q.jsonl', rows)}"]
    (row,) = ninefold.evaluate(*words, f"out={tmp_path / 'out'}", "max_tokens=12", "precision=fp32")
    replies = read_jsonl(tmp_path / "out/replies.jsonl")
    assert json.loads((tmp_path / "out/results.json").read_text())["rows"] == [row]
    assert (row["n"], [reply["task"] for reply in replies]) == (12, list(range(12)))
    assert row["cut_off"] == sum(reply["cut_off"] for reply in replies) / 12 > 0
    assert (replies[-1]["response"], replies[-1]["score"]) == ("", 0)
    assert {"cut_off", "unreadable"} <= set(printing.listing([row]).split())

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    for reply in replies[:-1]:
        system = [{"role": "system", "content": "Be brief."}] if reply["task"] == 9 else []
        messages = [*system, {"role": "user", "content": reply["prompt"]}]
        assert reply["text"].startswith(tokenizer.apply_chat_template(messages, tokenize=False))
        inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert reply["response"] == tokenizer.decode(tokens).removesuffix("</s>")

    ninefold.evaluate(*words, f"out={tmp_path / 'out'}", "max_tokens=12", "temperature=1")
    assert read_jsonl(tmp_path / "out/replies.jsonl")[0]["response"] != replies[0]["response"]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("tasks=absent.csv", "tasks: there is no file"),
        ("tasks=q.jsonl out=taken", "out: taken has a results.json"),
        ("tasks=taken/replies.jsonl out=taken", "would replace its own tasks"),
        ("tasks=q.jsonl out=q.jsonl", "out: cannot write"),
        ("tasks=q.jsonl temperature=-1", "temperature"),
        ("tasks=q.jsonl temperature=0 eval.samples=2", "eval.samples"),
        ("tasks=q.jsonl env=mine", "env: must be defined"),
        ("tasks=q.jsonl +envs.m.reward._target_=own_code.shouting", "envs.m: nothing uses it; set env=m"),
        ("data.general=q.jsonl +envs.m.reward._target_=own_code.shouting", "set domains.general.env=m"),
        ("max_tokens=5", "max_tokens: is for `tasks`"),
    ],
)
def test_eval_refuses_bad_input_before_it_samples(ninefold, tmp_path, words, named):
    write_jsonl(tmp_path / "q.jsonl", ROWS)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/results.json").write_text("mine")
    status, _, errors = ninefold("eval", pretrained(tmp_path / "model"), *words.split())
    assert (status, named in errors, (tmp_path / "taken/results.json").read_text()) == (2, True, "mine")
