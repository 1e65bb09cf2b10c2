"""Extending a stage, snapshots, stopping after an expert, and sweeps."""

import itertools
import json
import re

import pytest

import ninefold
from ninefold.core import seeds
from ninefold.data.keys import text_key
from ninefold.envs.sources import distinct_tasks
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.run_folder.pruning import PruneConfig, prune
from ninefold.rl.algorithms.tau_schedule import expert_taus
from ninefold.rl.training.learners.local import LocalLearner
from support.files import read_jsonl, write_jsonl
from support.pretrained import pretrained
from support.runs import ONE_CELL, compose

ROWS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(60)]


def vowels(task, reply, steps=0):
    return sum(map(reply.count, "aeiouAEIOU")) / 100


@pytest.fixture
def words(tmp_path, local_actors):
    """Plain RL on a random model, with a reward that differs within a group."""
    words = ["experiment=rl", pretrained(tmp_path / "model"), f"data.general={write_jsonl(tmp_path / 'q.jsonl', ROWS)}"]
    words += [f"+envs.own.reward._target_={__name__}.vowels", "domains.general.env=own", "precision=fp32"]
    words += ["domains.general.max_tokens=8", "rl.prompts=2", "rl.samples=4", "eval.tasks=2", "wandb.mode=disabled"]
    # A reply that is cut off scores 0, so only the entropy bonus is sure to move the weights.
    return [*words, "rl.optim.lr=1e-3", "rl.loss.entropy=0.1", "rl.equal_groups=keep", "probe.times=0"]


@pytest.fixture
def updates(monkeypatch):
    made, update = [], LocalLearner.update
    monkeypatch.setattr(LocalLearner, "update", lambda *given: made.append(update(*given)) or made[-1])
    return made


def expert(run):
    return (run / "experts/general-max").resolve().parent


def weights(folder):
    return next(folder.glob("*.safetensors")).read_bytes()


def logged(run):
    steps = read_jsonl(expert(run) / "metrics.jsonl")
    return [{key: value for key, value in step.items() if "second" not in key} for step in steps]


@pytest.mark.parametrize("more", [[], ["lora.rank=2", "rl.optim.kind=muon", "rl.loss.kl=0.1", "quant=mxfp4"]])
def test_six_steps_extended_to_nine_are_nine_at_once(words, updates, tmp_path, progress_log, more):
    grown, whole = tmp_path / "grown", tmp_path / "whole"
    ninefold.run(*words, *more, f"run_dir={grown}", "rl.steps=6")
    short = expert(grown)
    updates.clear()
    ninefold.run(*words, *more, f"run_dir={grown}", "rl.steps=9")
    assert len(updates) == 3
    assert json.loads((grown / "results.json").read_text())["stages"]["expert-general-max"]["extended_from"] == 6
    assert "extended, from the 6 steps" in progress_log.text
    assert "The learning rate does not depend on the number of steps" in progress_log.text

    ninefold.run(*words, *more, f"run_dir={whole}", "rl.steps=9")
    assert weights(expert(grown) / "model") == weights(expert(whole) / "model") != weights(short / "model")
    assert logged(grown) == logged(whole)
    assert len(list(expert(grown).glob("rollouts/*"))) == 9


def test_a_stage_is_extended_only_from_a_whole_twin_and_says_what_its_schedule_does(
    words, updates, tmp_path, progress_log
):
    def run(*more):
        updates.clear()
        ninefold.run(*words, f"run_dir={tmp_path / 'run'}", "rl.optim.decay_share=1", *more)
        return [update["lr"] for update in updates]

    assert run("rl.steps=2") == [1e-3, 5e-4]
    assert run("rl.steps=4") == [5e-4, 2.5e-4]
    assert "had decayed to 0.0005. It goes on from 0.0005, on the schedule of 4 steps" in progress_log.text
    (expert(tmp_path / "run") / "model/model.safetensors").write_bytes(b"damaged")
    assert len(run("rl.steps=5")) == 3
    assert len(run("rl.steps=6", "rl.snapshots.every=2")) == 1
    assert len(run("rl.steps=7", "+envs.own.reward.steps=1")) == 7
    assert len(run("rl.steps=8", "+envs.own.reward.steps=2")) == 8
    assert "its optimiser's state" in "".join(prune(PruneConfig(str(tmp_path / "run"), "export")))
    assert not list(tmp_path.glob("run/stages/*/end"))


