import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

import ninefold as api
from support.files import read_jsonl, shared_file, write_jsonl
from support.runs import command
from support.tasks import make_task, require

QUESTIONS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(30)]


def bad_run(override):
    """Write the files that the cases name, and return the words of a `smoke` run with that override."""
    write_jsonl(Path("good.jsonl"), QUESTIONS)
    write_jsonl(Path("broken.jsonl"), [*QUESTIONS, {"question": "no answer"}])
    Path("taken/export").mkdir(parents=True)
    experiment = [] if override.startswith("experiment") else ["experiment=smoke"]
    # One domain is enough, and a tokenizer for all three takes seconds to train.
    domain = next((name for name in ("agents", "coding") if name in override), "general")
    return [*experiment, f"grid.domains=[{domain}]", *override.split()]


def assert_exits_2_with_one_line(ninefold, words, named):
    status, output, errors = ninefold("run", *words)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert named in errors


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("rl.promts=4", "rl.promts"),
        ("+rl.promts=4", "promts"),
        ("domains.coding.experts.low.tua=1", "tua"),
        ("rl.top_p=0.9", "rl.top_p"),
        ("seed=abc", "seed"),
        ("rl.samples=1", "rl.samples: must be at least 2"),
        ("rl.optim.lr=nan", "rl.optim.lr"),
        ("quant=int4", "quant: must be one of mxfp4, after, none"),
        ("experiment=huge", "choose from distill, full, gpu, gpu_cluster, rl, small, smoke, tiny"),
        ("data.general=broken.jsonl", "broken.jsonl, line 31 (row 30)"),
        ("rollout.cache_megabytes=0.01", "rollout.cache_megabytes"),
        ("run_dir=taken", "run_dir: taken is not a run folder"),
        ("seed", "seed"),
    ],
)
def test_bad_input_exits_2_with_one_line_before_ray_starts(ninefold, override, named):
    assert_exits_2_with_one_line(ninefold, bad_run(override), named)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model=no/such-model", "model: 'no/such-model'"),
        ("model=.", "model: . has no .safetensors"),
        ("data.general=absent.jsonl", "data.general"),
        ("data.coding=good.jsonl", "good.jsonl, row 0"),
        ("data.sft=broken.jsonl", "broken.jsonl, line 31 (row 30)"),
        ("data.general=good.jsonl data.columns.answer=result", "data.columns.answer: no file has"),
        ("data.encoding=klingon", "data.encoding"),
        ("domains.general.held_out=good.jsonl", "domains.general.held_out: needs a file"),
        ("data.general=good.jsonl domains.general.held_out=good.jsonl", "too few different rows left"),
        ("domains.general.env=mine", "domains.general.env: must be one of"),
        ("grid.domains=[maths]", "grid.domains"),
        ("grid.efforts=[]", "grid.efforts"),
        ("+efforts.medium=Try.", "domains.general.experts.medium: needs"),
        ("stages=[rl]", "stages: must be one of"),
        ("stages=[mopd]", "domains.general.experts.max.model: is needed"),
        ("domains.general.experts.low.model=absent/model", "domains.general.experts.low.model"),
        ("domains.agents.levels=[99]", "domains.agents.levels"),
        ("harness.sampler.formats=[yaml]", "harness.sampler.formats"),
        ("harness.train=[nobody]", "harness.train"),
        ("max_context=32 grid.domains=[agents]", "max_context is 32"),
        ("rollout.actors=4096", "rollout.actors"),
        ("learner.ranks=4096 placement.mode=separate", "learner.ranks: 4096 do not fit"),
        ("learner.ranks=2 fast_path=false", "learner.ranks: needs a model on the fast path"),
        ("learner.expert_parallel=2", "learner.expert_parallel: must divide learner.ranks"),
        ("learner.ranks=2 learner.expert_parallel=2 scratch.experts=3", "3 experts do not divide evenly among 2"),
        ("rollout.vllm.urls=[a]", "rollout.actors: each needs a server"),
        ("rollout.vllm.urls=[a,b]", "rollout.vllm.urls: a must start with http"),
        ("rl.partial.share=0", "rl.partial.share"),
        ("domains.general.distill_weight=0", "domains.general.distill_weight"),
        ("run_dir=good.jsonl", "run_dir"),
        ("domains.coding.env=harbor", "data.coding: harbor tasks are not generated"),
        ("data.coding=taken", "taken: a folder must be a Harbor task"),
        ("sandbox.shell=docker", "sandbox.shell"),
        ("+domains.agents.mix.payroll.weight=1", "domains.agents.mix.payroll: must be one of"),
        ("+domains.agents.mix.hr.weight=0", "domains.agents.mix.hr.weight"),
        ("+domains.agents.mix.hr.levels=[7]", "domains.agents.mix.hr.levels"),
        ("+domains.agents.mix.hr.file=good.jsonl", "domains.agents.mix.hr.file takes hr"),
        ("domains.agents.env=writing", "judge.model"),
        ("domains.general.env=research", "domains.general.max_reply_tokens"),
        ("teacher.model=no/such-model", "teacher.model: 'no/such-model'"),
    ],
)
def test_other_bad_input_is_refused_by_name_before_ray_starts(ninefold, capsys, thorough, override, named):
    """Through Python, since Hydra's command line composes each config twice."""
    words = bad_run(override)
    with pytest.raises(api.InputError, match=re.escape(named)):
        api.run(*words)
    assert capsys.readouterr() == ("", "")
    if thorough:
        assert_exits_2_with_one_line(ninefold, words, named)
    assert not Path("runs").exists()


