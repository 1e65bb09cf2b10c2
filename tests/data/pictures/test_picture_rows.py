import base64
import csv

import datasets
import pytest

from ninefold.core.errors import InputError
from ninefold.data.pictures.rows import with_pictures
from ninefold.data.pictures.text import without_pictures
from ninefold.data.reading.reader import ReadConfig, RowReader, read_rows
from ninefold.envs.custom.family import UserFamily
from ninefold.envs.custom.verdicts import fields_of
from ninefold.envs.task_files import read_tasks
from ninefold.harnesses.conversations import conversation_from_row
from support.files import write_jsonl
from support.pictures import data_url, file_bytes, noise, picture

QUESTION = {"question": "How many?", "answer": "3"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    for seed in range(3):
        noise(seed).save(tmp_path / "pictures" / f"{seed}.png")
    noise().save(tmp_path / "pictures/no-suffix", "PNG")
    return tmp_path


def tasks_of(folder, *rows, **config):
    write_jsonl(folder / "rows.jsonl", rows)
    return read_tasks(folder / "rows.jsonl", reader=RowReader(ReadConfig(**config)))


def user(*content):
    return {"role": "user", "content": list(content)}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    "row",
    [
        QUESTION | {"image": "pictures/0.png"},
        QUESTION | {"Images": [" pictures/0.png"]},
        QUESTION | {"images": "['pictures/0.png']"},
        QUESTION | {"image": data_url(noise())},
        QUESTION | {"image": base64.b64encode(file_bytes(noise())).decode()},
        QUESTION | {"image": base64.b64encode(file_bytes(noise(), "BMP")).decode()},
        QUESTION | {"image": "pictures/no-suffix"},
        {"prompt": [user({"type": "image", "image": "pictures/0.png"}, text("How many?"))], "answer": "3"}
        | {"images": ["pictures/0.png"]},
        QUESTION | {"images": [{"image": "file://pictures/0.png"}]},
        {"question": "<image 1>How many?", "answer": "3", "image_1": "pictures/0.png", "image_2": None},
        {"prompt": [{"role": "user", "content": "<image>How many?"}], "answer": "3", "images": ["pictures/0.png"]},
        {"prompt": [{"role": "user", "content": "How many?"}], "answer": "3", "image": "pictures/0.png"},
        {"prompt": [user({"type": "image"}, text("How many?"))], "answer": "3", "images": ["pictures/0.png"]},
        {"prompt": [user({"type": "image", "image": "pictures/0.png"}, text("How many?"))], "answer": "3"},
        {"prompt": [user({"type": "image_url", "image_url": {"url": data_url(noise())}}, text("How many?"))]}
        | {"answer": "3"},
    ],
)
def test_each_layout_gives_the_same_task(folder, row):
    (task,) = tasks_of(folder, row)
    assert without_pictures(task.prompt) == "[picture]How many?"
    assert task.pictures == (picture(),)
    assert task.data["answer"] == "3"


def test_a_csv_file_and_a_dataset_give_it_too(folder):
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer", "image"], ["How many?", "3", "pictures/0.png"]])
    dataset = datasets.Dataset.from_list([QUESTION | {"image": noise()}])
    dataset.to_parquet(folder / "rows.parquet")
    dataset.save_to_disk(folder / "saved")
    expected = tasks_of(folder, QUESTION | {"image": "pictures/0.png"})
    assert [read_tasks(folder / name) for name in ("rows.csv", "rows.parquet", "saved")] == [expected] * 3


def test_one_question_on_two_pictures_is_two_tasks(folder):
    rows = [{"question": "How many?", "answer": str(seed), "image": f"pictures/{seed}.png"} for seed in (0, 1)]
    first, second, again = tasks_of(folder, *rows, rows[0] | {"image": data_url(noise())})
    assert first.key != second.key
    assert first.key == again.key


def test_pictures_go_where_they_are_marked(folder):
    row = {"question": "Is <image 2> like <image 1>?", "answer": "no", "images": ["pictures/0.png", "pictures/1.png"]}
    (task,) = tasks_of(folder, row)
    assert without_pictures(task.prompt) == "Is [picture] like [picture]?"
    assert task.pictures == (picture(1), picture(0))


def test_a_mark_is_text_in_a_row_with_no_picture(folder):
    (task,) = tasks_of(folder, {"question": "What does SVG's <image> do?", "answer": "embeds", "image": ""})
    assert (task.prompt, task.pictures) == ("What does SVG's <image> do?", ())


def test_a_column_can_be_mapped_or_ignored(folder):
    (task,) = tasks_of(folder, QUESTION | {"figure": "pictures/0.png"}, columns={"images": "figure"})
    assert task.pictures == (picture(),)
    (task,) = tasks_of(folder, QUESTION | {"image": "missing.png"}, ignore_columns=["image"])
    assert task.pictures == ()


