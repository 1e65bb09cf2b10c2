import json

import pytest

from ninefold.core.errors import InputError
from ninefold.data.reading.reader import read_rows
from ninefold.envs.types import Call
from ninefold.harnesses.conversations import Message, conversation_from_row
from support.episodes import HERMES
from support.files import ROOT
from support.runs import renderer


def user(content, **more):
    return {"role": "user", "content": content} | more


def assistant(content, **more):
    return {"role": "assistant", "content": content} | more


def result(content, **more):
    return {"role": "tool", "content": content} | more


def call(name, id=None):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": '{"town": "Ayr"}'}}


def read(*messages, **columns):
    return conversation_from_row({"messages": list(messages)} | columns)


def texts(conversation):
    return [message.text for message in conversation.messages]


def rendered(conversation):
    return renderer().text(conversation.segment(HERMES, renderer(), "").tokens)


def trained(conversation):
    segment = conversation.segment(HERMES, renderer(), "")
    return renderer().text([segment.tokens[position] for position in segment.sampled])


def read_case(name):
    path = ROOT.parent / "shared" / "cases" / "rows" / f"sft_{name}.jsonl"
    if not path.exists():
        pytest.skip(f"the case file {path.name} is absent")
    return read_rows(path, conversation_from_row)


def test_a_file_with_flags_never_trains_the_wrong_reply():
    conversations = read_case("do_not_train_flags")
    assert [each.trainable for each in conversations] == [True, True, True, False, True]
    assert [("Five." in trained(each), "Eight." in trained(each)) for each in conversations] == [
        (False, each.trainable) for each in conversations
    ]


def test_a_history_column_adds_its_messages():
    (conversation,) = read_case("history_column")
    assert [message.role for message in conversation.messages] == ["user", "assistant"] * 2
    assert "kite today" in conversation.messages[0].text


def test_a_file_whose_images_are_missing_is_refused():
    with pytest.raises(InputError, match="`images`: there is no such file"):
        read_case("images_column")


def test_results_that_are_out_of_order_are_sorted_by_id():
    (conversation,) = read_case("results_out_of_order")
    assert texts(conversation)[2:4] == ["4 m", "9 knots"]


def test_a_schemas_references_are_written_out():
    (conversation,) = read_case("schema_refs")
    assert "litres?: integer" in rendered(conversation)


def test_content_parts_and_other_role_names_are_read():
    first, second, third = read_case("text_parts_and_roles")
    assert first.messages[1] == Message("assistant", "Four.", "Two and two.")
    assert (second.messages[1].calls, second.messages[2]) == ((Call("tide"),), Message("tool", "out"))
    assert json.loads(third.messages[2].text) == {"tide": "out"}


@pytest.mark.parametrize(
    "flag", [{"weight": "0"}, {"train": False}, {"lossMask": 0}, {"masked": True}, {"label": False}, {"rejected": True}]
)
def test_a_flagged_reply_is_context(flag):
    conversation = read(
        user("q"), assistant("bad", **flag), user("again", weight=0.5), assistant("good", weight=1, id=7)
    )
    assert "bad" in rendered(conversation) and "bad" not in trained(conversation) and "good" in trained(conversation)


@pytest.mark.parametrize("flag", [{"label": False}, {"label": "False"}, {"kto_tag": 0}, {"weight": 0}])
def test_a_rejected_row_trains_nothing(flag):
    conversation = conversation_from_row({"prompt": "q", "completion": "bad"} | flag)
    assert (conversation.trainable, trained(conversation)) == (False, "")


def test_columns_that_are_no_flags_change_nothing():
    columns = {"label": "maths", "reward": 0.0, "train_split": "a", "images": [], "history": "[]", "reasoning": "off"}
    assert read(user("q"), assistant("a"), **columns) == read(user("q"), assistant("a"))


EARLIER = [user("q"), assistant("earlier"), user("more")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"prompt": EARLIER, "chosen": [assistant("good")], "rejected": [assistant("bad")]},
        {"prompt": "q", "chosen": [*EARLIER, assistant("good")], "rejected": [*EARLIER, assistant("bad")]},
        {"conversations": EARLIER, "chosen": {"from": "gpt", "value": "good"}, "rejected": assistant("bad")},
        {"messages": [user("q"), assistant("bad")], "chosen": "good", "rejected": "bad"},
        {"messages": [user("q"), assistant("good")], "rejected_response": "bad"},
        {"prompt": EARLIER, "completion": [assistant("good")], "label": True},
    ],
)
def test_only_the_preferred_reply_is_trained(row):
    conversation = conversation_from_row(row)
    assert (
        "good" in trained(conversation)
        and "earlier" not in trained(conversation)
        and "bad" not in rendered(conversation)
    )


