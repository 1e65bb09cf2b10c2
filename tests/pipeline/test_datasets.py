import ast
import itertools
import logging

import ninefold
from ninefold.core import seeds
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.sandboxes.shells import Shells
from ninefold.pipeline.checks.preflight import prepare
from support.files import ROOT, write_jsonl
from support.pretrained import pretrained
from support.runs import ONE_CELL, compose
from support.tasks import require


def questions(numbers):
    return [{"question": f"What is {n} + 1?", "answer": n + 1} for n in numbers]


def test_long_rows_repeats_and_overlap_are_counted(tmp_path, caplog):
    long = {"question": " ".join(map(str, range(400))), "answer": 1}
    rows = [*questions(range(40)), long, *questions([5]), {"question": "what is 6 + 1? ", "answer": 8}]
    words = [f"data.general={write_jsonl(tmp_path / 'train.jsonl', rows)}"]
    words += [f"domains.general.held_out={write_jsonl(tmp_path / 'test.jsonl', questions([0, 1, 90]))}"]
    words += [f"data.sft={write_jsonl(tmp_path / 'sft.jsonl', [*questions([90, 91]), long])}"]
    with caplog.at_level(logging.WARNING):
        plan = prepare(compose(*ONE_CELL, *words))
    assert [message.removeprefix(f"{tmp_path}/") for message in caplog.messages] == [
        "train.jsonl: 2 of 43 rows repeat an earlier one, and are kept (row 41, 42)",
        "train.jsonl: 1 of 43 rows give a repeated question another answer (row 42)",
        "train.jsonl: 2 of 43 rows are also in the evaluation set, so left out (row 0, 1)",
        "sft.jsonl: 1 of 3 rows are also in the evaluation set, so left out (row 0)",
        "sft.jsonl: 1 of 3 rows need more than max_context=512 tokens, so left out (row 2)",
        "train.jsonl: 1 of 43 rows need more than max_context=512 tokens, so left out (row 40)",
    ]
    (listed,) = plan.domains["general"].source.sources
    assert [int(task.data["answer"]) for task in listed.train] == [*range(3, 41), 6, 8]
    assert [task.data["answer"] for task in listed.held_out] == ["1", "2", "91"]
    assert [talk.messages[1].text for talk in plan.data.conversations] == ["92"]


def test_a_held_out_row_that_is_too_long_scores_0_and_counts(tmp_path, local_actors, caplog):
    long = " ".join(map(str, range(400)))
    rows = [*questions([90, 91]), {"question": long, "answer": 1}, {"question": "Count.", "answer": f"{long}\n#### 1"}]
    words = [f"data.general={write_jsonl(tmp_path / 'train.jsonl', questions(range(20)))}", f"run_dir={tmp_path}/run"]
    words += [f"domains.general.held_out={write_jsonl(tmp_path / 'test.jsonl', rows)}", "wandb.mode=disabled"]
    results = ninefold.run("experiment=smoke", *ONE_CELL, *words, "stages=[sft,experts]", "eval.side_tasks=null")
    assert "test.jsonl: 2 of 4 rows need more than max_context=512 tokens, and are held out" in caplog.text
    assert {row["n"] for row in results} == {4}
    assert min(row["cut_off"] for row in results) >= 0.25


def test_a_conversation_with_no_reply_to_train_is_left_out(tmp_path):
    rows = [{"prompt": "Hello.", "completion": reply, "label": reply == "Hi."} for reply in ("Go away.", "Hi.")]
    plan = prepare(compose(*ONE_CELL, f"data.sft={write_jsonl(tmp_path / 'sft.jsonl', rows)}"))
    assert [talk.messages[1].text for talk in plan.data.conversations] == ["Hi."]


def test_programs_are_run_only_when_the_cold_start_draws_them_and_only_passing_ones_are_shown(tmp_path, monkeypatch):
    require("repository")
    rows = [
        {
            "question": f"Add {n} to the input.",
            "input_output": {"inputs": ["100", "200"], "outputs": [str(100 + n), str(200 + n)]},
            "solutions": [f"print(int(input()) + {n + n % 2})"],
        }
        for n in range(30)
    ]
    runs, run = [], Shells.run
    monkeypatch.setattr(Shells, "run", lambda *given: runs.append(given) or run(*given))
    words = [pretrained(tmp_path / "model"), f"data.coding={write_jsonl(tmp_path / 'p.jsonl', rows)}"]
    plan = prepare(compose(*words, experiment="rl"))
    assert not runs
    shown = itertools.islice(plan.domains["coding"].sft_source.draw(seeds.stream(), "train"), 8)
    assert {int(task.prompt.split()[1]) % 2 for task in shown} == {0}


def test_the_pipeline_names_no_environment():
    """It asks each family what it needs, so that a user's can do whatever a built-in one does."""
    # The config has their sections, `versions` their histories, and `migration` what the first release had.
    exempt = ("config.py", "versions.py", "migration.py")
    modules = {type(family).__module__ for family in FAMILIES.values()}
    for path in (ROOT / "src/ninefold/pipeline").rglob("*.py"):
        if path.name in exempt:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not modules & {node.module, *(f"{node.module}.{each.name}" for each in node.names)}, path
            if isinstance(node, ast.Constant):
                assert node.value not in FAMILIES, path
