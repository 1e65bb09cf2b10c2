"""The chat template that training renders and an export ships: the base model's own, wrapped in `template.jinja`.

The base's template becomes a macro, which writes the opening, each turn and each observation. The wrapper makes the
parts add up, so that thinking is kept across turns. It also adds tools, thinking and efforts where the base has none.
"""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import resources
from typing import Any

import jinja2

from ninefold.core.errors import InputError, first_line
from ninefold.harnesses.chat.layout import Layout

DATE = datetime.datetime(2026, 1, 1)
"""What a template gets for today's date, so that a prompt is the same on a resume and in serving."""
_STANDARD_EFFORTS = ("max", "xhigh", "high", "medium", "low", "minimal", "none")
_GIVEN = ("messages", "tools", "add_generation_prompt")
_WRAPPER = resources.files("ninefold.harnesses.chat").joinpath("template.jinja").read_text()
_BASE_BEGINS = "{%- macro ninefold_base(messages, tools, add_generation_prompt) %}\n"
_BASE_ENDS = "{{ '' }}{%- endmacro %}{#- The base model's template ends here. -#}\n"
_AS_PARTS = """\
{#- A template that takes pictures takes each message's content as parts. -#}
{%- set ninefold_found = namespace(messages=[], parts=[]) %}
{%- for message in messages %}
    {%- set ninefold_found.parts = [] %}
    {%- for text in (message.content or '').split(ninefold_picture) %}
        {%- set image = [] if loop.first else [{'type': 'image'}] %}
        {%- set words = [{'type': 'text', 'text': text}] if text or not message.content else [] %}
        {%- set ninefold_found.parts = ninefold_found.parts + image + words %}
    {%- endfor %}
    {%- set ninefold_found.messages = ninefold_found.messages + [dict(message, content=ninefold_found.parts)] %}
{%- endfor %}
{%- set messages = ninefold_found.messages %}
"""
TEXT_AS_PARTS = """\
{%- set ninefold_text = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set content = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}
    {%- set ninefold_text.messages = ninefold_text.messages + [dict(message, content=content)] %}
{%- endfor %}
{%- set messages = ninefold_text.messages %}
"""
"""Put before a vision-language model's template, this makes it one for the language model alone."""
_HIDE_EFFORT = """\
{#- Training gave the base's template neither the effort nor the `enable_thinking` that vLLM derives from it. -#}
{%- if reasoning_effort and enable_thinking == (reasoning_effort != 'none') %}
    {%- set enable_thinking = ninefold_undefined %}
{%- endif %}
{%- set reasoning_effort = ninefold_undefined %}"""
_WRAPPED = re.compile(
    rf"\{{#- ninefold (?P<settings>[^\n]*) -#\}}\n.*?{re.escape(_BASE_BEGINS)}(?P<base>.*){re.escape(_BASE_ENDS)}",
    re.DOTALL,
)


class TemplateError(InputError):
    """A chat template refuses a conversation, or fails on it."""


