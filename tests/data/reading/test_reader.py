import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

import ninefold
from ninefold.core.errors import InputError
from ninefold.data.reading import json_rows
from support.files import write_jsonl

PAIRS = [("Who is Bond, in numbers?", "007"), ('Zoë said "half"; of 1', "0.5"), ("Two\nlines", "1200")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CSV = 'question,answer\n"Who is Bond, in numbers?",007\n"Zoë said ""half""; of 1",0.5\n"Two\nlines",1200\n'
SEMICOLONS = 'Question;Answer\nWho is Bond, in numbers?;007\n"Zoë said ""half""; of 1";0,5\n"Two\nlines";1.200\n'
NUMBERS = [ROWS[0], ROWS[1] | {"answer": 0.5}, ROWS[2] | {"answer": 1200.0}]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}
SAVED = {
    "clean.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "hint.csv": f"sep=;\n{SEMICOLONS}",
    "titled.csv": f"Questions, May\n,\n\n{CSV},\n\n",
    "header.csv": CSV.replace("question,answer", " QUESTION , Final Answer "),
    "joined.csv": CSV.replace('"Two', '\ufeffquestion,answer\n"Two'),
    "excel.csv": CSV.replace("007", '="007"'),
    "tabs.TSV": CSV.replace('",', '"\t').replace("n,a", "n\ta"),
    "table.txt": CSV,
    "numbers.jsonl": "\n\n".join(map(json.dumps, NUMBERS)),
    "list.json": json.dumps(NUMBERS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({key: dict(enumerate(values)) for key, values in COLUMNS.items()}),
    "split.json": json.dumps({"columns": ["Problem", "Solution"], "data": PAIRS}),
}


def pairs(source, *overrides):
    return [(task["prompt"], task["data"]["answer"]) for task in ninefold.read(source, *overrides)]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_it_was_saved_reads_as_a_clean_one(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(SAVED[name], encoding, newline=newline)
    assert pairs(tmp_path / name) == PAIRS


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("a.csv", "question,answer\nq,1\nq,1,000\n", r"line 3 \(row 1\): has more cells"),
        ("a.csv", 'question,answer\nq,1\n"q,2\nq,3\n', r"line 3 \(row 1\): a quote must close"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "two columns are named `answer`"),
        ("a.csv", "question;answer\nq;1,000\n", "line 2.*two ways; set data.decimal_mark"),
        ("a.tsv", "question\tanswer\nq\t0,5 kg\n", "0,5 could be read in two ways"),
        ("a.csv", "question,answer,response\nq,,1\n", "`answer` must be"),
        ("a.csv", "Frage,Antwort\nq,1\n", "has frage, antwort; map one with data.columns.question"),
        ("a.csv", "question,answer\nq,\n", "`answer` must be"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.csv", "question,answer\nq,1\nCaf\udce9,2\n", "line 3: not UTF-8.*data.encoding"),
        ("a.csv", "question,answer\n" + "q" * 1_000_001, "line 2.*over the limit"),
        ("a.json", '[{"question": "q", "answer": 1},', "one closed list"),
        ("a.json", '[{"question": "q", "answer": 1, "answer": 2}]', "`answer` is there twice"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), ":SPLIT.*train, test"),
        ("a.jsonl", '{"question": "' + "q" * 5_000_000, "over the limit"),
        ("a.jsonl", '{"question": "q", "choices": ["1", "2"], "answer": 1}', "data.first_choice=0"),
        ("a.parquet", "text", "not readable as Parquet"),
        ("a.xlsx", "text", "must be CSV"),
    ],
    ids=range(18),
)
def test_what_is_broken_or_ambiguous_is_refused_with_its_cause(tmp_path, name, text, complaint):
    (tmp_path / name).write_text(text, errors="surrogateescape")
    with pytest.raises(InputError, match=complaint):
        pairs(tmp_path / name)


def test_settings_settle_what_a_file_leaves_open(tmp_path):
    (tmp_path / "a.csv").write_text("Blatt 1\nFrage;Antwort;Answer\nCafé;1,000;no\n", "cp1252")
    overrides = ["data.encoding=cp1252", "data.columns.question=Frage", "data.columns.answer=antwort"]
    assert pairs(tmp_path / "a.csv", *overrides, "data.decimal_mark=comma") == [("Café", "1.000")]
    assert pairs(tmp_path / "a.csv", *overrides, "data.decimal_mark=point") == [("Café", "1,000")]
    (tmp_path / "a.csv").write_text("Frage,Antwort\nCafé,1\n", "utf-8")
    assert pairs(tmp_path / "a.csv", *overrides) == [("Café", "1")]


def test_only_a_file_that_is_read_whole_has_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_DOCUMENT_BYTES", 1000)
    assert pairs(write_jsonl(tmp_path / "lines.json", ROWS * 50)) == PAIRS * 50
    (tmp_path / "a.json").write_text(json.dumps(ROWS * 50))
    with pytest.raises(InputError, match="limited to 1,000 bytes; save it as JSON Lines"):
        pairs(tmp_path / "a.json")


def test_class_labels_get_their_names(tmp_path, monkeypatch):
    features = datasets.Features(question=datasets.Value("string"), label=datasets.ClassLabel(names=["sad", "glad"]))
    dataset = datasets.Dataset.from_dict({"question": ["Hooray?", "Alas?", "Hm?"], "label": [1, 0, -1]}, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: dataset)
    for source in (tmp_path / "a.parquet", tmp_path / "saved", "owner/set:test"):
        assert pairs(source, "data.skip_bad_rows=true") == [("Hooray?", "glad"), ("Alas?", "sad")]


def test_a_picture_in_a_saved_dataset_is_refused(tmp_path):
    features = datasets.Features(question=datasets.Value("string"), answer=datasets.Value("string"), x=datasets.Image())
    columns = {"question": ["What is it?"], "answer": ["an owl"], "x": [{"bytes": b"GIF89a", "path": None}]}
    datasets.Dataset.from_dict(columns, features).save_to_disk(tmp_path / "saved")
    with pytest.raises(InputError, match="`x` holds a picture"):
        pairs(tmp_path / "saved")


def test_parquet_a_saved_dataset_and_the_hub(tmp_path, monkeypatch):
    dataset = datasets.Dataset.from_list(ROWS)
    asked = []
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk(tmp_path / "two")
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: asked.append((*names, split)) or dataset)
    for source in (tmp_path / "a.parquet", tmp_path / "one", f"{tmp_path}/two:test", "owner/set:main:test"):
        assert pairs(source) == PAIRS
    for source, complaint in ((tmp_path / "two", "it has train, test"), ("data/typo.csv", "no such file")):
        with pytest.raises(InputError, match=complaint):
            pairs(source)
    assert asked == [("owner/set", "main", "test")]


def test_parquet_does_not_give_one_tool_the_parameters_of_another(tmp_path):
    tools = [{"function": {"name": f, "parameters": {"properties": {a: {"type": "string"}}}}} for f, a in ("fa", "gb")]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": "1"}}}]}
    rows = [{"messages": [{"role": "user", "content": "Go."}, call], "tools": tools}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (conversation,) = ninefold.read(tmp_path / "a.parquet")
    assert [list(tool["parameters"]) for tool in conversation["tools"]] == [["a"], ["b"]]
    assert [conversation] == ninefold.read(write_jsonl(tmp_path / "a.jsonl", rows))