def test_the_best_snapshot_is_handed_on_and_the_last_is_gone_on_from(words, updates, tmp_path, monkeypatch):
    scores = iter([0.2, 0.9, 0.1])
    monkeypatch.setattr("ninefold.rl.algorithms.snapshots.fmean", lambda _: next(scores))
    run = tmp_path / "run"
    words += [f"run_dir={run}", "rl.snapshots.every=2", "rl.snapshots.best=true"]
    ninefold.run(*words, "rl.steps=6")
    snapshots = [weights(folder) for folder in sorted(expert(run).glob("snapshots/*"))]
    assert len(set(snapshots)) == 3
    assert weights(expert(run) / "model") == snapshots[1]

    scores = iter([0.1, 0.3, *[0] * 4])
    ninefold.run(*words, "rl.steps=8")
    assert (len(updates), weights(expert(run) / "model")) == (8, snapshots[1])
    last = weights(expert(run) / "snapshots/step-000008")
    ninefold.run(*words, "rl.steps=8", f"run_dir={tmp_path / 'whole'}")
    assert weights(expert(tmp_path / "whole") / "model") == last


@pytest.mark.parametrize("from_file", [False, True])
def test_validation_tasks_are_neither_trained_on_nor_held_out(tmp_path, from_file):
    file = [f"data.general={write_jsonl(tmp_path / 'q.jsonl', ROWS)}"] if from_file else []
    if from_file:
        file.append(f"data.sft={tmp_path / 'q.jsonl'}")
    plain, choosing = (
        prepare(compose(*ONE_CELL, *file, "rl.snapshots.every=1", f"rl.snapshots.best={best}"))
        for best in (False, True)
    )

    def keys(plan, split):
        return {task.key for task in plan.prompts.tasks("general", split, 200)}

    validation = keys(choosing, "validation")
    shown = {task.key for task in distinct_tasks(choosing.domains["general"].sft_source, seeds.stream(), "train", 500)}
    shown |= {text_key(each.messages[0].text) for each in choosing.data.conversations or ()}
    assert validation
    assert validation.isdisjoint(keys(choosing, "train") | keys(choosing, "held_out") | shown)
    assert keys(choosing, "held_out") == keys(plain, "held_out")


def test_a_run_stops_after_each_expert_and_suggests_the_next_tau(command_line, local_actors, smoke, tmp_path):
    words = ["run", "experiment=smoke", f"reuse={smoke[0]}", "run_dir=run", "stop_after_expert=true"]
    words += ["wandb.mode=disabled", "domains.general.experts.max.tau=3"]
    status, output, _ = command_line(*words)
    assert status == 0
    assert [path.name[:-13] for path in tmp_path.glob("run/stages/expert-*")] == ["expert-general-max"]
    assert re.search(r"expert +\d\.\d\d\*? \(\d+\.\d\)", output)
    (metrics,) = tmp_path.glob("run/stages/expert-*/metrics.jsonl")
    medians = [step["length_over_b0/p50"] for step in read_jsonl(metrics) if "length_over_b0/p50" in step]
    suggested = f"domains.general.experts.high.tau={sum(medians) / len(medians):.2f}"
    assert suggested in output

    _, output, _ = command_line(*words, suggested)
    assert "Stopped after expert-general-high." in output
    assert len(list(tmp_path.glob("run/stages/expert-*"))) == 2


# Two of `tiny`'s low experts anneal in two or three steps, to leave the rest for unlearning their checks.
@pytest.mark.parametrize(("experiment", "steepest"), [("tiny", 0.51), ("tiny_k3", 0.51), ("gpu", 0.34)])
def test_tau_anneals_from_each_expert_to_the_next(experiment, steepest):
    config = compose(experiment=experiment)
    for domain in config.domains.values():
        for expert in domain.experts.values():
            expert.steps = expert.steps or 40
        efforts = list(config.efforts)
        for before, effort in itertools.pairwise(efforts):
            taus = [domain.experts[before].tau, *expert_taus(domain, efforts, effort)]
            falls = [earlier - later for earlier, later in itertools.pairwise(taus)]
            assert all(0 <= fall <= steepest * sum(falls) for fall in falls)


def test_a_sweep_shares_stages_and_has_one_report(command_line, words, progress_log, tmp_path):
    status, _, errors = command_line(
        "run", "--multirun", *words, "run_dir=sweep", "rl.steps=1", "rl.loss.kind=grpo,gspo"
    )
    assert status == 0, errors
    done = [line.split()[1] for line in progress_log.messages if line.endswith("already done")]
    assert {"base:", "eval-base:"} <= set(done)
    assert "expert-general-max:" not in done

    assert command_line("report", "run_dir=sweep")[0] == 0
    table = (tmp_path / "sweep/report.html").read_text().split('id="sweep"')[1].split("</table>")[0]
    assert re.findall("<th>(.*?)</th>", table) == ["run", "score", "tokens", "rl.loss.kind"]
    assert table.count("<td>rl.loss.kind-") == 2
