"""Rows in the layouts of public data sets. The rows themselves are made up."""

import csv
import re

import pytest

import ninefold
from ninefold.core.errors import InputError
from ninefold.data.keys import text_key
from ninefold.data.questions.prompts import answer_of
from ninefold.data.reading.reader import ReadConfig, RowReader
from ninefold.envs.custom.family import UserFamily
from ninefold.envs.general.grading.grader import grade_task
from ninefold.envs.task_files import read_tasks, task_from_row
from support.files import ROOT, shared_file, write_jsonl

FISH = "Which is a fish?"
ANIMALS = ["owl", "ant", "cod", "elk"]
LETTERED = dict(zip("ABCD", ANIMALS, strict=True))
SHOWN = f"{FISH}\n\n(A) owl\n(B) ant\n(C) cod\n(D) elk"
PASSAGE = "Mia has 9 figs and eats 2."
LEFT = {"question": "How many are left?", "answer": 7}
ASKED = [{"role": "user", "content": "Which colour?"}]


@pytest.fixture
def read(tmp_path):
    def read(*rows, **settings):
        return read_tasks(write_jsonl(tmp_path / "t.jsonl", rows), reader=RowReader(ReadConfig(**settings)))

    return read


def answers(tasks):
    return [task.data["answer"] for task in tasks]


def shared_case(name):
    path = ROOT.parent / "shared" / "cases" / "rows" / name
    if not path.exists():
        pytest.skip(f"the case ../shared/cases/rows/{name} is absent")
    return path


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ANIMALS, "answer": "c"},
        {"choices": ANIMALS, "answer": "Cod"},
        {"choices": ANIMALS, "answer": "(C) cod"},
        {"choices": ANIMALS, "answer": "It swims.\nAnswer: C"},
        {"choices": "['owl' 'ant' 'cod' 'elk']", "answer": "C"},
        {"choices": {"text": ANIMALS, "label": list("ABCD")}, "answerKey": "C"},
        {"choices": {"text": ANIMALS, "label": list("1234")}, "answerKey": "3"},
        {
            "question": {"stem": FISH, "choices": [{"label": k, "text": v} for k, v in LETTERED.items()]},
            "answerKey": "C",
        },
        {"options": dict(reversed(LETTERED.items())), "answer": "cod", "answer_idx": "C", "meta_info": "step1"},
        {"options": [{"key": key, "value": text} for key, text in LETTERED.items()], "answer_idx": "C"},
        {"options": ["A)owl", "B)ant", "C)cod", "D)elk"], "correct": "C"},
        {"options": "a ) owl , b ) ant , c ) cod , d ) elk", "correct": "c"},
        {"options": "A. owl\nB. ant\nC. cod\nD. elk", "answer": "C"},
        {"options": "owl | ant | cod | elk", "answer": "cod"},
        {"options": ANIMALS, "answer": "C", "answer_index": 2, "cot_content": "", "src": "own"},
        {"answers": ANIMALS, "correct_answer": "cod"},
        LETTERED | {"E": "", "answer": "C"},
        {f"option_{key}": text for key, text in LETTERED.items()} | {"label": "C"},
    ],
)
def test_each_layout_of_choices_gives_one_task(read, columns):
    (task,) = read({"question": FISH} | columns)
    assert (task.prompt, task.key, task.data["answer"]) == (SHOWN, text_key(SHOWN), "(C) cod")


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"ctx": "A man dives. He", "ctx_a": "A man dives.", "endings": ["flies", "swims"], "label": "1"}, "(B) swims"),
        ({"goal": "Dry a cup.", "sol1": "Use soup.", "sol2": "Use a towel.", "label": 1}, "(B) Use a towel."),
        ({"sentence": "Al beat Bo, so _ won.", "option1": "Al", "option2": "Bo", "answer": "1"}, "(A) Al"),
        ({"question": "1 + 2?", "a": 1, "b": 2, "answer": 3}, "3"),
        ({"body": PASSAGE, "question": "Left?", "answer": "7 (figs)", "formula": "9-2=7"}, "7"),
        ({"question": "Where is x < 1?", "answer": "[0, 1]"}, "[0, 1]"),
        ({"question": "Roots?", "final_answer": ["2", "3"], "is_multiple_answer": True, "error": None}, "2, 3"),
    ],
)
def test_an_unambiguous_layout_needs_no_setting(read, row, answer):
    assert answers(read(row)) == [answer]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("texts", "given", "letters"),
    [
        (ANIMALS, [2, 0], "CA"),
        (ANIMALS, [2, 4], "BD"),
        (["3", "2", "9", "7"], [3, 0], "DA"),
        (["3", "2", "9", "7"], [3, 9], "AC"),
        (["B", "A", "x", "y"], ["A", "D"], "AD"),
        (ANIMALS, [2, 3], None),
        (ANIMALS, [0, 4], None),
        (["3", "2", "9", "7"], [3, 2], None),
    ],
)
def test_the_whole_file_says_what_a_number_means(tmp_path, suffix, texts, given, letters):
    rows = [{"question": f"Q{number}?", "choices": texts, "answer": answer} for number, answer in enumerate(given)]
    path = write_jsonl(tmp_path / f"t{suffix}", rows)
    if suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    if letters is None:
        with pytest.raises(InputError, match=r"data\.first_choice=0 or data\.first_choice=1"):
            read_tasks(path)
    else:
        assert "".join(answer[1] for answer in answers(read_tasks(path))) == letters


