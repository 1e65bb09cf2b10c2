import pytest

from ninefold.envs.custom.verifiers.tasks import task_lists
from ninefold.envs.sources import split_of


def entry(question, answer="", *, index=0, **columns):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "An example?"},
        {"role": "assistant", "content": "Its answer."},
        {"role": "user", "content": question},
    ]
    return {
        "messages": messages,
        "answer": answer,
        "row": {"prompt": messages, "answer": answer, "example_id": index, **columns},
    }


def keys(train, held_out=()):
    return [[task.key for task in side] for side in task_lists("own", {"train": train, "held_out": list(held_out)})]


def test_a_task_is_the_last_question_with_the_system_prompt():
    (task,), _ = task_lists("own", {"train": [entry("Why?", "So.")], "held_out": []})
    assert (task.env, task.prompt, task.system, task.data["answer"]) == ("own", "Why?", "Be brief.", "So.")


def test_one_question_has_one_key_whatever_else_its_rows_hold():
    train = [entry(f"Question {number}?", "1", source="train") for number in range(20)]
    train_keys, held_out_keys = keys(train, [entry("Question 3?", "1.0", source="test")])
    assert held_out_keys == [train_keys[3]]
    assert len(set(train_keys)) == 20


def test_a_game_that_always_opens_alike_is_told_apart_by_its_answers():
    train = [entry("Guess my word.", f"word {number}", source="train") for number in range(20)]
    train_keys, held_out_keys = keys(train, [entry("Guess my word.", "word 3", source="test")])
    assert held_out_keys == [train_keys[3]]
    assert len(set(train_keys)) == 20


def test_or_by_its_data_but_never_by_a_rows_position():
    train_keys, _ = keys([entry("Play.", index=number, seed=number % 20) for number in range(40)])
    assert train_keys[:20] == train_keys[20:]
    assert {split_of(key) for key in train_keys} == {"train", "held_out"}


def test_one_data_set_given_as_both_is_split():
    rows = [entry(f"Question {number}?") for number in range(20)]
    assert keys(rows, rows) == keys(rows)


def test_an_incidental_column_never_puts_a_question_on_both_sides():
    sides = [[entry(f"Question {number}?", "1", split=split) for number in range(50)] for split in ("train", "test")]
    assert keys(*sides)[1] == []
    copies, _ = keys([entry(f"Question {number}?", "1", copy=copy) for number in range(30) for copy in range(16)])
    assert len(set(copies)) == 30


def test_a_part_of_the_held_out_set_is_trained_on_and_the_rest_is_scored():
    rows = [entry(f"Question {number}?") for number in range(100)]
    everything, _ = keys(rows)
    assert keys(rows[:10], rows) == [everything[:10], everything[10:]]


def test_every_row_of_a_benchmark_is_scored():
    _, held_out_keys = keys([], [entry("Which?", "a"), entry("Which?", "b")])
    assert len(set(held_out_keys)) == 2


def test_a_prompt_with_a_picture_is_refused():
    with pytest.raises(ValueError, match="holds image_url"):
        keys([entry([{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {}}])])
