"""What the APIs' request bodies share: JSON, validation, text, tools, and the pairing of results with calls."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from ninefold.data.pictures.picture import MAX_PIXELS, Picture, picture_from_base64
from ninefold.data.pictures.text import illustrated, only_text
from ninefold.data.reading.cells import TOO_DEEP, check_json
from ninefold.envs.types import Call
from ninefold.harnesses.chat.native import ToolSpec
from ninefold.harnesses.messages import Message
from ninefold.rl.inference.server.types import RequestError

MAX_MESSAGES = 10_000
MAX_TOOLS = 1_000
MAX_PICTURES = 100
MAX_PIXELS_IN_ALL = 4 * MAX_PIXELS
_PICTURE_TYPES = ("image_url", "input_image", "image")
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def parse_object(text: str | bytes, name: str) -> dict[str, Any]:
    """Parse a JSON object, or raise a RequestError that calls it `name`."""
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
        check_json(value)
    except RecursionError:
        raise RequestError(f"{name}: {TOO_DEEP}") from None
    except ValueError as error:
        raise RequestError(f"{name}: cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{name}: must be a JSON object")
    return value


def parse_arguments(text: str, call_id: str) -> dict[str, Any]:
    """Parse the arguments of an earlier call, which OpenAI's APIs give as a string."""
    return parse_object(text.strip() or "{}", f"the arguments of call {call_id!r}")


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("a number is not finite")
    return number


class Fields(BaseModel):
    """A JSON object in a request. A null counts as absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True)
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that would change the reply and are not honoured, each with the values that ask for nothing."""

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        """Validate a body, or raise a RequestError that names the first bad field."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        path = ".".join(map(str, first["loc"]))
        reason = "must be an object" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
        raise RequestError(f"{path}: {reason}" if path else reason)

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        given = {name: item for name, item in value.items() if item is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                other_than = f" other than {json.dumps(harmless[0])}" if harmless else ""
                raise ValueError(f"this server does not support `{name}`{other_than}")
        return given


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_parts(content: Any) -> Any:
    """Write content that is a string as a list of one part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextPart(Fields):
    """A part of a message's content."""

    type: str
    text: str

    @field_validator("type")
    @classmethod
    def _is_text(cls, kind: str) -> str:
        if kind not in _TEXT_TYPES:
            raise ValueError(f"this server reads only text here, and not {kind!r}")
        return kind


class ContentPart(Fields):
    """A part that may be a picture, as any of the APIs writes one."""

    type: str
    text: str = ""
    image_url: str | dict[str, Any] = ""
    source: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_readable(self) -> Self:
        if self.type not in (*_TEXT_TYPES, *_PICTURE_TYPES):
            raise ValueError(f"this server reads only text and pictures, and not {self.type!r}")
        if self.type in _TEXT_TYPES and "text" not in self.model_fields_set:
            raise ValueError("a text part needs `text`")
        if self.type in _PICTURE_TYPES and self.encoded is None:
            raise ValueError("a picture must be given in base64, since this server fetches no URL and stores no file")
        return self

    @property
    def encoded(self) -> str | None:
        """Its picture, as base64 or a `data:` URL."""
        if self.type not in _PICTURE_TYPES:
            return None
        if self.source.get("type") == "base64":
            return str(self.source.get("data", ""))
        url = str(self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url)
        return url if url.startswith("data:") else None


Text = Annotated[list[TextPart], BeforeValidator(as_parts)]
"""Content that is a string, or a list of parts."""
Content = Annotated[list[ContentPart], BeforeValidator(as_parts)]
"""The same, where pictures are allowed."""
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_as_list), Field(max_length=16)
]
TokenLimit = Annotated[int, Field(ge=1)]


def joined(parts: Iterable[TextPart | ContentPart]) -> str:
    """Join the parts of a message that may have only text, as the chat template does."""
    texts = []
    for part in parts:
        if part.type in _PICTURE_TYPES:
            raise RequestError("only a user's message or a tool's result may have a picture")
        texts.append(only_text(part.text))
    return "\n".join(texts)


class SamplingFields(Fields):
    """The fields that every API takes. Those that an API lacks are named as in vLLM."""

    unsupported: ClassVar = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "ignore_eos": (False,),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "structured_outputs": (),
        "continue_final_message": (False,),
        "add_generation_prompt": (True,),
    }

    model: str = ""
    """Any name is answered, since agents ask for their makers' models by name."""
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def sampling(self) -> dict[str, Any]:
        """Return these fields as keywords of `ServerRequest`."""
        return {
            "stream": self.stream,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "seed": self.seed,
            "template_arguments": self.chat_template_kwargs,
        }