@pytest.mark.parametrize("history", [[["a", "b"]], '[["a", "b"]]', [user("a"), assistant("b")]])
def test_history_stands_between_the_system_message_and_the_question(history):
    conversation = conversation_from_row({"system_prompt": "s", "query": "c", "response": "d", "history": history})
    assert (conversation.system, texts(conversation)) == ("s", ["a", "b", "c", "d"])


def test_a_reply_in_a_column_of_its_own_follows_the_messages():
    assert texts(read(*EARLIER, response="last")) == ["q", "earlier", "more", "last"]


def test_the_name_of_the_better_column_is_no_reply():
    with pytest.raises(ValueError, match="answer"):
        conversation_from_row({"prompt": "q", "response_a": "bad", "response_b": "good", "chosen": "b"})


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "answer": 4, "reasoning": "Add."},
        {"question": "q", "answer": "4", "rationale": ["Add."]},
        {"messages": [user("q"), assistant("4")], "reasoning_content": "<think>Add.</think>"},
        {"messages": [user("q"), assistant("Add.\n</think>\n\n4")]},
        {"messages": [user("q"), assistant([{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}])]},
        {"messages": [user("q"), {"role": "model", "parts": [{"text": "Add.", "thought": True}, {"text": "4"}]}]},
    ],
)
def test_reasoning_becomes_thinking(row):
    assert conversation_from_row(row).messages[-1] == Message("assistant", "4", "Add.")


SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("rain", "wind")]
ASKED = user("Weather?")
BOTH = assistant("Looking.", tool_calls=[call("rain", "a"), call("wind", "b")])
DONE = assistant("Wet.")
OPENAI = [ASKED, BOTH, result("5 mm"), result("calm"), DONE]
TAGGED_CALLS = "Looking.\n" + "\n".join(
    f"<tool_call>\n{written}\n</tool_call>"
    for written in ('{"name": "rain", "arguments": {"town": "Ayr"}}', "{'arguments': {'town': 'Ayr'}, 'name': 'wind'}")
)
FORMAT = 'Put each call in <tool_call></tool_call> tags:\n<tool_call>\n{"name": <name>}\n</tool_call>'


def responses(*blocks):
    return "\n".join(f"<tool_response>\n{block}\n</tool_response>" for block in blocks)


WITH_TOOLS = {
    "ids": {"messages": [ASKED, BOTH, result("calm", tool_call_id="b"), result("5 mm", tool_call_id="a"), DONE]},
    "names": {"messages": [ASKED, BOTH, result("calm", name="wind"), result("5 mm", name="rain"), DONE]},
    "one id": {"messages": [ASKED, BOTH, result("calm"), result("5 mm", tool_call_id="a"), DONE]},
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": name, "input_schema": SCHEMA} for name in ("rain", "wind")],
        "messages": [
            ASKED,
            assistant(
                [{"type": "text", "text": "Looking."}]
                + [
                    {"type": "tool_use", "id": name, "name": name, "input": {"town": "Ayr"}}
                    for name in ("rain", "wind")
                ]
            ),
            user(
                [
                    {"type": "tool_result", "tool_use_id": "wind", "content": [{"type": "text", "text": "calm"}]},
                    {"type": "tool_result", "tool_use_id": "rain", "content": "5 mm"},
                ]
            ),
            DONE,
        ],
    },
    "bare parameters": {
        "tools": [{"name": name, "parameters": SCHEMA["properties"]} for name in ("rain", "wind")],
        "messages": OPENAI,
    },
    "hermes": {
        "system": f"Be brief. Tools are in <tools></tools> tags.\n<tools>\n{json.dumps(TOOLS)}\n</tools>\n{FORMAT}",
        "tools": None,
        "messages": [
            ASKED,
            assistant(TAGGED_CALLS),
            result(responses('{"name": "wind", "content": "calm"}', '{"name": "rain", "content": "5 mm"}')),
            DONE,
        ],
    },
    "qwen": {
        "system": "Be brief.\n\n# Tools\n\n<tools>\n" + "\n".join(map(json.dumps, TOOLS)) + f"\n</tools>\n\n{FORMAT}",
        "messages": [ASKED, assistant(TAGGED_CALLS), user(responses("5 mm", "calm")), DONE],
    },
}


@pytest.mark.parametrize("layout", WITH_TOOLS)
def test_each_layout_of_tool_use_is_read_as_openais(layout):
    columns = {"system": "Be brief.", "tools": TOOLS}
    assert repr(conversation_from_row(columns | WITH_TOOLS[layout])) == repr(read(*OPENAI, **columns))


