"""Converting a conversation's row, in any of the usual layouts, to OpenAI-style messages and their tools."""

import itertools
from typing import Any, NamedTuple

from ninefold.data.conversations.hermes_tags import parse_hermes_tags
from ninefold.data.conversations.loss_flags import is_trained
from ninefold.data.messages import as_list, as_message_list, is_empty, refuse_media, to_openai_message
from ninefold.data.program_tests import has_tests
from ninefold.data.questions.prompts import answer_of, question_of, with_ground_truth
from ninefold.data.reading.cells import Row, first_key, parse_nested, text_field, yes_or_no
from ninefold.data.reading.columns import ANSWER, MESSAGES, QUESTION, SYSTEM

_ROLES = ("system", "user", "assistant", "tool")
_REPLY_COLUMNS = ("completion", "solution", "response", "output")
_CHOSEN_COLUMNS = ("chosen", "chosen_response", "response_chosen")
_REASONING_COLUMNS = (
    *("reasoning", "reasoning_content", "reasoning_trace", "thinking", "thought", "thoughts"),
    *("chain_of_thought", "cot", "complex_cot"),
)
_EXPLANATION_COLUMNS = ("rationale", "explanation")
"""These are reasoning where they stand beside a question and its answer. Beside messages they may be a rater's."""


class ChatRow(NamedTuple):
    """A row's messages and tools.

    Each message has a `role`, text in `content`, `reasoning_content`, `tool_calls`, and whether it is `trained`.
    """

    messages: list[Row]
    tools: list[Any]


def is_conversation(row: Row) -> bool:
    """Whether a row is meant as SFT data, rather than as a task."""
    if _chosen_key(row) or not is_empty(row.get("history")):
        return True
    if first_key(row, *MESSAGES):
        return not first_key(row, *ANSWER, "reward_model")
    return first_key(row, *ANSWER) == "completion"


def parse_chat_row(row: Row) -> ChatRow:
    """Return a row's messages and tools.

    It may be in OpenAI's layout, Anthropic's or ShareGPT's, or be a prompt and completion, a preference pair, or a
    question and its answer.
    """
    refuse_media(row)
    tools = parse_nested(row.get("tools") or row.get("functions")) or []
    if tools == "null":
        tools = []
    if not isinstance(tools, list):
        raise ValueError("`tools` must be a list")

    raw_messages = _raw_messages(row)
    systems = [{"role": "system", "content": row[key]} for key in SYSTEM if row.get(key)]
    # An error numbers the row's own messages from 0.
    messages = _parse_messages([*systems, *raw_messages], first_index=-len(systems))
    history = _parse_messages(_history_messages(row))
    leading_systems = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    messages = [*leading_systems, *history, *messages[len(leading_systems) :]]
    _refuse_unused_context(row, messages)
    _add_reasoning(row, messages)
    _apply_row_flags(row, messages)
    messages, declared = parse_hermes_tags(messages, has_tools=bool(tools))
    return ChatRow(messages, [*tools, *declared])


def _raw_messages(row: Row) -> list[Any]:
    """Return the row's own messages, as it has them, with any reply that is in a column of its own."""
    key = first_key(row, *MESSAGES)
    if key and row[key] is None and first_key(row, *QUESTION):
        key = None
    if key and not isinstance(parse_nested(row[key]), list):
        raise ValueError(f"`{key}` must be a list of messages")
    chosen = _chosen_key(row)
    reply = _reply_messages(row, chosen) if chosen else []
    is_whole_conversation = len(reply) > 1 and any(to_openai_message(raw)["role"] == "user" for raw in reply[:2])
    if is_whole_conversation:
        return reply
    if key:
        messages = list(parse_nested(row[key]))
        last_role = to_openai_message(messages[-1])["role"] if as_message_list(messages[-1:]) else None
        if reply and last_role == "assistant":
            messages.pop()
        if not reply and last_role == "user" and any(row.get(name) for name in (*_REPLY_COLUMNS, "answer")):
            reply = _answer_messages(row)
        return messages + reply
    if not first_key(row, *QUESTION):
        text_field(row, "messages")  # This raises the error for a missing column.
    prompt = as_message_list(row.get("prompt")) or [{"role": "user", "content": question_of(row)}]
    return prompt + (reply or _answer_messages(row))


def _chosen_key(row: Row) -> str | None:
    """Return the column with the better reply of a preference pair. The rejected one is never read."""
    for key in _CHOSEN_COLUMNS:
        if isinstance(row.get(key), str | list | dict) and row[key]:
            # With no rejected reply beside it, one word is a flag or names another column, as `A` does.
            is_word = isinstance(row[key], str) and len(row[key].split()) == 1
            return None if is_word and not any("rejected" in name for name in row) else key
    return None


def _reply_messages(row: Row, key: str) -> list[Any]:
    return as_message_list(as_list(row[key])) or [{"role": "assistant", "content": text_field(row, key).strip()}]


def _answer_messages(row: Row) -> list[Any]:
    """Return the reply of a row that has a question: the worked one if there is one, or else the bare answer."""
    reply_key = next((key for key in _REPLY_COLUMNS if row.get(key)), None)
    if reply_key and not _only_names_a_choice(row, reply_key):
        return _reply_messages(row, reply_key)
    if has_tests(row) and not row.get("answer"):
        raise ValueError("it has a program's tests and no reply; such rows are for data.coding")
    return [{"role": "assistant", "content": answer_of(with_ground_truth(row))}]


