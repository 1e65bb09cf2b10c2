"""What a base model's chat template writes round a reply, found by running it on placeholders."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ninefold.core.errors import InputError
from ninefold.harnesses.messages import END_THINK, THINK

SYSTEM = "NinefoldSystem"
QUESTION = "NinefoldQuestion"
THOUGHT = "NinefoldThought"
REPLY = "NinefoldReply"
FOLLOW_UP = "NinefoldFollowUp"
RESULT = "NinefoldResult"
TOOLS = ("ninefold_first", "ninefold_second")
ASK = {"role": "user", "content": QUESTION}
_ANSWER = {"role": "assistant", "content": REPLY}
_THINKING_TAG = re.compile(r"</?think>")

Render = Callable[..., str]
"""Runs the base's template on `messages`, `tools` and `prompt`. It raises InputError if the template fails."""


@dataclass(frozen=True)
class Layout:
    """The facts about a base's template that `template.jinja` needs."""

    has_system: bool
    header: str
    """What stands between a question and every kind of reply."""
    padding: str
    """White space between the header and a reply, as in Mistral's."""
    end_of_turn: str
    after_reply: str
    """What follows a last reply, if that has no `end_of_turn`. It is left out."""
    reply_ending: str
    """What follows an earlier reply, through the token that `end_of_turn` stands in for."""
    writes_thinking: bool = False
    """Whether the template writes `reasoning_content`. Otherwise the wrapper does."""
    mentions_thinking: bool = False
    think: str = THINK.text
    end_think: str = END_THINK.text
    reply_header: str = ""
    """What comes after any thinking and before a reply's text, such as gpt-oss's name of the channel."""
    has_tools: bool = False
    """Whether the template declares tools and writes calls. Otherwise the wrapper does."""
    end_of_calls: str = ""
    parallel_calls: bool = True


def read_layout(render: Render, source: str, control: re.Pattern[str], end_of_text: str | None) -> Layout:
    """Probe a template, or raise InputError if it cannot frame a conversation. `control` matches a control token."""
    conversation = render([ASK, _ANSWER, {"role": "user", "content": FOLLOW_UP}], None, True)
    if re.findall(f"{QUESTION}|{REPLY}|{FOLLOW_UP}", conversation) != [QUESTION, REPLY, FOLLOW_UP]:
        raise InputError("model: its chat template does not write each message once, in order")
    prompt = _after(QUESTION, render([ASK], None, True))
    before_reply, _, after_reply = _after(QUESTION, render([ASK, _ANSWER], None, False)).partition(REPLY)

    # The first control token after a reply ends the turn. GLM's is the one that begins the user's next.
    between = _after(REPLY, conversation).partition(FOLLOW_UP)[0]
    earlier_end = control.search(between)
    end = (control.search(after_reply) or earlier_end) if earlier_end else None
    end_of_turn = end[0] if end else end_of_text
    if not end_of_turn:
        raise InputError("model: neither its chat template nor its tokenizer has a token that ends a turn")

    header = _common_start(prompt, before_reply, control)
    lead = before_reply.removeprefix(header)
    layout = Layout(
        has_system=SYSTEM in _attempt(render, [{"role": "system", "content": SYSTEM}, ASK], None, True),
        header=header,
        padding=lead.removesuffix(lead.lstrip()),
        end_of_turn=end_of_turn,
        after_reply="" if earlier_end else after_reply,
        reply_ending=between[: earlier_end.end()] if earlier_end else "",
        mentions_thinking=END_THINK.text in source,
    )
    layout = _with_thinking(layout, render, lead.strip(), control)
    return _with_tools(layout, render, control, ends_itself=end_of_turn in after_reply)


def tool_declarations() -> list[dict[str, Any]]:
    """Return placeholder tools, in transformers' form."""
    parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}, "required": []}
    functions = [{"name": name, "description": "A tool.", "parameters": parameters} for name in TOOLS]
    return [{"type": "function", "function": function} for function in functions]


def _with_thinking(layout: Layout, render: Render, lead: str, control: re.Pattern[str]) -> Layout:
    """`lead` is what the template writes between the header and a reply that has no thinking."""
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
    text = _after(QUESTION, _attempt(render, [ASK, _ANSWER | thought], None, False))
    before_thought, found, rest = text.partition(REPLY)[0].partition(THOUGHT)
    if not found:
        return replace(layout, reply_header=_THINKING_TAG.split(lead)[-1].strip())
    layout = replace(layout, writes_thinking=True)
    if END_THINK.text in rest:
        return replace(layout, reply_header=_after(END_THINK.text, rest).strip())

    # The template has tags of its own. If the header has opened the block, its last control token did.
    think = before_thought[len(layout.header) :].strip()
    if not think:
        think = "".join(control.split(before_thought)[-2:]).strip()
    closing = rest.strip()
    reply_header = lead if closing.endswith(lead) and closing != lead else ""
    return replace(layout, think=think, end_think=closing.removesuffix(reply_header), reply_header=reply_header)


def _with_tools(layout: Layout, render: Render, control: re.Pattern[str], *, ends_itself: bool) -> Layout:
    if TOOLS[0] not in _attempt(render, [ASK], tool_declarations(), True):
        return layout
    calls = [
        {"id": f"call1000{number}", "type": "function", "function": {"name": name, "arguments": {}}}
        for number, name in enumerate(TOOLS, 1)
    ]
    calling = {"role": "assistant", "content": "", "tool_calls": calls[:1]}
    one_call = _attempt(render, [ASK, calling], None, False)
    # Granite 3.1's template declares tools, and then passes over `tool_calls`.
    if one_call and TOOLS[0] not in one_call:
        return layout

    result = {"role": "tool", "tool_call_id": "call10001", "name": TOOLS[0], "content": RESULT}
    own_text = _after(TOOLS[0], one_call)
    if not ends_itself:
        whole = _after(TOOLS[0], _attempt(render, [ASK, calling, result], None, True))
        ends = control.findall(whole[len(own_text.rstrip()) :])[:1]
    elif layout.end_of_turn in own_text:
        ends = [layout.end_of_turn]
    else:
        ends = control.findall(own_text)[-1:]
    two_calls = _attempt(render, [ASK, calling | {"tool_calls": calls}], None, False)
    end_of_calls = ends[0] if ends else layout.end_of_turn
    return replace(layout, has_tools=True, end_of_calls=end_of_calls, parallel_calls=TOOLS[1] in two_calls)


def _attempt(render: Render, *arguments: Any) -> str:
    """Return what the template writes, or nothing if it refuses."""
    try:
        return render(*arguments)
    except InputError:
        return ""


def _after(placeholder: str, text: str) -> str:
    return text.partition(placeholder)[2]


def _common_start(first: str, second: str, control: re.Pattern[str]) -> str:
    """Return the text that both begin with, less any tag in which they part."""
    shorter = min(len(first), len(second))
    length = next((index for index in range(shorter) if first[index] != second[index]), shorter)
    for pattern in (control, _THINKING_TAG):
        for tag in pattern.finditer(first):
            if tag.start() < length < tag.end():
                length = tag.start()
    return first[:length]