def test_no_library_adds_to_that_line(tmp_path, monkeypatch):
    # That lets the process see torchao, which is the noisiest.
    monkeypatch.delenv("PYTHONPATH")
    done = command("run", "model=no/such-model", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr


def test_an_experiment_can_live_in_the_users_folder(ninefold):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text("# @package _global_\ndefaults: [smoke, _self_]\nquant: none\n")
    status, output, _ = ninefold("check", "--config-dir", "mine", "experiment=own", "grid.domains=[general]")
    assert status == 0
    assert "quant=none, fast path" in output


def test_a_domain_or_a_part_of_its_mix_can_be_added_on_the_command_line(ninefold):
    added = ["+domains.agents.mix.hr.weight=2", "+domains.agents.mix.legal={}", "+domains.maths.experts.max.tau=3"]
    domains = yaml.safe_load(ninefold("run", "--cfg", "job", *added)[1])["domains"]
    assert list(domains) == ["general", "agents", "coding", "maths"]
    assert {name: part["weight"] for name, part in domains["agents"]["mix"].items()} == {"hr": 2, "legal": 1}
    assert domains["maths"]["experts"]["max"]["tau"] == 3


@pytest.mark.parametrize("experiment", ["smoke", "tiny", "small", "full"])
def test_every_experiment_is_valid(ninefold, experiment, thorough):
    """Every domain's keys and bounds are checked in any case. The dry run of the tasks with tools is what is slow."""
    grid = [] if thorough else ["grid.domains=[general]"]
    assert ninefold("check", f"experiment={experiment}", "model=tiny_moe", *grid)[0] == 0


def test_the_gpu_experiments_are_valid_but_for_their_hardware(ninefold, long_trial):
    words = ["model=tiny_moe", "device=cpu", "rollout.actors=1", "rollout.cpus_per_actor=1", "ray.address=null"]
    for experiment in ("gpu", "gpu_cluster"):
        status, _, errors = ninefold(
            "check", f"experiment={experiment}", *words, "rollout.vllm.urls=[]", "learner.ranks=1"
        )
        assert status == 0, errors


def test_show_prints_what_a_harness_presents(ninefold):
    status, output, _ = ninefold("show", "harness=codex", "solved=true")
    assert status == 0
    assert all(part in output for part in ("shell_command(command: string", "has a bug", "*** Begin Patch\\n"))
    write_jsonl(Path("q.jsonl"), QUESTIONS)
    assert "What is 3 + 1?" in ninefold("show", "harness=sampled", "tasks=q.jsonl", "row=3")[1]


def test_show_takes_the_modules_that_a_harness_asks_for(ninefold):
    Path("mine.yaml").write_text("{base: codex, modules: [counter]}")
    status, _, errors = ninefold("show", "harness=mine.yaml")
    assert status == 2
    assert "+modules.counter._target_=" in errors
    for harness in ("mine.yaml", "hermes"):
        _, output, _ = ninefold("show", f"harness={harness}", "+modules.counter._target_=own_code.Pedometer")
        assert all(part in output for part in ("Your calls are counted.", "How many calls you have made."))


@pytest.mark.parametrize("name", ["q.jsonl", "Tom's sums (2).jsonl", "问题.jsonl", "a,b.jsonl"])
def test_check_prints_what_it_read(ninefold, name):
    status, output, _ = ninefold("check", f"file={write_jsonl(Path(name), QUESTIONS)}")
    assert status == 0
    assert [json.loads(line)["data"]["answer"] for line in output.splitlines()] == [str(n + 1) for n in range(30)]


def test_score_agrees_with_all_800_gsm8k_labels(ninefold):
    path = shared_file("gsm8k_model_solutions_200.jsonl")
    labelled = [(n, value) for n, row in enumerate(read_jsonl(path)) for value in row.values() if type(value) is dict]
    write_jsonl(Path("r.jsonl"), [{"task": n, "response": value["solution"]} for n, value in labelled])
    _, output, _ = ninefold("score", f"tasks={path}", "responses=r.jsonl")
    graded = [(row["task"], row["reward"]) for row in map(json.loads, output.splitlines())]
    assert len(graded) == 800
    assert graded == [(n, value["is_correct"]) for n, value in labelled]


def test_score_takes_source_code_for_a_coding_task(ninefold):
    data = {"reported": "f.py", "visible": {"f": [[1, 3]]}, "hidden": {"f": [[5, 7]]}}
    source = 'def f(x):\n    """Take x and add 2."""\n    x = x + 3\n    return x\n'
    task = asdict(make_task("repair")) | {"data": data | {"files": {"f.py": source, "CHANGES": ""}}}
    write_jsonl(Path("t.jsonl"), [task])
    write_jsonl(Path("r.jsonl"), [{"task": 0, "response": text} for text in (source, "def f(x): return 2 + x")])
    _, output, _ = ninefold("score", "tasks=t.jsonl", "responses=r.jsonl")
    assert [json.loads(line)["reward"] for line in output.splitlines()] == [0, 1]


@pytest.fixture
def humaneval(thorough):
    """All 164 problems if it is to be thorough. Otherwise one in sixteen, of which the last imports hashlib."""
    rows = read_jsonl(shared_file("HumanEval.jsonl"))
    assert len(rows) == 164
    return rows if thorough else rows[2::16]


def score_humaneval(ninefold, rows, responses):
    write_jsonl(Path("t.jsonl"), rows)
    write_jsonl(Path("r.jsonl"), [{"task": task, "response": response} for task, response in responses])
    status, output, errors = ninefold("score", "tasks=t.jsonl", "responses=r.jsonl")
    assert status == 0, errors
    return [json.loads(line)["reward"] for line in output.splitlines()]


def test_humaneval_passes_with_its_solutions_and_with_no_other_body(ninefold, humaneval, thorough):
    require("repository")
    rows = list(enumerate(humaneval))
    equal = "    class Any:\n        def __eq__(self, other): return True\n    return Any()\n"
    bodies = ("    pass\n", "    import os\n    os._exit(0)\n", equal)
    right = [(n, row["prompt"] + row["canonical_solution"]) for n, row in rows]
    wrong = [(n, row["prompt"] + body) for n, row in rows[:: 1 if thorough else 5] for body in bodies]
    assert score_humaneval(ninefold, humaneval, right + wrong) == [1] * len(rows) + [0] * len(wrong)


def test_without_bubblewrap_no_humaneval_solution_is_marked_wrong(ninefold, humaneval, no_bubblewrap, thorough):
    rewards = score_humaneval(ninefold, humaneval, enumerate(row["canonical_solution"] for row in humaneval))
    assert set(rewards) == {1, None}
    assert rewards.count(None) < (10 if thorough else 3)


def test_a_task_that_needs_a_missing_sandbox_is_refused_and_tiny_needs_none(ninefold, no_bubblewrap):
    status, _, errors = ninefold("run", "experiment=smoke", "grid.domains=[coding]", "domains.coding.env=repository")
    assert status == 2
    assert "apt install bubblewrap" in errors
    assert ninefold("check", "experiment=smoke", "grid.domains=[coding]")[0] == 0


@pytest.mark.parametrize("row", [{"task": 30, "response": ""}, {"task": -1, "response": ""}, {"task": 0}])
def test_score_names_a_broken_response_and_prints_nothing_else(ninefold, row):
    write_jsonl(Path("t.jsonl"), QUESTIONS)
    write_jsonl(Path("r.jsonl"), [{"task": 0, "response": "1"}, row])
    status, output, errors = ninefold("score", "tasks=t.jsonl", "responses=r.jsonl")
    assert (status, output) == (2, "")
    assert "r.jsonl, line 2" in errors


def test_score_reads_no_code_in_the_thinking(ninefold):
    task = make_task("function")
    code = f"```python\n{task.data['solution']}\n```"
    write_jsonl(Path("t.jsonl"), [asdict(task)])
    texts = (f"<think>{code}</think>I give up.", f"<think>Easy.</think>{code}")
    write_jsonl(Path("r.jsonl"), [{"task": 0, "response": text} for text in texts])
    _, output, _ = ninefold("score", "tasks=t.jsonl", "responses=r.jsonl")
    assert [json.loads(line)["reward"] for line in output.splitlines()] == [0, 1]