def tool_spec(name: str, description: str, parameters: dict[str, Any] | None) -> ToolSpec:
    """Return a tool with the keys that training declares, in their order."""
    schema = {"type": "object", "properties": {}} if parameters is None else parameters
    properties = schema.get("properties") or {}
    if not isinstance(properties, dict) or not all(isinstance(each, dict | bool) for each in properties.values()):
        raise RequestError(f"tools: the `properties` of {name!r} must be an object of JSON schemas")
    return {"name": name, "description": description, "parameters": schema}


def offered_tools(tools: Sequence[ToolSpec], tool_choice: str) -> tuple[ToolSpec, ...]:
    """Return the tools that the model is shown."""
    if len({tool["name"] for tool in tools}) < len(tools):
        raise RequestError("tools: two have the same name")
    return () if tool_choice == "none" else tuple(tools)


class History:
    """Builds a conversation from an API's messages.

    Chat templates pair results with calls by their order, so each turn's results are put in the order of its calls.
    """

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._call_ids: list[str] = []
        """Those of the last assistant turn."""
        self._results: dict[int, Message] = {}
        """By the position of the call."""
        self._after_results: list[Message] = []
        self._pictures: list[Picture] = []

    def content(self, parts: Iterable[ContentPart]) -> str:
        """Join a message's text and pictures, as the chat template does."""
        return illustrated([self._read_part(part) for part in parts], "\n")

    def add_text(self, role: str, text: str) -> None:
        """Add a system, developer or user message."""
        self._after_results.append(Message("user" if role == "user" else "system", text))

    def add_result(self, call_id: str | None, text: str) -> None:
        """Add a tool's result. With no id, it answers the first call that has none."""
        for position, expected in enumerate(self._call_ids):
            if position not in self._results and call_id in (None, expected):
                self._results[position] = Message("tool", text)
                return
        raise RequestError(f"the tool result for {call_id!r} answers no open call of the assistant turn before it")

    def begin_turn(self) -> None:
        """Begin an assistant turn."""
        self._flush()
        self._messages.append(Message("assistant"))

    def extend_turn(self, text: str = "", thinking: str | None = None) -> None:
        """Add to the assistant turn under way. One is begun if anything else came last."""
        if self._results or self._after_results or not self._messages:
            self.begin_turn()
        turn = self._messages[-1]
        if thinking is not None:
            turn = replace(turn, thinking=(turn.thinking or "") + thinking)
        self._messages[-1] = replace(turn, text="\n".join(filter(None, [turn.text, text])))

    def add_call(self, call_id: str, call: Call) -> None:
        """Add a call to the assistant turn under way."""
        self.extend_turn()
        if len(self._call_ids) >= MAX_TOOLS:
            raise RequestError(f"an assistant turn may have at most {MAX_TOOLS} tool calls")
        turn = self._messages[-1]
        self._messages[-1] = replace(turn, calls=(*turn.calls, call))
        self._call_ids.append(call_id)

    def finish(self) -> tuple[Message, ...]:
        """Return the conversation."""
        self._flush()
        if not self._messages:
            raise RequestError("the conversation is empty")
        return tuple(self._messages)

    def _read_part(self, part: ContentPart) -> str | Picture:
        if part.encoded is None:
            return only_text(part.text)
        pictures = self._pictures
        try:
            pictures.append(picture_from_base64(part.encoded))
        except ValueError as error:
            raise RequestError(f"picture {len(pictures) + 1}: {error}") from None
        if len(pictures) > MAX_PICTURES or sum(each.width * each.height for each in pictures) > MAX_PIXELS_IN_ALL:
            raise RequestError(f"a request may have {MAX_PICTURES} pictures, with {MAX_PIXELS_IN_ALL:,} pixels in all")
        return pictures[-1]

    def _flush(self) -> None:
        for position, call_id in enumerate(self._call_ids):
            if position not in self._results:
                raise RequestError(f"the tool call {call_id!r} has no result")
            self._messages.append(self._results[position])
        self._messages += self._after_results
        self._call_ids = []
        self._results = {}
        self._after_results = []
