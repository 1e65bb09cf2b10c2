import json

import jsonschema
import pytest

from ninefold.envs.agents.apps import chat, mail
from ninefold.envs.agents.apps.world import DAY, World
from ninefold.envs.agents.scenarios.workspace import WorkspaceEnv
from ninefold.envs.types import Call, ToolError


@pytest.fixture
def use():
    world = World()
    for name in ("ada", "ben"):
        world.receive("person", {"id": name})
    for number in range(1, 26):
        world.receive("mail", mail.incoming(world, "ada" if number % 2 else "ben", "Rent", f"Bill {number}"))
    for access in ("post", "view", "none"):
        world.receive("channel", {"id": f"#{access}", "access": access})
        world.receive("message", chat.incoming(world, "ada", f"#{access}", "Hello") | {"id": f"c_{access}"})
    for access in ("edit", "view", "none"):
        world.receive("page", {"id": f"p_{access}", "title": access, "text": "Rules", "access": access})
        world.receive("database", {"id": access, "columns": {"n": "integer", "state": ["on", "off"]}, "access": access})
        world.receive("row", {"id": f"r_{access}", "database": access, "n": 1, "state": "on"})
    for role in ("teacher", "student"):
        world.receive("course", {"id": role, "role": role, "students": ["ada"]})
        world.receive("assignment", {"id": f"a_{role}", "course": role, "title": "Quiz", "points": 4, "due_day": 1})
        work = {"id": f"s_{role}", "assignment": f"a_{role}", "student": "ada", "text": "a", "grade": None}
        world.receive("submission", work)
    office = WorkspaceEnv(world.snapshot(), [])

    def call(name, **arguments):
        return json.loads(office.call(Call(name, arguments)))

    call.office = office
    return call


def ids(listing):
    return [item["id"] for item in listing["items"]]


def test_each_tools_arguments_have_json_schemas():
    for tool in WorkspaceEnv.tools:
        schema = {"type": "object", "properties": tool.parameters}
        jsonschema.Draft202012Validator.check_schema(json.loads(json.dumps(schema)))
    apps = [tool.name.partition("_")[0] for tool in WorkspaceEnv.tools]
    assert list(dict.fromkeys(apps)) == ["mail", "wiki", "chat", "courses", "clock"]
    search = next(tool for tool in WorkspaceEnv.tools if tool.name == "mail_search")
    assert (list(search.parameters), search.optional) == (["query", "cursor"], ("cursor",))


def test_paging_skips_nothing_while_the_results_are_being_changed(use):
    seen, more = [], {}
    while more is not None:
        page = use("mail_search", query="rent label:inbox", **more)
        seen += [use("mail_label", id=id, remove=["inbox"])["id"] for id in ids(page)]
        more = {"cursor": page["cursor"]} if "cursor" in page else None
    assert seen == [f"m{number}" for number in range(1, 26)]


def test_a_draft_reply_joins_its_thread_only_when_sent(use):
    draft = use("mail_draft", reply_to="m2", text="Paid")["id"]
    assert ids(use("mail_thread", id="m2")) == ["m2"]
    sent = use("mail_read", id=use("mail_send_draft", id=draft)["id"])
    assert (sent["to"], sent["subject"], sent["labels"]) == (["ben"], "Re: Rent", ["sent"])
    assert (ids(use("mail_thread", id="m2")), ids(use("mail_drafts"))) == (["m2", sent["id"]], [])


def test_search_leaves_out_the_trash_unless_asked(use):
    use("mail_delete", id="m12")
    assert ids(use("mail_search", query="from:ben BILL 2")) == ["m2", "m20", "m22", "m24"]
    assert ids(use("mail_search", query="label:trash")) == ["m12"]


def test_a_thread_stays_out_of_its_channel_and_a_direct_message_with_its_person(use):
    first = use("chat_reply", id="c_post", text="One")["id"]
    second, direct = use("chat_reply", id=first, text="Two")["id"], use("chat_post", place="@Ben", text="Hi")["id"]
    assert ids(use("chat_thread", id=second)) == ["c_post", first, second]
    assert [ids(use("chat_history", place=place)) for place in ("#post", "ben", "ada")] == [["c_post"], [direct], []]


def test_listings_hide_what_cannot_be_read(use):
    assert ids(use("wiki_search", query="rules")) == ["p_edit", "p_view"]
    assert (list(use("wiki_databases")), list(use("chat_channels"))) == (["edit", "view"], ["#post", "#view"])
    own = use("courses_submit", assignment="a_student", text="b")["id"]
    assert ids(use("courses_submissions", assignment="a_student")) == [own]


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("mail_read", {"id": "p_edit"}, "no such mail"),
        ("mail_search", {"query": "", "cursor": "m99"}, "no such cursor"),
        ("mail_send", {"to": ["ada", "zed"], "text": "Hi"}, "no such person"),
        ("mail_send", {"text": "Hi"}, "needs a recipient"),
        ("mail_send", {"to": ["ada"], "text": "x" * 4000}, "at most 4000"),
        ("mail_label", {"id": "m1", "add": ["sent"]}, "cannot be added"),
        ("mail_label", {"id": "m99", "add": ["x"]}, "no such mail"),
        ("wiki_read", {"id": "p_none"}, "permission"),
        ("wiki_rewrite", {"id": "p_view", "text": ""}, "permission"),
        ("wiki_create", {"title": "EDIT", "text": ""}, "already"),
        ("wiki_query", {"database": "none"}, "permission"),
        ("wiki_query", {"database": "edit", "where": {"n": [1]}}, "type integer"),
        ("wiki_update", {"id": "r_view", "values": {"n": 2}}, "permission"),
        ("wiki_update", {"id": "r_edit", "values": {"n": 2, "id": "x"}}, "the columns are n, state"),
        ("wiki_update", {"id": "r_edit", "values": {"n": True}}, "type integer"),
        ("wiki_insert", {"database": "edit", "values": {"n": 2, "state": "dim"}}, "one of on, off"),
        ("wiki_insert", {"database": "edit", "values": {"n": 2}}, "state needs a value"),
        ("chat_post", {"place": "#view", "text": "Hi"}, "permission"),
        ("chat_reply", {"id": "c_view", "text": "Hi"}, "permission"),
        ("chat_thread", {"id": "c_none"}, "permission"),
        ("courses_read", {"id": "s_student"}, "permission"),
        ("courses_grade", {"id": "s_student", "points": 4}, "only a teacher"),
        ("courses_grade", {"id": "s_teacher", "points": 5}, "from 0 to 4"),
        ("courses_enrol", {"course": "teacher", "person": "ada"}, "already"),
        ("courses_submit", {"assignment": "a_teacher", "text": ""}, "only a student"),
    ],
)
def test_a_refused_call_says_why_and_changes_nothing(use, name, arguments, error):
    before = use.office.snapshot()
    with pytest.raises(ToolError, match=error):
        use(name, **arguments)
    assert use.office.snapshot() == before


def test_an_assignment_closes_after_its_day(use):
    use.office.world.time += DAY
    with pytest.raises(ToolError, match="closed"):
        use("courses_submit", assignment="a_student", text="b")


def test_each_day_has_its_own_net_changes(use):
    use("wiki_update", id="r_edit", values={"n": 2})
    use("mail_label", id="m1", add=["x"])
    use("mail_label", id="m1", remove=["x"])
    use.office.world.time += DAY
    use("wiki_update", id="r_edit", values={"n": 1})
    days = {day: [(c.before["n"], c.after["n"]) for c in found] for day, found in use.office.world.changes().items()}
    assert days == {1: [(1, 2)], 2: [(2, 1)]}
