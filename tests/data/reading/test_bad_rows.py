import json
import logging

import pytest

import ninefold
from ninefold.cli.commands.score import ScoreConfig, score_responses
from ninefold.cli.commands.show import ShowConfig, show
from ninefold.core.errors import InputError
from ninefold.data.reading.reader import ReadConfig, RowReader
from ninefold.envs.task_files import read_numbered_tasks
from support.files import write_harbor_task, write_jsonl
from support.tasks import require

SKIP = ReadConfig(skip_bad_rows=True)
SUMS = [{"question": f"{number} + 1?", "answer": number + 1} for number in range(6)]


@pytest.fixture
def log(caplog, monkeypatch):
    """The command line stops its log from reaching pytest's."""
    monkeypatch.setattr(logging.getLogger("ninefold"), "propagate", True)
    caplog.set_level(logging.INFO, "ninefold")
    return caplog


@pytest.fixture
def damaged(tmp_path):
    lines = list(map(json.dumps, SUMS))
    lines[0] = '{"question": "cut'
    for index in (2, 5):
        lines[index] = '{"question": "q", "answer": ""}'
    path = tmp_path / "t.jsonl"
    path.write_text("\n\n".join(lines))
    return path


def test_one_message_names_every_bad_row_and_the_key(damaged):
    with pytest.raises(InputError) as refusal:
        read_numbered_tasks(damaged)
    message = str(refusal.value)
    assert message.startswith(f"{damaged}, line 1 (row 0): not JSON")
    assert "3 of 6 rows" in message
    assert "[row 2 at line 5, row 5 at line 11: `answer` must be" in message
    assert "data.skip_bad_rows=true" in message
    assert "\n" not in message


def test_the_message_stays_short_for_many_rows(tmp_path):
    rows = [{"question": "q", "choices": ["x", "y"], "answer": f"word{number}"} for number in range(500)]
    with pytest.raises(InputError, match=r"500 of 506 rows.*and 480 more") as refusal:
        read_numbered_tasks(write_jsonl(tmp_path / "t.jsonl", SUMS + rows))
    assert len(str(refusal.value)) < 1000


def test_rows_keep_their_numbers_when_others_are_left_out(damaged, log):
    tasks = read_numbered_tasks(damaged, reader=RowReader(SKIP))
    assert {number: task.data["answer"] for number, task in tasks.items()} == {1: "2", 3: "4", 4: "5"}
    assert "3 of 6 rows cannot be used, and are left out: [row 0 at line 1: not JSON" in log.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "question,answer\nq,1\nq,1,000\nr,2\n"),
        ("a.csv", "question;answer\nq;1\nq;1,000\nr;2\n"),
        ("a.json", '[{"question": "q", "answer": 1}, {"answer": 1, "answer": 2}, {"question": "r", "answer": 2}]'),
    ],
)
def test_reading_goes_on_after_a_row_that_cannot_be_read(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert list(read_numbered_tasks(tmp_path / name, reader=RowReader(SKIP))) == [0, 2]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('question,answer\nq,1\n"q,2\nq,3\n', "a quote must close"), ("question,answer\nq,\nr,\n", "No row is left")],
)
def test_an_error_of_the_whole_file_cannot_be_skipped(tmp_path, text, complaint):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=complaint):
        read_numbered_tasks(tmp_path / "a.csv", reader=RowReader(SKIP))


def test_harbor_folders_are_rows(tmp_path):
    require("repository")
    for name in ("a", "c"):
        write_harbor_task(tmp_path / name, **{"solution/solve.sh": None})
    write_harbor_task(tmp_path / "b")
    with pytest.raises(InputError, match=r"2 of 3 rows.*row 0 at a, row 2 at c.*data\.skip_bad_rows"):
        read_numbered_tasks(tmp_path)
    assert list(read_numbered_tasks(tmp_path, reader=RowReader(SKIP))) == [1]


def test_score_goes_by_the_files_row_numbers(damaged, tmp_path):
    responses = write_jsonl(tmp_path / "r.jsonl", [{"task": task, "response": "Answer: 4"} for task in (3, 4, 5)])
    scored = list(score_responses(ScoreConfig(str(damaged), str(responses), data=SKIP)))
    assert [row["reward"] for row in scored] == [1, 0, None]
    assert "left out: `answer` must be" in scored[2]["reason"]


def test_show_goes_by_the_files_row_numbers(damaged):
    assert "3 + 1?" in show(ShowConfig(harness="hermes", tasks=str(damaged), row=3, data=SKIP))[0]
    with pytest.raises(InputError, match=r"row 2 of .* is left out"):
        show(ShowConfig(harness="hermes", tasks=str(damaged), row=2, data=SKIP))


def test_only_a_file_that_is_mostly_replies_is_shown_as_conversations(tmp_path):
    poem = {"question": "A poem?", "answer": "Roses are red,\nand so on."}
    path = write_jsonl(tmp_path / "t.jsonl", [poem, *SUMS])
    with pytest.raises(InputError, match=r"row 0.*must be one line.*1 of 7 rows"):
        ninefold.read(path)
    assert [task["env"] for task in ninefold.read(path, "data.skip_bad_rows=true")] == ["reasoning"] * 6
    write_jsonl(path, [SUMS[0], poem, poem])
    assert [len(conversation["messages"]) for conversation in ninefold.read(path, "data.skip_bad_rows=true")] == [
        2,
        2,
        2,
    ]


def test_unused_columns_are_logged_whenever_tasks_are_read(tmp_path, log):
    path = write_jsonl(tmp_path / "t.jsonl", [SUMS[0] | {"level": 3, "id": 7, "hint": "Count.", "passage": "Sums."}])
    read_numbered_tasks(path, reader=RowReader(ReadConfig(ignore_columns=["Hint"])))
    assert log.messages == [f"{path}: no use is made of 'hint', 'id', 'level'"]