@pytest.mark.parametrize(("setting", "answer"), [("0", "(C) 9"), ("1", "(B) 5"), ("text", "(A) 2")])
def test_first_choice_says_what_a_number_means_where_the_file_cannot(tmp_path, setting, answer):
    path = write_jsonl(tmp_path / "t.jsonl", [{"question": "q", "choices": [2, 5, 9], "answer": 2}])
    assert ninefold.read(path, f"data.first_choice={setting}")[0]["data"]["answer"] == answer


def test_distractors_become_choices_in_an_order_that_hides_the_answer(read):
    rows = [{"Question": "q", "Correct Answer": f"r{n}", "distractor1": f"x{n}", "distractor2": "y"} for n in range(30)]
    tasks = read(*rows)
    assert all(task.data["answer"] in task.prompt and task.prompt.count("\n(") == 3 for task in tasks)
    assert [answer[4:] for answer in answers(tasks)] == [row["Correct Answer"] for row in rows]
    assert {answer[1] for answer in answers(tasks)} == set("ABC")


@pytest.mark.parametrize(
    ("columns", "before"),
    [
        ({"Body": PASSAGE, "question_concat": f"{PASSAGE} How many are left?"}, PASSAGE),
        ({"passage": PASSAGE, "title": "On the eating of some figs"}, PASSAGE),
        ({"context": {"title": ["Mia"], "sentences": [["She has 9.", " She eats 2."]]}}, "Mia\nShe has 9. She eats 2."),
        ({"context": [["Mia", ["She has 9."]], ["Figs", ["Two go."]]]}, "Mia\nShe has 9.\n\nFigs\nTwo go."),
        ({"table_title": "Figs", "table": [["had", 9], ["ate", 2]]}, "Figs\n\nhad | 9\nate | 2"),
    ],
)
def test_a_passage_is_shown_before_the_question_and_is_part_of_its_key(read, columns, before):
    (task,) = read(LEFT | columns)
    assert task.prompt == f"{before}\n\nHow many are left?"
    assert task.key == text_key(task.prompt)


def test_a_unit_and_an_instruction_are_shown(read):
    (task,) = read(LEFT | {"unit": "kg", "instruction": "Be brief."})
    assert (task.prompt, task.key) == ("Be brief.\n\nHow many are left?\n\nUnit: kg", "how many are left? unit: kg")


@pytest.mark.parametrize(
    "columns",
    [
        {"answers": ["grey", "gray", "grey"]},
        {"answers": '["grey", "gray"]'},
        {"answers": {"text": ["grey", "gray"], "answer_start": [0, 9]}},
        {"answers": [{"text": "grey", "answer_start": 0}, {"text": "gray", "answer_start": 9}]},
        {"answer": {"aliases": ["gray", "grey"], "value": "grey"}, "entity_pages": {"title": []}},
        {"answer": "grey", "answer_aliases": ["gray"]},
        {"golden_answers": ["grey", "gray"]},
        {"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": {"target": ["grey", "gray"]}}},
    ],
)
def test_any_accepted_answer_earns_the_reward(read, columns):
    (task,) = read({"question": "Which colour?"} | columns)
    assert task.data == {"answer": "grey", "steps": [], "answers": ["grey", "gray"]}
    assert [grade_task(task, f"Answer: {word}").score for word in ("grey", "gray", "red")] == [1, 1, 0]