def test_an_id_belongs_to_the_turn_before_its_result():
    swapped = assistant("", tool_calls=[call("rain", "b"), call("wind", "a")])
    results = [result("A", tool_call_id="a"), result("B", tool_call_id="b")]
    assert "".join(texts(read(ASKED, BOTH, *results, swapped, *results, DONE))[2:-1]) == "ABBA"


@pytest.mark.parametrize("content", [{"mm": 5}, [{"text": "wet", "score": 1}], [], 0, False])
def test_a_result_that_is_not_text_is_its_json(content):
    assert texts(read(ASKED, BOTH, result(content), DONE))[2] == json.dumps(content)


def test_a_tag_that_is_only_mentioned_stays_text():
    contents = [
        '<tool_response>{"a": 1}</tool_response> and <tool_call>{"name": "f"}</tool_call> mean what?',
        'A <tool_call> tag opens a call, as in `<tool_call>{"name": "f"}</tool_call>`.',
    ]
    conversation = read(user(contents[0]), assistant(contents[1]), system="Use <tools>a hammer</tools>.")
    assert (conversation.system, texts(conversation), conversation.messages[1].calls) == (
        "Use <tools>a hammer</tools>.",
        contents,
        (),
    )


def test_a_calls_argument_may_hold_the_closing_tag():
    written = {"name": "say", "arguments": {"text": "</tool_call>"}}
    conversation = read(ASKED, assistant(f"<tool_call>{json.dumps(written)}</tool_call>"))
    assert conversation.messages[1].calls == (Call(**written),)


@pytest.mark.parametrize(
    ("messages", "columns", "complaint"),
    [
        ([ASKED, assistant("a", weight=0.5)], {}, "message 1: `weight` is 0.5"),
        ([ASKED, assistant("a", loss_mask=[0, 1])], {}, "must be 0 or 1"),
        ([ASKED, assistant("a", train_detail=[{"begin": 0}])], {}, "`train_detail` may say what to train"),
        ([ASKED, assistant("a", mask=True)], {}, "`mask` may say what to train"),
        ([ASKED, assistant("a", channel="analysis")], {}, "`channel`"),
        ([ASKED, DONE], {"weight": 2}, "`weight` is 2"),
        ([ASKED, DONE], {"label": -1}, "`label` is -1"),
        ([ASKED, DONE], {"history": [["alone"]]}, "`history` must be"),
        ([ASKED, DONE], {"context": "It rains."}, "`context` is in none"),
        ([ASKED, DONE], {"image": {"bytes": b"1", "path": None}}, "`image` is not empty"),
        ([ASKED, DONE], {"audios": ["a.wav"]}, "`audios` is not empty"),
        ([user("q", images=["a.png"]), DONE], {}, "`images` is not empty"),
        ([user([{"type": "image", "text": ""}]), DONE], {}, "not text"),
        ([ASKED, BOTH, result([{"type": "image", "source": {}}]), DONE], {}, "not text"),
        ([ASKED, BOTH, result("x", tool_call_id="c"), DONE], {}, "answers no call"),
        ([ASKED, BOTH, result("x", tool_call_id="b"), DONE], {}, "result of a call to rain"),
        ([ASKED, assistant('<tool_call>\n{"name": "f"')], {}, "must hold JSON objects"),
        ([ASKED, assistant("<tool_call>\nf(1)\n</tool_call>")], {}, "must hold JSON objects"),
        ([ASKED, assistant('<tool_call>{"arguments": {}}</tool_call>')], {}, "needs `function.name`"),
        ([ASKED, assistant(f"{TAGGED_CALLS}\n{responses('5 mm')}")], {}, "stray `<tool_response>`"),
        ([ASKED, BOTH, result("<tool_response>5 mm"), DONE], {}, "must end in"),
        ([ASKED, DONE], {"system": '<tools>[{"name": </tools>'}, "must hold JSON objects"),
        ([ASKED, DONE], {"tools": [{"name": "f", "parameters": {"$ref": "#/$defs/A"}}]}, "does not define"),
    ],
)
def test_what_could_change_a_rows_meaning_is_refused(messages, columns, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(*messages, **columns)


def test_a_programs_tests_are_never_a_reply():
    truth = json.dumps({"inputs": ["1"], "outputs": ["2"]})
    with pytest.raises(ValueError, match=r"data\.coding"):
        conversation_from_row({"prompt": [ASKED], "reward_model": {"ground_truth": truth}})
