import pytest

from ninefold.data.reading.reader import read_rows
from ninefold.harnesses.conversations import conversation_from_row
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.tokens.renderer import Renderer
from support.episodes import HERMES
from support.files import read_jsonl, shared_file
from support.runs import renderer
from support.templates import TEMPLATES, tokenizer_for

USER = {"role": "user", "content": "ask"}
ASSISTANT = {"role": "assistant", "content": "reply"}


def declared(name, parameter):
    return {"function": {"name": name, "parameters": {"properties": {parameter: {"type": "string"}}}}}


def test_each_tool_keeps_its_own_parameters():
    tools = [declared("f", "a"), declared("g", "b")]
    conversation = conversation_from_row({"messages": [USER, ASSISTANT], "tools": tools})
    assert "f(a?: string) - \ng(b?: string)" in renderer().text(conversation.segment(HERMES, renderer(), "").tokens)


@pytest.mark.parametrize(("count", "written"), [(1, " for=f<|text|>{"), (2, '<tool_call>\n{"name": "f"')])
def test_a_conversation_is_native_unless_the_template_cannot_hold_it(count, written):
    own = Renderer(tokenizer_for(TEMPLATES["channels, and one call at a time"]))
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": "b"}}}] * count}
    conversation = conversation_from_row({"messages": [USER, calling], "tools": [declared("f", "a")]})
    segment = conversation.segment(Harness("native", "", "native"), own, "")
    assert own.text([segment.tokens[position] for position in segment.sampled]).count(written) == count


@pytest.mark.parametrize(
    "messages",
    [
        "text",
        [],
        [USER],
        [ASSISTANT],
        [USER, {"role": "robot", "content": ""}],
        [USER, {"role": "assistant", "content": None}],
        [USER, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}],
    ],
)
def test_a_broken_conversation_is_refused(messages):
    with pytest.raises(ValueError, match="message"):
        conversation_from_row({"messages": messages})


@pytest.mark.parametrize("call_format", FORMATS)
def test_recorded_agent_runs_train_every_call_and_no_observation(call_format):
    path = shared_file("airline_conversations_12.jsonl")
    calls = 0
    for conversation, row in zip(read_rows(path, conversation_from_row), read_jsonl(path), strict=True):
        segment = conversation.segment(Harness("any", "", call_format), renderer(), "")
        trained = renderer().text([segment.tokens[position] for position in segment.sampled])
        assert all((m["content"] or "") in trained for m in row["messages"] if m["role"] == "assistant")
        assert "<tool_response>" not in trained and 'role="tool"' not in trained
        calls += sum(map(trained.count, ("<tool_call>", "<|tool_call|>", "<|open|>call ")))
    assert calls == 81
