"""Conversation rows, as the SFT stage reads them."""

import json

from ninefold.harnesses.conversations import conversation_from_row
from support.episodes import HERMES
from support.runs import renderer

USER = {"role": "user", "content": "6 x 7?"}
ASSISTANT = {"role": "assistant", "content": "42"}


def test_sharegpt_with_tools_and_thinking_reads_as_openai_messages():
    tool = {"name": "f", "description": "d", "parameters": {"properties": {"a": {"type": "integer"}}}}
    call = {"name": "f", "arguments": {"a": 1}}
    turns = {"human": "6 x 7?", "function_call": json.dumps(call), "observation": "ok", "gpt": "<think>Hm.</think>\n42"}
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns.items()], "system": "Be good."}
    messages = [{"role": "developer", "content": "Be good."}, USER]
    messages += [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "ok"}]
    messages += [ASSISTANT | {"reasoning_content": "Hm."}]
    conversation = conversation_from_row(sharegpt | {"tools": json.dumps([tool])})
    assert repr(conversation) == repr(conversation_from_row({"messages": messages, "tools": [{"function": tool}]}))


def test_a_message_of_weight_0_is_read_and_not_trained():
    conversation = conversation_from_row(
        {"messages": [USER, ASSISTANT | {"content": "41", "weight": 0}, USER, ASSISTANT]}
    )
    segment = conversation.segment(HERMES, renderer(), "")
    assert "41" in renderer().text(segment.tokens)
    assert renderer().text([segment.tokens[position] for position in segment.sampled]) == "42<|end|>"