@dataclass(frozen=True)
class ChatTemplate:
    """A base model's chat template, with the settings that a run gives it."""

    base: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for the template's own variables, such as `enable_thinking`."""
    efforts: Mapping[str, str] = field(default_factory=dict)
    """Each effort's message, from the highest down. `reasoning_effort` chooses one to end the system prompt."""
    picture: str = ""
    """The placeholder that the base's template writes for a picture. It is empty if the model reads none."""

    def __post_init__(self) -> None:
        for name in self.arguments:
            if name in _GIVEN or name not in self._names:
                raise InputError(f"chat_template_kwargs.{name}: the model's chat template has no such setting")

    @classmethod
    def of(cls, tokenizer: Any) -> "ChatTemplate":
        """Return a tokenizer's template. An export's is unwrapped, so that it is never wrapped twice."""
        try:
            source = tokenizer.get_chat_template()
        except ValueError as error:
            raise InputError(f"model: needs a working chat template: {first_line(error)}") from error
        wrapped = _WRAPPED.match(source)
        if wrapped:
            return cls(wrapped["base"].removeprefix(_AS_PARTS), **json.loads(wrapped["settings"]))
        # Jinja drops one newline at the end of a file.
        return cls(source.removesuffix("\n"))

    def source(self, layout: Layout) -> str:
        """Write the wrapped template."""
        call = f"{{{{- ninefold_chat({asdict(layout)!r}, ninefold_effort) }}}}"
        return self._prelude + _WRAPPER + call

    @property
    def base_source(self) -> str:
        """The base's template alone, with this one's arguments and date."""
        return self._prelude + "{{- ninefold_base(messages, tools, add_generation_prompt) }}"

    @property
    def _names(self) -> set[str]:
        """The names that the base's template uses."""
        # Lexing, unlike parsing, needs none of transformers' extensions.
        tokens = [token for token in jinja2.Environment().lex(self.base) if token[1] != "whitespace"]
        pairs = itertools.pairwise(tokens)
        return {name for (_, _, before), (_, kind, name) in pairs if kind == "name" and before not in (".", "|")}

    @functools.cached_property
    def effort_messages(self) -> dict[str, str]:
        """The message for each value of `reasoning_effort`. A standard value that was not trained takes the nearest."""
        if not any(self.efforts.values()):
            return {}
        trained = list(self.efforts)
        last = len(_STANDARD_EFFORTS) - 1
        if set(trained) <= set(_STANDARD_EFFORTS):
            ranks = [float(_STANDARD_EFFORTS.index(name)) for name in trained]
        else:
            ranks = [index * last / max(len(trained) - 1, 1) for index in range(len(trained))]
        messages = dict(self.efforts)
        for rank, name in enumerate(_STANDARD_EFFORTS):
            distances = [abs(rank - other) for other in ranks]
            nearest = trained[distances.index(min(distances))]
            messages.setdefault(name, self.efforts[nearest])
        return messages

    @functools.cached_property
    def _prelude(self) -> str:
        stored: dict[str, Any] = {"arguments": self.arguments, "efforts": self.efforts}
        lines = self._effort_lines()
        base = self.base
        if self.picture:
            stored["picture"] = self.picture
            lines.append(f"{{%- set ninefold_picture = {self.picture!r} %}}")
            base = _AS_PARTS + base
        # A `#` could end the comment.
        settings = json.dumps(stored).replace("#", r"\u0023")
        lines.insert(0, f"{{#- ninefold {settings} -#}}")
        for name, value in self.arguments.items():
            lines.append(f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}")
        if "strftime_now" in self.base:
            fields = "".join(f" | replace('%{code}', '{DATE.strftime('%' + code)}')" for code in "YymdBbAaHMS")
            fields += f" | replace('%-d', '{DATE.day}')"
            lines.append(f"{{%- macro strftime_now(format) %}}{{{{ format{fields} }}}}{{%- endmacro %}}")
        return "\n".join([*lines, _BASE_BEGINS + base + _BASE_ENDS])

    def _effort_lines(self) -> list[str]:
        """Set `ninefold_effort`. By default it is the highest, unless the system prompt ends in an effort's message."""
        messages = self.effort_messages
        if not messages:
            return ["{%- set ninefold_effort = {'message': '', 'unless_after': ()} %}"]
        message = f"{messages!r}.get(reasoning_effort or {next(iter(messages))!r})"
        unless_after = f"() if reasoning_effort else {tuple(filter(None, self.efforts.values()))!r}"
        refusal = f"reasoning_effort must be one of {', '.join(messages)}"
        return [
            f"{{%- set ninefold_effort = {{'message': {message}, 'unless_after': {unless_after}}} %}}",
            f"{{%- if ninefold_effort.message is none %}}{{{{- raise_exception({refusal!r}) }}}}{{%- endif %}}",
            _HIDE_EFFORT,
        ]


def render(
    tokenizer: Any,
    source: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    prompt: bool = False,
    **variables: Any,
) -> str:
    """Run a template on messages in transformers' form. With `prompt`, the text ends where the model is to reply."""
    try:
        text = tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=source, add_generation_prompt=prompt, tokenize=False, **variables
        )
    except Exception as error:  # A template is a program and may raise anything.
        raise TemplateError(f"model: its chat template fails: {first_line(error)}") from error
    return str(text)
