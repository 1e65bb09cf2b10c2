"""The usual layouts of a conversation's row, brought to a list of OpenAI's messages and their tools."""

import itertools
from typing import Any, NamedTuple

from ninefold.data.hermes_tags import without_tags
from ninefold.data.layouts.program_tests import has_tests
from ninefold.data.messages import as_list, is_empty, listed_messages, plain_message, refuse_media
from ninefold.data.reading.columns import ANSWER, MESSAGES, QUESTION, SYSTEM
from ninefold.data.reading.values import Row, first_key, nested, text_field
from ninefold.data.shapes import answer_of, question_of, with_ground_truth
from ninefold.data.training_flags import is_trained, yes_or_no

_ROLES = ("system", "user", "assistant", "tool")
_WORKED = ("completion", "solution", "response", "output")
_CHOSEN = ("chosen", "chosen_response", "response_chosen")
_REASONING = (
    *("reasoning", "reasoning_content", "reasoning_trace", "thinking", "thought", "thoughts"),
    *("chain_of_thought", "cot", "complex_cot"),
)
_EXPLANATION = ("rationale", "explanation")
"""Reasoning where they stand beside a question and its answer. Beside messages they may be a rater's."""


class ChatRow(NamedTuple):
    """A row's messages and tools.

    Each message has a `role`, text in `content`, `reasoning_content`, `tool_calls`, and whether it is `trained`.
    """

    messages: list[Row]
    tools: list[Any]


def is_conversation(row: Row) -> bool:
    """Whether a row is meant for the cold start, rather than as a task."""
    if _chosen_key(row) or not is_empty(row.get("history")):
        return True
    if first_key(row, *MESSAGES):
        return not first_key(row, *ANSWER, "reward_model")
    return first_key(row, *ANSWER) == "completion"


def chat_of(row: Row) -> ChatRow:
    """From OpenAI's layout, Anthropic's, ShareGPT's, prompt and completion, a preference, or a question and answer."""
    refuse_media(row)
    tools = nested(row.get("tools") or row.get("functions")) or []
    if tools == "null":
        tools = []
    if not isinstance(tools, list):
        raise ValueError("`tools` must be a list")

    listed = _listed(row)
    systems = [{"role": "system", "content": row[key]} for key in SYSTEM if row.get(key)]
    messages = [each for index, raw in enumerate([*systems, *listed]) for each in _checked(index - len(systems), raw)]
    history = [each for index, raw in enumerate(_history(row)) for each in _checked(index, raw)]
    opening = len(list(itertools.takewhile(lambda message: message["role"] == "system", messages)))
    messages[opening:opening] = history
    _refuse_unshown(row, messages)
    _add_reasoning(row, messages)
    _apply_row_flags(row, messages)
    messages, declared = without_tags(messages, has_tools=bool(tools))
    return ChatRow(messages, [*tools, *declared])


def _listed(row: Row) -> list[Any]:
    """The row's own messages, as it has them."""
    key = first_key(row, *MESSAGES)
    if key and row[key] is None and first_key(row, *QUESTION):
        key = None
    if key and not isinstance(nested(row[key]), list):
        raise ValueError(f"`{key}` must be a list of messages")
    chosen = _chosen_key(row)
    reply = _reply_in(row, chosen) if chosen else []
    if len(reply) > 1 and any(plain_message(raw)["role"] == "user" for raw in reply[:2]):
        return reply
    if key:
        listed = list(nested(row[key]))
        last_role = plain_message(listed[-1])["role"] if listed_messages(listed[-1:]) else None
        if reply and last_role == "assistant":
            listed.pop()
        if not reply and last_role == "user" and any(row.get(name) for name in (*_WORKED, "answer")):
            reply = _answer_in(row)
        return listed + reply
    if not first_key(row, *QUESTION):
        text_field(row, "messages")
    prompt = listed_messages(row.get("prompt")) or [{"role": "user", "content": question_of(row)}]
    return prompt + (reply or _answer_in(row))


def _chosen_key(row: Row) -> str | None:
    """The column with the better reply of a preference pair. The rejected one is never read."""
    for key in _CHOSEN:
        if isinstance(row.get(key), str | list | dict) and row[key]:
            # With no rejected reply beside it, one word is a flag or names another column, as `A` does.
            is_word = isinstance(row[key], str) and len(row[key].split()) == 1
            return None if is_word and not any("rejected" in name for name in row) else key
    return None


def _reply_in(row: Row, key: str) -> list[Any]:
    return listed_messages(as_list(row[key])) or [{"role": "assistant", "content": text_field(row, key).strip()}]


def _answer_in(row: Row) -> list[Any]:
    """The reply of a row that has a question: the worked one if there is one, or else the bare answer."""
    worked = next((key for key in _WORKED if row.get(key)), None)
    has_choices = first_key(row, "choices", "options") is not None
    if worked and not (has_choices and first_key(row, *ANSWER) == worked and len(str(row[worked]).split()) == 1):
        return _reply_in(row, worked)
    if has_tests(row) and not row.get("answer"):
        raise ValueError("it has a program's tests and no reply; such rows are for data.coding")
    return [{"role": "assistant", "content": answer_of(with_ground_truth(row))}]


