import json
from dataclasses import asdict

import pytest

from ninefold.core.errors import InputError
from ninefold.envs.task_files import read_tasks
from support.files import shared_file, write_jsonl
from support.tasks import GENERATED, make_task, require

GOOD = '{"question": "Caf\u00e9:\u2028 2 + 2?", "answer": 4}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
def test_files_are_read_however_they_were_saved(tmp_path, encoding, newline):
    (tmp_path / "t.jsonl").write_bytes(f"{GOOD}{newline}{GOOD}".encode(encoding))
    read = [(task.prompt, task.data["answer"]) for task in read_tasks(tmp_path / "t.jsonl")]
    assert read == [("Caf\u00e9:\u2028 2 + 2?", "4")] * 2


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ('{"question": "q", ', "not JSON"),
        ("[1, 2]", "one JSON object"),
        ('{"question": "q"}', "needs a column named answer"),
        ('{"question": " ", "answer": "1"}', "`question` must be"),
        ('{"question": "q", "answer": NaN}', "`answer` must be"),
        ('{"question": "q", "answer": "one\\ntwo"}', "must be one line"),
        ('{"question": "\\ud800", "answer": "1"}', "surrogate"),
        ('{"question": ' + "[" * 40 + "]" * 40 + "}", "nested deeper than 32"),
        ("[" * 100_000, "nested deeper than 32"),
        ('{"question": "' + "q" * 1_000_000 + '"}', "over the limit"),
        ('{"env": "relay", "prompt": "p", "data": {}}', "does not fit a relay task"),
    ],
    ids=range(11),
)
def test_a_broken_row_is_named(tmp_path, row, complaint):
    (tmp_path / "t.jsonl").write_text(f"{GOOD}\n\n{row}\n")
    with pytest.raises(InputError, match=rf"t\.jsonl, line 3 \(row 1\): .*{complaint}"):
        read_tasks(tmp_path / "t.jsonl")


@pytest.mark.parametrize("name", [name for name in GENERATED if name != "visual"])
def test_a_whole_task_comes_back_as_it_was(tmp_path, name):
    require(name)
    # For `web`, the task that test_families.py solves, so that the browser's view of it is cached.
    rows = [asdict(make_task(name, level=4 if name == "web" else 2))]
    assert [asdict(task) for task in read_tasks(write_jsonl(tmp_path / "t.jsonl", rows))] == rows


def test_a_printed_task_has_no_pictures_and_so_is_refused(tmp_path):
    with pytest.raises(InputError, match="refers to a picture that the row does not have"):
        read_tasks(write_jsonl(tmp_path / "t.jsonl", [asdict(make_task("visual"))]))


def test_gsm8k_answers_and_steps():
    path = shared_file("gsm8k_train_1000.jsonl")
    tasks, rows = read_tasks(path), [json.loads(line) for line in path.open()]
    assert [task.data["answer"] for task in tasks] == [row["answer"].split("#### ")[1] for row in rows]
    assert all(task.data["steps"] and "<<" not in "".join(task.data["steps"]) for task in tasks)
