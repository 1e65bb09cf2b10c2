import json

import pytest

from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.general.corpus import PASSAGE_CHARACTERS, has_phrase, read_corpus
from ninefold.envs.task_files import read_tasks
from ninefold.envs.types import Call, ToolError
from support.files import write_jsonl
from support.tasks import make_task, solved, verdict


@pytest.fixture
def library(tmp_path):
    (tmp_path / "docs/.git").mkdir(parents=True)
    (tmp_path / "docs/.git/hidden.txt").write_text("The lighthouse is secret.")
    (tmp_path / "docs/coast.md").write_text("# Coast\r\n\r\nThe lighthouse keeper is Zoë.", encoding="utf-16")
    (tmp_path / "docs/farm.TXT").write_text("The farm has cows.")
    return tmp_path / "docs"


def test_a_question_over_the_users_folder_is_searched_and_graded(library, tmp_path):
    row = {"question": "Who keeps the lighthouse?", "answer": "See the coast.\n#### Zoë", "corpus": "docs"}
    (task,) = read_tasks(write_jsonl(tmp_path / "tasks.jsonl", [row]))
    env = FAMILIES["research"].open(task)
    assert env.call(Call("search", {"query": "LIGHTHOUSE?"})) == "#0 coast: # Coast The lighthouse keeper is Zoë."
    assert env.call(Call("search", {"query": "?!"})) == "Nothing found."
    with pytest.raises(ToolError):
        env.call(Call("open", {"id": -1}))
    assert (task.data["answer"], verdict(task, solved(task)).score) == ("Zoë", 1)


@pytest.mark.parametrize(
    ("text", "phrase", "found"),
    [
        ("I write C daily.", "C++", False),
        ("I write c++, daily.", "C++", True),
        ("It has 5 legs.", "$5", False),
        ("On  Mon-day", "on mon day", True),
        ("A mapled wood", "maple", False),
        ("我住在北京市", "北京", True),
    ],
)
def test_a_phrase_is_found_as_whole_words_with_its_symbols(text, phrase, found):
    assert has_phrase(text, phrase) == found


@pytest.mark.parametrize(("corpus", "named"), [("absent", r"row 0\): `corpus`"), ("docs/.git/empty", "with text in")])
def test_a_missing_or_empty_corpus_is_refused(library, tmp_path, corpus, named):
    (library / ".git/empty").mkdir()
    with pytest.raises(InputError, match=named):
        read_tasks(write_jsonl(tmp_path / "tasks.jsonl", [{"question": "Who?", "answer": "Zoë", "corpus": corpus}]))


def test_cutting_a_document_loses_nothing(tmp_path):
    text = "A title\n\n" + "A short sentence. " * 100 + "\n\n" + "x" * 2000 + " and " + "word " * 500
    (tmp_path / "long.txt").write_text(text)
    passages = [passage.text for passage in read_corpus(tmp_path).passages]
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert max(map(len, passages)) <= PASSAGE_CHARACTERS


def test_skipping_the_errata_costs_score():
    tasks = [make_task("research", 4, seed) for seed in range(60)]
    assert 0.5 < sum(verdict(task, solved(task, care=0)).score for task in tasks) / 60 < 0.95


@pytest.mark.parametrize(
    ("change", "score"),
    [
        (lambda totals: {key: float(value) for key, value in reversed(totals.items())}, 1),
        (lambda totals: {key: value + 1 for key, value in totals.items()}, 0),
        (lambda totals: totals | {"nowhere": 0}, 0),
        (list, 0),
    ],
)
def test_an_analysis_is_judged_by_its_file_however_that_was_made(change, score):
    task = make_task("analysis", 5)
    env = FAMILIES["analysis"].open(task)
    env.files.change({"result.json": json.dumps(change(task.data["totals"]))})
    assert verdict(task, env).score == score


def test_analysis_code_is_confined_and_stopped(tmp_path):
    (tmp_path / "secret").write_text("hidden")
    env = FAMILIES["analysis"].open(make_task("analysis"))
    assert "hidden" not in env.call(Call("python", {"code": f"print(open({str(tmp_path / 'secret')!r}).read())"}))
    assert env.call(Call("python", {"code": "while True: pass"})).endswith("limit on time.")
    assert env.call(Call("python", {"code": "import json, math, re\nprint(6 * 7)"})) == "42\n"