@pytest.mark.parametrize("columns", [{"answer": [2, 3]}, {"answers": [2, 3]}, {"answers_spans": {"spans": [2, 3]}}])
def test_an_ambiguous_list_needs_answer_lists(read, columns):
    row = {"question": "Which?"} | columns
    with pytest.raises(InputError, match=r"data\.answer_lists=any"):
        read(row)
    assert read(row, answer_lists="any")[0].data["answers"] == ["2", "3"]
    assert read(row, answer_lists="all")[0].data == {"answer": "2, 3", "steps": []}
    assert read(row, answer_lists="list")[0].data == {"answer": "[2, 3]", "steps": []}


def test_a_boolean_accepts_yes_or_no(read):
    assert read({"question": "is ice cold", "answer": True})[0].data["answers"] == ["true", "yes"]


@pytest.mark.parametrize(
    "reward_model",
    [
        {"style": "model", "ground_truth": "Blue is nice."},
        {"style": "rule", "ground_truth": {"target": 24, "numbers": [4, 6]}},
        {"style": "rule", "ground_truth": '{"func_name": "no_commas"}'},
    ],
)
def test_a_verl_row_with_no_one_answer_is_only_for_a_users_reward(read, reward_model):
    row = {"prompt": ASKED, "reward_model": reward_model}
    with pytest.raises(InputError, match="write a reward function"):
        read(row)
    assert UserFamily("own", None).read(row).data["reward_model"] == reward_model


@pytest.mark.parametrize("tests", ['{"inputs": ["1"]}', "assert f(1) == 2", ["assert f(1) == 2"]])
def test_test_cases_are_never_an_answer(tests):
    with pytest.raises(ValueError, match=r"reward_model\.ground_truth"):
        task_from_row({"prompt": ASKED, "reward_model": {"ground_truth": tests}})


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("image", "cat"),
        ("file_name", "clips/1.wav"),
        ("hint", "Subtract."),
        ("tolerance", 0.1),
        ("error", "1e-2"),
        ("numbers", "9 2"),
        ("setting", PASSAGE),
        ("supporting_text", PASSAGE),
        ("vignette", "米娅有九个无花果然后吃了两个"),
        ("extras", {"scene": PASSAGE}),
        ("pool", ["6", "7"]),
        ("grid", [[9], [2]]),
    ],
)
def test_a_column_that_could_change_the_meaning_is_refused_with_overrides(read, column, value):
    row = LEFT | {column: value}
    keys = (
        f"`{column}`.*" + re.escape(f"data.columns.context={column}") + ".*" + re.escape(f"ignore_columns=[{column}]")
    )
    with pytest.raises(InputError, match=keys):
        read(row)
    assert read(row, ignore_columns=[column])[0].prompt == LEFT["question"]


@pytest.mark.parametrize(
    ("question", "column", "value"),
    [("How long is this word?", "word", "fig"), ("What is x + 1?", "x", 2), ("Solve it.", "equation", "2y = 6")],
)
def test_a_column_that_the_question_points_to_is_refused(read, question, column, value):
    with pytest.raises(InputError, match=f"`{column}` may be part of the question"):
        read({"question": question, column: value, "answer": 3})


def test_the_mapping_in_a_refusal_keeps_the_context(read):
    row = LEFT | {"context": PASSAGE, "hint": "Subtract."}
    with pytest.raises(InputError, match=r"data\.columns\.context=context\+hint"):
        read(row)
    assert read(row, columns={"context": "context+hint"})[0].prompt == f"{PASSAGE}\n\nSubtract.\n\nHow many are left?"


