import graphlib
import hashlib
import json
import random
import re
from pathlib import Path

import pytest
from fake_endpoint import reasoning_model

from ninefold.core.errors import InputError
from ninefold.envs.general.corpus import Passage
from ninefold.rl.inference.clients.types import ChatRequest
from ninefold.synthesis import command
from ninefold.synthesis.filters import Draft, drop_reason
from ninefold.synthesis.graph import ConceptGraph
from ninefold.synthesis.journal import Journal
from support.files import read_jsonl, write_jsonl

COLOURS = dict(zip("ant bat cod doe eel fox".split(), "red green blue grey pink white".split(), strict=True))


ANT_RESULTS = json.dumps({"results": [{"title": "Ants", "content": "The ant animal is red."}]}).encode()


def write(request):
    """A model that knows animals by their documents. It gets the fox wrong."""
    system = request["messages"][0]["content"]
    facts = re.findall(r"The (\w+) animal is (\w+)", request["messages"][-1]["content"])
    animal, colour = facts[0] if facts else ("", "")
    if "quiz" in system:
        return f"Question: What colour is the {animal} animal?\nAnswer: {'black' if animal == 'fox' else colour}."
    verb = system.removeprefix("You ").split(" ")[0]
    return {"name": animal, "list": f"1. {colour}\n2. Animals, unicorn", "answer": colour}.get(verb, "")


@pytest.fixture
def synthesize(ninefold, endpoint):
    Path("docs").mkdir()
    for animal, colour in COLOURS.items():
        Path(f"docs/{animal}.md").write_text(f"The {animal} animal is {colour}, unlike other animals.")
    endpoint.reply = lambda request: write(request) if len(request["messages"]) > 1 else "yes"
    return lambda *words: ninefold("synthesize", "model=big", f"url={endpoint.url}", "out=new/tasks.jsonl", *words)


@pytest.fixture
def synthesize_directly(synthesize, endpoint):
    """The same without the command line, whose parsing takes most of a call's time."""
    defaults = {"model": "big", "url": endpoint.url, "corpus": "docs", "out": "new/tasks.jsonl"}
    return lambda **settings: command.synthesize(command.SynthesizeConfig(**defaults | settings))


def test_sound_tasks_are_kept_once_and_can_be_read(synthesize, ninefold):
    write_jsonl(Path("exam.jsonl"), [{"question": "Say: what COLOUR is the bat animal", "answer": "green"}])
    status, out, _ = synthesize("corpus=docs", "count=9", "exclude=[exam.jsonl]", "kinds=[question,research]")
    counts = json.loads(out)
    rows = read_jsonl(Path("new/tasks.jsonl"))
    assert sorted(row["answer"] for row in rows) == ["blue", "grey", "pink", "red"]
    assert (status, counts["kept"]) == (0, 4)
    assert all(counts[reason] for reason in ("ungrounded", "duplicate", "in_evaluation_set"))
    parents = json.loads(Path("new/tasks.jsonl.graph.json").read_text())["parents"]
    assert set(graphlib.TopologicalSorter(parents).static_order()) == {*COLOURS, *COLOURS.values(), "Animals"}
    status, out, _ = ninefold("check", "file=new/tasks.jsonl")
    assert (status, {json.loads(line)["env"] for line in out.splitlines()}) == (0, {"reasoning", "research"})


def test_an_interrupted_run_goes_on_to_the_same_tasks_and_asks_nothing_twice(synthesize_directly, endpoint):
    synthesize_directly(count=5)
    whole = Path("new/tasks.jsonl").read_text()
    journal = Path("new/tasks.jsonl.journal")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:-7]) + lines[-7][:20])
    Path("new/tasks.jsonl").unlink()
    endpoint.requests.clear()
    synthesize_directly(count=5)
    assert (Path("new/tasks.jsonl").read_text(), len(endpoint.requests)) == (whole, 1 + 7)


def test_a_journal_of_the_first_format_is_replayed(tmp_path):
    stored = "(['big', 4096], Ask(system='S', turns=(('Q',),), max_tokens=64, temperature=0.5, seed=7, choices=()))"
    row = {"format": 1, "key": hashlib.sha256(stored.encode()).hexdigest(), "reply": "red"}
    journal = Journal(write_jsonl(tmp_path / "journal", [row]))
    request = ChatRequest("S", (("Q",),), 64, 0.5, 7)
    assert journal.replies(["big", 4096], [request], lambda _: pytest.fail("the model was asked")) == ["red"]