def test_a_containers_name_is_no_picture():
    row = {"prompt": "Build it.", "image": "python:3.11"}
    assert with_pictures(row, None) == (row, [])


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"image": "missing.png"}, r"row 1.*`image`: there is no such file \(.*missing\.png\)"),
        ({"image": "https://example.invalid/a.png"}, "row 1.*never fetched"),
        ({"image": "data:image/png;base64,@@"}, "row 1.*not valid base64"),
        ({"question": "<image> <image>", "image": "pictures/0.png"}, "row 1.*a place for picture 2, and has 1"),
        ({"question": "<image>", "images": ["pictures/0.png"] * 2}, "row 1.*2 pictures, and <image> marks only 1"),
        ({"images": "photos/17"}, "row 1.*no such file"),
        ({"question": f"<picture:{'0' * 32}>How many?"}, "row 1.*refers to a picture that the row does not have"),
        ({"choices": ["<image 1>", "3"], "image": "pictures/0.png"}, "row 1.*a choice must be text"),
        ({"brief": "Describe it.", "image": "pictures/0.png"}, "row 1.*its prompt would not show it"),
        ({"figure": "pictures/0.png"}, r"row 1.*data\.columns\.images=figure"),
    ],
)
def test_a_bad_picture_names_its_row(folder, cells, cause):
    with pytest.raises(InputError, match=cause):
        tasks_of(folder, QUESTION, QUESTION | cells)


def test_a_row_from_the_hub_may_not_name_a_file(folder):
    with pytest.raises(ValueError, match="may not name files"):
        with_pictures(QUESTION | {"image": str(folder / "pictures/0.png")}, None)


def test_a_conversation_has_pictures_in_its_messages_and_its_results(folder):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file_bytes(noise(1))).decode()}
    messages = [
        {"role": "user", "content": "<image>Look closer."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "zoom", "input": {}}]},
        user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}),
        {"role": "assistant", "content": "A cat."},
    ]
    tools = [{"name": "zoom", "description": "Zoom.", "input_schema": {"type": "object", "properties": {}}}]
    write_jsonl(folder / "chat.jsonl", [{"messages": messages, "tools": tools, "image": "pictures/0.png"}])
    (conversation,) = read_rows(folder / "chat.jsonl", conversation_from_row)
    question, _, result, _ = conversation.messages
    assert (question.text.pictures, result.text.pictures) == ((picture(0),), (picture(1),))


def test_a_reply_cannot_have_a_picture(folder):
    messages = [{"from": "human", "value": "Draw."}, {"from": "gpt", "value": "<image>"}]
    write_jsonl(folder / "chat.jsonl", [{"conversations": messages, "image": "pictures/0.png"}])
    with pytest.raises(InputError, match=r"row 0.*an assistant's message has a picture"):
        read_rows(folder / "chat.jsonl", conversation_from_row)


def test_a_picture_with_no_question_is_refused(folder):
    with pytest.raises(InputError, match="needs a question or messages"):
        tasks_of(folder, {"brief": "Describe it.", "image": "pictures/0.png"})


def test_a_mark_may_be_in_the_input_beside_an_instruction(folder):
    row = {"instruction": "Count.", "input": "In <image>.", "output": "3", "image": "pictures/0.png"}
    (task,) = tasks_of(folder, row)
    assert without_pictures(task.prompt) == "Count.\n\nIn [picture]."


def test_a_preference_pair_keeps_its_picture(folder):
    chosen = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A cat."}]
    row = {"prompt": "What is it?", "chosen": chosen, "rejected": "A dog.", "images": ["pictures/0.png"]}
    (conversation,) = read_rows(write_jsonl(folder / "chat.jsonl", [row]), conversation_from_row)
    assert conversation.pictures == [picture()]


def test_where_a_picture_stands_does_not_make_another_task(folder):
    questions = ("How many?", "<image>\nHow many?", "How many?\n<image>")
    tasks = tasks_of(folder, *({"question": each, "answer": "3", "image": "pictures/0.png"} for each in questions))
    assert len({task.key for task in tasks}) == 1


def test_a_users_code_gets_the_pictures_in_the_order_given(folder):
    row = {"question": "Is <image 2> in <image 1>, or <image 2>?", "images": ["pictures/0.png", "pictures/1.png"]}
    (task,) = read_tasks(write_jsonl(folder / "rows.jsonl", [row]), {"own": UserFamily("own", None)}, env="own")
    fields = fields_of(task)
    assert [image.tobytes() for image in fields["images"]] == [noise(0).tobytes(), noise(1).tobytes()]
    assert fields["prompt"] == "Is <image> in <image>, or <image>?"