def test_the_overrides_in_a_refusal_work_as_they_are_printed(tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", [LEFT | {"Writer's Note (1)": PASSAGE}])
    with pytest.raises(InputError) as refusal:
        ninefold.read(path)
    showing, ignoring = re.findall(r"(?:with|set) (data\.\S+?),? ", str(refusal.value))
    assert ninefold.read(path, showing)[0]["prompt"] == f"{PASSAGE}\n\nHow many are left?"
    assert ninefold.read(path, ignoring)[0]["prompt"] == "How many are left?"
    assert ninefold.read(path, "data.columns.solution=Writer's Note (1)")[0]["data"]["steps"] == [PASSAGE]


def test_skipping_drops_rows_with_a_picture_but_never_hides_an_unknown_column(read):
    assert len(read(LEFT | {"image": "a.png"}, LEFT | {"image": None}, skip_bad_rows=True)) == 1
    with pytest.raises(InputError, match="`review` may be part"):
        read(LEFT | {"review": "Fine"}, LEFT | {"review": PASSAGE}, skip_bad_rows=True)


def test_ordinary_metadata_is_not_refused(read):
    metadata = {
        "unique_id": "test/algebra/1.json",
        "source": "A book of sums for the young, by nobody.",
        "level": "Level 5",
        "subject": "high school maths and its uses in life",
        "Equation": "( 9.0 - 2.0 )",
        "concepts": ["sums", "figs"],
        "extra_info": {"index": 0, "question": PASSAGE},
        "big_model": {"is_correct": True, "solution": PASSAGE},
        "generations": [PASSAGE],
        "Pre-Revision Incorrect Answer 1": PASSAGE,
        "hint": "",
        "has_image": False,
        "seen_in": "2019 Spring Round 2",
    }
    assert read(LEFT | {"body": PASSAGE} | metadata)[0].prompt == f"{PASSAGE}\n\nHow many are left?"


def test_a_users_reward_gets_every_column(tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", [LEFT | {"hint": "Subtract.", "image": "a.png", "a": "x", "b": "y"}])
    reader = RowReader(ReadConfig(ignore_columns=["hint", "image"]))
    (task,) = read_tasks(path, {"own": UserFamily("own", None)}, reader, "own")
    assert (task.prompt, task.data["hint"], task.data["image"]) == (LEFT["question"], "Subtract.", "a.png")


@pytest.mark.parametrize(
    ("columns", "steps"),
    [
        ({"answer": "7"}, []),
        ({"answer": "The answer is 7"}, []),
        ({"answer": "\\[\n\\boxed{7}\n\\]"}, []),
        ({"answer": 7, "solution": "7"}, []),
        ({"answer": "9 - 2 = <<9-2=7>>7\n#### 7"}, ["9 - 2 = 7"]),
        ({"solution": "We get $9 - 2 = \\boxed{7}$."}, ["We get $9 - 2 = \\boxed{7}$."]),
        ({"answer": 7, "solution": ["Take 2.\nThat leaves $\\boxed{7}$."]}, ["Take 2.", "That leaves $\\boxed{7}$."]),
        ({"answer": 7, "rationale": "Take 2.\n**Final answer:** 7"}, ["Take 2."]),
        ({"answer": 7, "explanation": "Take 2 from 9."}, ["Take 2 from 9."]),
        ({"answer": 7, "solution": "Add them.\n\\boxed{11}"}, []),
        ({"answer": 7, "solution": "Add them up.\nSo we get 11."}, []),
        ({"answer": 7, "solution": "Take 2.\nSo we get 7."}, ["Take 2.", "So we get 7."]),
        ({"answer": 7, "response": "Guess.\nAnswer: 7", "is_correct": False}, []),
        ({"target": 7, "response": "Guess.\nAnswer: 11", "reward": 0}, []),
        ({"solution": "Take 2.\n#### 7", "response": "11", "correct": False}, ["Take 2."]),
        ({"response": "Take 2.\nAnswer: 7", "label": True, "reward": 1}, ["Take 2."]),
        ({"answer": 7, "reasoning": "Add them.", "response": "I make it 11."}, []),
        ({"response": "<think>Is the answer: 11?\nNo.</think>\n7"}, ["Is the answer: 11?", "No."]),
        ({"messages": [*ASKED, {"role": "assistant", "content": "<think>Take 2.</think>Answer: 7"}]}, ["Take 2."]),
    ],
)
def test_steps_are_all_of_the_working(read, columns, steps):
    assert read({"question": "9 - 2?"} | columns)[0].data == {"answer": "7", "steps": steps}


def test_a_rationale_may_end_in_a_choices_letter(read):
    rows = [
        {"question": FISH, "options": ANIMALS, "correct": "C", "rationale": f"It swims.\nAnswer: {x}"} for x in "CD"
    ]
    assert [task.data["steps"] for task in read(*rows)] == [["It swims."], []]


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        ({"solution": "Both sides are equal, as was to be shown."}, "must be one line, or end in"),
        ({"answer": "proof", "question_type": "proof"}, "no one answer"),
        ({"answers": {"text": [], "answer_start": []}}, "`answers` must be"),
        ({"answer": {"number": "7", "spans": []}}, r"data\.columns\.answer=answer\.NAME"),
        ({"answer": "['grey', 'gray']"}, r"data\.answer_lists"),
        ({"completion": "0", "label": False}, "`label` marks `completion` as wrong"),
        ({"response": "So \\boxed{3}", "is_correct": False}, "marks `response` as wrong"),
        ({"solution": "So \\boxed{3}", "correct": "False"}, "marks `solution` as wrong"),
        ({"output": "3", "reward": -1.0}, "marks `output` as wrong"),
        ({"choices": ANIMALS, "response": "B", "reward": 0}, "marks `response` as wrong"),
        ({"solution": "It has \\boxed{2} rows, so \\boxed{6} in all."}, "several boxes"),
        ({"messages": ASKED, "ground_truth": '{"func_name": "no_commas"}'}, "write a reward function"),
        ({"options": {"A": "owl", "B": "cod"}, "answer": "owl", "answer_idx": "B"}, "name different choices"),
        ({"label": 1}, r"data\.columns\.answer=label"),
        ({"choices": ANIMALS, "answer": "eel"}, "one choice in `choices`"),
        ({"choices": ANIMALS, "answer": ["A", "C"]}, "several choices"),
        ({"options": "owl and cod", "answer": "cod"}, r"data\.columns\.choices=NAME"),
    ],
)
def test_a_row_with_no_clear_answer_is_refused(read, columns, complaint):
    with pytest.raises(InputError, match=complaint):
        read({"question": "q"} | columns)


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        ("Factor it.\nThe roots are $\\boxed{2}$ and $\\boxed{3}$.", "2, 3"),
        ("So $x = \\boxed{1}$, $x = \\boxed{2}$, or\n$x = \\boxed{3}$.", "1, 2, 3"),
        ("First $\\boxed{2}$. Then $\\boxed{3}$.", "3"),
        ("It is \\boxed{\\frac{3}{4}}, or \\boxed{0.75}.", "0.75"),
        ("The answer is 5 apples because 2+3=5.", "5 apples"),
        ("Answer: Paris, since it is the capital", "Paris"),
        ("Answer: Star Wars - The Last Jedi", "Star Wars - The Last Jedi"),
    ],
)
def test_the_answer_is_all_that_a_solution_concludes_and_no_more(read, solution, answer):
    assert answers(read({"question": "q", "answer": solution})) == [answer]


