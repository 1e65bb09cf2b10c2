"""How the agent loop's messages become tokens under a harness: in the model's own format, or in a simulated one."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ninefold.envs.general.grading.extraction import without_thinking
from ninefold.envs.types import Call, Tool
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.formats.values import value_schemas
from ninefold.harnesses.harness import NATIVE
from ninefold.harnesses.messages import THINK, Message, Opening, ToolResult, Turn, with_thinking
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tools.toolbox import Toolbox


class TurnFormat(Protocol):
    """Encodes the parts of an episode, and reads its sampled turns."""

    def opening(self, opening: Opening, toolbox: Toolbox) -> list[int]:
        """Encode everything before the first sampled token."""

    def observation(self, results: Sequence[ToolResult], note: str) -> list[int]:
        """Encode tool results, and then a note from the user, up to the next sampled token."""

    def sft_turn(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """Encode assistant messages as one turn. Return a prefix that is only context, and the tokens to train on."""

    def parse(self, tokens: Sequence[int], tools: Mapping[str, Tool]) -> Turn:
        """Read a sampled turn. A call that cannot be parsed becomes a ToolError."""

    def visible(self, reply: str) -> str:
        """Return a parsed reply as verifiers get it."""


class SimulatedTurns:
    """Calls and results are written inside plain turns, and the system prompt has declared the tools."""

    def __init__(self, format_name: str, renderer: Renderer) -> None:
        self._calls = FORMATS[format_name]
        self._renderer = renderer

    def opening(self, opening: Opening, toolbox: Toolbox) -> list[int]:
        return self._renderer.opening(opening)

    def observation(self, results: Sequence[ToolResult], note: str) -> list[int]:
        return self._renderer.observation((*self._calls.results(results), note))

    def sft_turn(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        reply = [piece for message in messages for piece in with_thinking(message.text, message.thinking)]
        calls = [call for message in messages for call in message.calls]
        return self._renderer.sft_turn((*reply, *self._calls.render(calls)))

    def parse(self, tokens: Sequence[int], tools: Mapping[str, Tool]) -> Turn:
        return self._calls.parse(self._renderer.read_turn(tokens), tools)

    def visible(self, reply: str) -> str:
        return self._renderer.visible(reply)


class NativeTurns:
    """The model's chat template declares the tools, and writes the calls and their results."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._chat = renderer.chat

    def opening(self, opening: Opening, toolbox: Toolbox) -> list[int]:
        return self._chat.prompt([Message("system", opening.system), Message("user", opening.user)], toolbox.specs)

    def observation(self, results: Sequence[ToolResult], note: str) -> list[int]:
        after = Message("assistant", calls=tuple(Call(result.tool or "unknown") for result in results))
        messages = [Message("tool", result.text) for result in results]
        if note:
            messages.append(Message("user", note))
        return self._chat.observation(after, messages)

    def sft_turn(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        thoughts = [message.thinking for message in messages if message.thinking is not None]
        thinking = "\n\n".join(thoughts) if thoughts else None
        text = "".join(message.text for message in messages)
        calls = tuple(call for message in messages for call in message.calls)
        tokens = self._chat.turn(Message("assistant", text, thinking, calls))
        given = 0 if thinking and thinking.strip() else self._chat.empty_thinking_length(tokens)
        return tokens[:given], tokens[given:]

    def parse(self, tokens: Sequence[int], tools: Mapping[str, Tool]) -> Turn:
        body = [token for token in tokens if token not in self._renderer.stop_ids]
        return self._chat.parse(body, {name: value_schemas(tool) for name, tool in tools.items()})

    def visible(self, reply: str) -> str:
        return reply if THINK.text in self._chat.control.ids else without_thinking(reply).strip()


def turn_format(name: str, renderer: Renderer) -> TurnFormat:
    """Return the format that a harness's `format` names."""
    return NativeTurns(renderer) if name == NATIVE else SimulatedTurns(name, renderer)