def test_an_outage_stops_synthesis_and_a_rerun_ends_on_the_same_tasks(synthesize, synthesize_directly, endpoint):
    synthesize_directly(count=5, out="whole.jsonl")
    endpoint.down_from = len(endpoint.requests) + 12
    status, _, errors = synthesize("corpus=docs", "count=5", "retries=0")
    assert (status, Path("new/tasks.jsonl").exists()) == (1, False)
    assert re.fullmatch("ninefold: error: big at .* 503 .* The same command goes on .*", errors.splitlines()[-1])
    endpoint.down_from = None
    assert synthesize("corpus=docs", "count=5", "retries=0")[0] == 0
    assert Path("new/tasks.jsonl").read_text() == Path("whole.jsonl").read_text()
    assert Path("new/tasks.jsonl.journal").read_text() == Path("whole.jsonl.journal").read_text()


def test_a_reasoning_model_writes_the_same_tasks_with_the_default_settings(synthesize, synthesize_directly, endpoint):
    synthesize_directly(count=3, out="plain.jsonl")
    endpoint.reply = reasoning_model(endpoint.reply, "no opening tag", "Question: Is it?\nAnswer: no")
    assert synthesize("corpus=docs", "count=3")[0] == 0
    assert Path("new/tasks.jsonl").read_text() == Path("plain.jsonl").read_text()


def test_a_rerun_adds_to_its_file_and_never_undoes_an_edit(synthesize, synthesize_directly):
    assert [synthesize_directly(count=count)["kept"] for count in (2, 3)] == [2, 3]
    path = Path("new/tasks.jsonl")
    edited = path.read_text().replace("What", "Which", 1)
    path.write_text(edited)
    status, _, errors = synthesize("corpus=docs", "count=3")
    assert (status, "was edited" in errors, path.read_text()) == (2, True, edited)


def test_a_search_services_credentials_are_sent_and_changing_them_repeats_no_search(synthesize, endpoint):
    model = endpoint.reply

    def searching(secret, answer):
        endpoint.requests.clear()
        endpoint.reply = lambda request: model(request) if "messages" in request else answer
        url = endpoint.url.replace("//", f"//me:{secret}@") + f"/search?token={secret}"
        return synthesize(f"search_url={url}", "topics=[ant]", "count=1")

    status, _, errors = searching("pw1", 503)
    assert (status, "pw1" in errors) == (1, False)
    assert searching("pw1", ANT_RESULTS)[0] == 0
    assert {"path": "/v1/search?token=pw1&q=ant+ant&format=json", "key": "Basic bWU6cHcx"} in endpoint.requests
    assert (searching("pw2", 503)[0], len(endpoint.requests)) == (0, 1)


def test_a_search_service_can_supply_the_material(synthesize, endpoint):
    model = endpoint.reply
    endpoint.reply = lambda request: model(request) if "messages" in request else ANT_RESULTS
    assert synthesize(f"search_url={endpoint.url}/search", "topics=['a & b']", "count=1")[0] == 0
    assert [(row["source"], row["answer"]) for row in read_jsonl(Path("new/tasks.jsonl"))] == [("Ants", "red")]
    assert {"path": "/v1/search?q=a+%26+b+a+%26+b&format=json"} in endpoint.requests


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"corpus": "absent"}, "corpus:"),
        ({"out": "docs/ant.md"}, "out: docs/ant.md exists"),
        ({"kinds": ["essay"]}, "kinds:"),
        ({"topics": ["zebras"]}, "topics:"),
        ({"exclude": ["absent.jsonl"]}, "absent.jsonl"),
        ({"corpus": None, "search_url": "file", "topics": ["ant"]}, "search_url:"),
    ],
)
def test_bad_input_names_its_key(synthesize_directly, settings, named):
    with pytest.raises(InputError, match=re.escape(named)):
        synthesize_directly(**settings)


def test_no_sequence_of_edges_makes_a_cycle_or_a_second_equal_node():
    rng = random.Random(0)
    graph = ConceptGraph()
    graph.add("n0")
    for _ in range(400):
        graph.add(rng.choice(["n{}", "The N{}s"]).format(rng.randrange(15)), rng.choice(list(graph.parents)))
    assert len(list(graphlib.TopologicalSorter(graph.parents).static_order())) == 15
    assert max(map(len, graph.parents.values())) > 1


@pytest.mark.parametrize(
    ("question", "answer", "reason"),
    [
        ("Which wood is a violin's back made of?", "maple", None),
        ("Which wood is a violin's back made of", "maple", "ill_formed"),
        ("Is a violin's back made of maple?", "maple", "ill_formed"),
        ("Which wood is a violin's back made of?", "the", "ill_formed"),
        ("Which wood is a violin's back made of?", "map", "ungrounded"),
        ("Which syrup do Canadians like?", "maple", "ungrounded"),
    ],
)
def test_a_task_must_be_well_formed_and_grounded(question, answer, reason):
    passage = Passage("violin", "The violin's back is made of maple.")
    assert drop_reason(Draft("question", [], passage, question, answer)) == reason