@pytest.mark.parametrize(
    ("column", "values"), [("target_language", ["French", "German"]), ("title", ["Dune", "Emma"]), ("base", [2, 8])]
)
def test_a_column_that_alone_tells_two_answers_apart_is_refused(read, column, values):
    rows = [{"question": "Which?", column: value, "answer": f"word{n}"} for n, value in enumerate(values)]
    with pytest.raises(InputError, match=rf"`{column}` may be part of the question.*ignore_columns=\[{column}\]"):
        read(*rows, skip_bad_rows=True)
    assert len(read(*rows, ignore_columns=[column])) == 2
    assert len({task.key for task in read(*rows, columns={"context": column})}) == 2
    assert len(read(*(row | {"answer": "same"} for row in rows))) == 2


def test_ids_and_sources_do_not_explain_a_contradiction(read):
    rows = [{"question": f"Q{n % 9}?", "answer": n, "id": n, "source": "x" * n, "serial": f"r{n}"} for n in range(11)]
    assert len(read(*rows)) == 11


def test_a_conversation_with_a_choice_by_number_is_told_the_remedy():
    with pytest.raises(ValueError, match="write the letter in the file"):
        answer_of({"question": FISH, "choices": ANIMALS, "answer": 2})


def test_a_file_with_numbered_choices_needs_first_choice():
    path = shared_case("tasks_choice_by_number.jsonl")
    with pytest.raises(InputError, match=r"data\.first_choice=0"):
        ninefold.read(path)
    assert ninefold.read(path, "data.first_choice=0")[0]["data"]["answer"] == "(C) cod"


def test_a_file_with_several_answers_to_a_row_accepts_each():
    path = shared_case("tasks_several_answers.jsonl")
    with pytest.raises(InputError, match=r"row 2.*1 of 3 rows.*data\.skip_bad_rows=true"):
        read_tasks(path)
    tasks = read_tasks(path, reader=RowReader(ReadConfig(skip_bad_rows=True)))
    assert [[grade_task(task, f"Answer: {x}").score for x in task.data["answers"]] for task in tasks] == [[1, 1]] * 2


def test_a_file_with_a_passage_in_body_shows_it():
    (task,) = read_tasks(shared_case("tasks_story_in_body.jsonl"))
    story, question = task.prompt.split("\n\n")
    assert ("30" in story, question.endswith("?"), task.data["answer"]) == (True, True, "18")


@pytest.mark.parametrize(
    ("name", "count"), [("svamp.jsonl", 1000), ("reviews.csv", 990), ("gsm8k_model_solutions_200.jsonl", 200)]
)
def test_public_files_load_with_the_default_settings(name, count):
    assert len(read_tasks(shared_file(name))) == count