def _only_names_a_choice(row: Row, key: str) -> bool:
    has_choices = first_key(row, "choices", "options") is not None
    return has_choices and first_key(row, *ANSWER) == key and len(str(row[key]).split()) == 1


def _history_messages(row: Row) -> list[Any]:
    """Return the earlier turns in `history`, which holds messages, or pairs of a user's text and the reply."""
    if is_empty(row.get("history")):
        return []
    turns = as_list(row["history"])
    if as_message_list(turns):
        return turns
    messages: list[Row] = []
    for turn in turns:
        match turn:
            case (
                [str(user_text), str(reply)]
                | {"user": str(user_text), "assistant": str(reply)}
                | {"human": str(user_text), "assistant": str(reply)}
                | {"query": str(user_text), "response": str(reply)}
            ):
                trained = not isinstance(turn, dict) or is_trained(turn)
                messages.append({"role": "user", "content": user_text})
                messages.append({"role": "assistant", "content": reply, "weight": trained})
            case _:
                raise ValueError("`history` must be a list of messages, or of pairs of a user's text and the reply")
    return messages


def _parse_messages(raw_messages: list[Any], first_index: int = 0) -> list[Row]:
    messages = []
    for index, raw in enumerate(raw_messages, first_index):
        messages += _parse_message(index, raw)
    return messages


def _parse_message(index: int, raw: Any) -> list[Row]:
    """Check a message and return it in OpenAI's layout, after a message for each tool result that it carries."""
    message = to_openai_message(raw) if isinstance(raw, dict) else {}
    if message.get("role") not in _ROLES:
        raise ValueError(f"message {index} needs a `role` among {', '.join(_ROLES)}")
    text = message["content"]
    if not isinstance(text, str | None) or not isinstance(message["reasoning_content"], str | None):
        raise ValueError(f"message {index}: `content` and `reasoning_content` must be text")
    if text is None and not (message["tool_calls"] or message["reasoning_content"]):
        raise ValueError(f"message {index} has no `content`")
    if message["tool_calls"] and message["role"] != "assistant":
        raise ValueError(f"message {index}: only an assistant's can have `tool_calls`")
    for key, default in (("channel", "final"), ("recipient", "all"), ("tools", None), ("functions", None)):
        if not is_empty(raw.get(key)) and raw[key] != default:
            raise ValueError(f"message {index}: `{key}` changes what a message means, and is not understood")

    message["content"] = text or ""
    message["trained"] = message["role"] != "assistant" or _is_reply_trained(index, raw)
    results = []
    for result in message.pop("tool_results", []):
        results += _parse_message(index, result)
    return [*results, message] if text or not results else results


def _is_reply_trained(index: int, raw: Row) -> bool:
    """Whether an assistant's message is trained on. A flag on one of its parts or calls decides for all of it."""
    parts = raw["content"] if isinstance(raw.get("content"), list) else []
    records = [raw, *parts, *as_list(raw.get("tool_calls"))]
    try:
        allowed = [is_trained(record) for record in records if isinstance(record, dict)]
    except ValueError as error:
        raise ValueError(f"message {index}: {error}") from None
    return all(allowed)


def _refuse_unused_context(row: Row, messages: list[Row]) -> None:
    """Refuse a row with columns that belong in the prompt, if its messages do not hold them."""
    settings = parse_nested(row.get("chat_template_kwargs"))
    if isinstance(settings, dict) and not is_empty(settings | {"enable_thinking": None}):
        raise ValueError("`chat_template_kwargs` would change the prompt; move what it holds to `system` or `tools`")
    for key in ("context", "documents"):
        if is_empty(row.get(key)):
            continue
        texts = [row[key]] if isinstance(row[key], str) else as_list(row[key])
        for text in texts:
            if not any(str(text).strip() in message["content"] for message in messages):
                raise ValueError(f"`{key}` is in none of the messages; put it in one, or remove the column")


def _add_reasoning(row: Row, messages: list[Row]) -> None:
    """Make a column of reasoning the last reply's thinking, unless that reply has it already."""
    keys = _REASONING_COLUMNS if first_key(row, *MESSAGES) else (*_REASONING_COLUMNS, *_EXPLANATION_COLUMNS)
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
    """Mark the replies that the row's own flags keep from being trained on.

    A rejected row trains nothing. A preference or a label is about the last reply, so earlier ones are only context.
    """
    chosen_key = _chosen_key(row)
    # A column that holds a reply is no flag, whatever its name and value.
    reply_keys: list[str | None] = [*_CHOSEN_COLUMNS, "rejected"] if chosen_key else []
    if first_key(row, *MESSAGES, *_CHOSEN_COLUMNS, *_REPLY_COLUMNS, "answer") is None:
        reply_keys.append(first_key(row, *ANSWER))
    flags = {key: value for key, value in row.items() if key not in reply_keys}

    if not is_trained(flags):
        context = messages
    elif chosen_key or any(yes_or_no(flags.get(key)) for key in ("label", "kto_tag")):
        user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
        context = messages[: max(user_indices, default=0)]
    else:
        context = []
    for message in context:
        message["trained"] = message["role"] != "assistant"
