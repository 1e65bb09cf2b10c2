import pytest

from ninefold.data.keys import text_key
from ninefold.envs.general.answer_format import DEFAULT_INSTRUCTION, final_reply, with_answer_format
from ninefold.envs.task_files import task_from_row
from ninefold.harnesses.conversations import Message, conversation_from_row

USER = {"role": "user", "content": "6 x 7?"}
ASSISTANT = {"role": "assistant", "content": "42"}
ONE_EXCHANGE = [
    {"question": "6 x 7?", "answer": 42},
    {"problem": "6 x 7?", "solution": "42"},
    {"prompt": "6 x 7?", "completion": " 42"},
    {"prompt": [USER], "completion": [ASSISTANT]},
    {"instruction": "6 x 7?", "input": "", "output": "42"},
    {"messages": [USER, ASSISTANT]},
    {"messages": repr([USER | {"content": [{"type": "text", "text": "6 x 7?"}]}, ASSISTANT])},
    {"conversations": [{"from": "human", "value": "6 x 7?"}, {"from": "gpt", "value": "42"}]},
    {"data_source": "own", "prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "42"}},
]


@pytest.mark.parametrize("row", ONE_EXCHANGE)
def test_each_layout_serves_as_a_task_and_as_a_conversation(row):
    task = task_from_row(row)
    assert (task.prompt, task.data["answer"]) == ("6 x 7?", "42")
    assert conversation_from_row(row).messages == (Message("user", "6 x 7?"), Message("assistant", "42"))


def test_a_task_keeps_its_system_message_and_its_choices():
    task = task_from_row(
        {"prompt": [{"role": "system", "content": "Pick."}, USER], "options": [40, 42], "answer": "42"}
    )
    assert (task.system, task.prompt, task.data["answer"]) == ("Pick.", "6 x 7?\n\n(A) 40\n(B) 42", "(B) 42")


@pytest.mark.parametrize("column", ["system", "system_prompt"])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "6 x 7?", "answer": 42},
        {"brief": "Write a note.", "reference": "Dear all, the meeting is on Monday."},
        {"text": "Add one.", "code": "def f(x):\n    return x + 1", "test_list": ["assert f(1) == 2"]},
        {"question": "Double the input.", "tests": [{"input": "2", "output": "4"}]},
    ],
)
def test_every_kind_of_row_keeps_its_system_message_out_of_the_user_message(row, column):
    plain = task_from_row(row)
    task = task_from_row(row | {column: "Be good."})
    assert (task.system, task.prompt, task.key) == ("Be good.", plain.prompt, plain.key)


def test_a_system_column_and_a_system_message_are_both_kept():
    row = {"system": "Be good.", "prompt": [{"role": "system", "content": "Be brief."}, USER], "answer": 42}
    assert task_from_row(row).system == "Be good.\n\nBe brief."


def test_a_system_message_can_ask_for_the_answer_format():
    task = task_from_row({"system": "Put the answer in \\boxed{}.", "question": "6 x 7?", "answer": 42})
    assert with_answer_format(task, DEFAULT_INSTRUCTION).prompt == "6 x 7?"
    assert final_reply(task, "42") == "\\boxed{42}"


@pytest.mark.parametrize("more", [{"system": "Be good."}, {"context": "Sums."}])
def test_a_row_has_one_key_as_a_task_and_as_a_conversation(more):
    row = {"problem": "6 x 7?", "solution": "Six sevens are 42.", "answer": 42} | more
    question, reply = conversation_from_row(row).messages
    assert (task_from_row(row).key, reply.text) == (text_key(question.text), row["solution"])


def test_a_longer_conversation_is_no_task():
    with pytest.raises(ValueError, match=r"data\.sft"):
        task_from_row({"messages": [USER, ASSISTANT, USER, ASSISTANT]})