def _history(row: Row) -> list[Any]:
    """The earlier turns in `history`: messages, or pairs of what the user said and the reply."""
    if is_empty(row.get("history")):
        return []
    turns = as_list(row["history"])
    if listed_messages(turns):
        return turns
    messages: list[Row] = []
    for turn in turns:
        match turn:
            case (
                [str(said), str(reply)]
                | {"user": str(said), "assistant": str(reply)}
                | {"human": str(said), "assistant": str(reply)}
                | {"query": str(said), "response": str(reply)}
            ):
                trained = not isinstance(turn, dict) or is_trained(turn)
                messages.append({"role": "user", "content": said})
                messages.append({"role": "assistant", "content": reply, "weight": trained})
            case _:
                raise ValueError("`history` must be a list of messages, or of pairs of a user's text and the reply")
    return messages


def _checked(index: int, raw: Any) -> list[Row]:
    """The message in OpenAI's layout, after any results that it carries."""
    message = plain_message(raw) if isinstance(raw, dict) else {}
    if message.get("role") not in _ROLES:
        raise ValueError(f"message {index} needs a `role` among {', '.join(_ROLES)}")
    text = message["content"]
    if not isinstance(text, str | None) or not isinstance(message["reasoning_content"], str | None):
        raise ValueError(f"message {index}: `content` and `reasoning_content` must be text")
    if text is None and not (message["tool_calls"] or message["reasoning_content"]):
        raise ValueError(f"message {index} has no `content`")
    if message["tool_calls"] and message["role"] != "assistant":
        raise ValueError(f"message {index}: only an assistant's can have `tool_calls`")
    for key, usual in (("channel", "final"), ("recipient", "all"), ("tools", None), ("functions", None)):
        if not is_empty(raw.get(key)) and raw[key] != usual:
            raise ValueError(f"message {index}: `{key}` changes what a message means, and is not understood")

    message["content"] = text or ""
    message["trained"] = message["role"] != "assistant" or _is_reply_trained(index, raw)
    results = [each for result in message.pop("tool_results", []) for each in _checked(index, result)]
    return [*results, message] if text or not results else results


def _is_reply_trained(index: int, raw: Row) -> bool:
    """A flag on one part of a message, or on one of its calls, keeps the whole message from being trained."""
    parts = raw["content"] if isinstance(raw.get("content"), list) else []
    holders = [raw, *parts, *as_list(raw.get("tool_calls"))]
    try:
        allowed = [is_trained(holder) for holder in holders if isinstance(holder, dict)]
    except ValueError as error:
        raise ValueError(f"message {index}: {error}") from None
    return all(allowed)


def _refuse_unshown(row: Row, messages: list[Row]) -> None:
    """Refuses columns that belong in the prompt, where the messages do not hold them."""
    settings = nested(row.get("chat_template_kwargs"))
    if isinstance(settings, dict) and not is_empty(settings | {"enable_thinking": None}):
        raise ValueError("`chat_template_kwargs` would change the prompt; move what it holds to `system` or `tools`")
    for key in ("context", "documents"):
        if is_empty(row.get(key)):
            continue
        texts = [row[key]] if isinstance(row[key], str) else as_list(row[key])
        if not all(any(str(text).strip() in message["content"] for message in messages) for text in texts):
            raise ValueError(f"`{key}` is in none of the messages; put it in one, or remove the column")


def _add_reasoning(row: Row, messages: list[Row]) -> None:
    """A column of reasoning is the last reply's thinking, unless that reply has it already."""
    keys = _REASONING if first_key(row, *MESSAGES) else (*_REASONING, *_EXPLANATION)
    # Some data sets have a switch of this name.
    key = next((key for key in keys if not is_empty(row.get(key)) and row[key] not in (True, "on", "off")), None)
    replies = [message for message in messages if message["role"] == "assistant"]
    if key is None or not replies or replies[-1]["reasoning_content"]:
        return
    steps = row[key] if isinstance(row[key], list) else [row[key]]
    if not all(isinstance(step, str) for step in steps):
        raise ValueError(f"`{key}` must be text, or a list of steps")
    thinking = "\n".join(steps).strip().removeprefix("<think>").removesuffix("</think>").strip()
    if thinking not in replies[-1]["content"]:
        replies[-1]["reasoning_content"] = thinking


def _apply_row_flags(row: Row, messages: list[Row]) -> None:
    """A rejected row trains nothing. A preference or a label is about the last reply, so earlier ones are context."""
    has_reply = first_key(row, *MESSAGES, *_CHOSEN, *_WORKED, "answer") is not None
    answer_key = None if has_reply else first_key(row, *ANSWER)
    replies = (answer_key, *((*_CHOSEN, "rejected") if _chosen_key(row) else ()))
    flags = {key: value for key, value in row.items() if key not in replies}
    if not is_trained(flags):
        context = messages
    elif _chosen_key(row) or any(yes_or_no(flags.get(key)) for key in ("label", "kto_tag")):
        last_asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        context = messages[:last_asked]
    else:
        context = []
    for message in context:
        message["trained"] = message["role"] != "assistant"
