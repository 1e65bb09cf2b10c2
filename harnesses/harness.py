"""A harness: a system prompt, a call format and a dialect, over explicit state."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from ninefold.envs.types import Answer, Call, Environment, Tool, ToolError
from ninefold.harnesses import naming
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.messages import CALL, END_CALL, END_THINK, THINK, Opening, Pieces, parse_turn, results

PROMPTS: dict[str, str] = yaml.safe_load(
    resources.files("ninefold.harnesses").joinpath("data/prompts.yaml").read_text()
)
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


@dataclass(frozen=True)
class HarnessState:
    turns: int = 0
    malformed_calls: int = 0


@dataclass(frozen=True)
class Harness:
    prompt: str
    format: str
    dialect: int = 0

    @property
    def label(self) -> str:
        """Leaves out the dialect, of which there are too many to chart."""
        return f"{self.prompt}-{self.format}"

    def start(self, prompt: str, tools: tuple[Tool, ...], effort: str) -> tuple[HarnessState, Opening]:
        """`effort` is the message that tells the policy how hard to work."""
        parts = [PROMPTS[self.prompt]]
        if tools:
            declarations = "\n".join(map(_declare, naming.rename(self.dialect, tools).values()))
            parts += [f"Tools:\n{declarations}", FORMATS[self.format].instruction]
        return HarnessState(), Opening("\n\n".join([*parts, effort]), prompt)

    def advance(self, state: HarnessState, pieces: Pieces, env: Environment) -> tuple[HarnessState, Pieces | None]:
        """Act on one assistant turn. A turn without a call ends the episode, and there is no observation."""
        turn, malformed = parse_turn(pieces), state.malformed_calls
        if not turn.calls:
            env.submit(turn.reply)
            return HarnessState(state.turns + 1, malformed), None
        observations = []
        for text in turn.calls:
            call = None
            try:
                call = self._understand(text, env.tools)
                observations.append(env.call(call))
            except ToolError as error:
                malformed += call is None
                observations.append(f"Error: {error}.")
        return HarnessState(state.turns + 1, malformed), results(observations)

    def render(self, action: Call | Answer, tools: tuple[Tool, ...]) -> Pieces:
        """What a policy would write, under this harness, to take the action."""
        if isinstance(action, Answer):
            return (action.text,) if action.thinking is None else (THINK, action.thinking, END_THINK, action.text)
        new = naming.spell(self.dialect, tools)
        arguments = {new.get(name, name): value for name, value in action.arguments.items()}
        return CALL, FORMATS[self.format].render(Call(new.get(action.name, action.name), arguments)), END_CALL

    def _understand(self, text: str | None, tools: tuple[Tool, ...]) -> Call:
        if text is None:
            raise ToolError("the call was not closed")
        shown = naming.rename(self.dialect, tools)
        call = FORMATS[self.format].parse(text, shown)
        if call.name not in shown:
            raise ToolError("no such tool")
        _check_arguments(call.arguments, shown[call.name])
        own = {new: name for name, new in naming.spell(self.dialect, tools).items()}
        return Call(own[call.name], {own[name]: value for name, value in call.arguments.items()})


@functools.lru_cache(maxsize=8192)
def _declare(tool: Tool) -> str:
    arguments = ", ".join(
        f"{name}{'?' * (name in tool.optional)}: {schema['type'] if list(schema) == ['type'] else json.dumps(schema)}"
        for name, schema in tool.parameters.items()
    )
    return f"{tool.name}({arguments}) - {tool.description}"


def _check_arguments(arguments: Mapping[str, Any], tool: Tool) -> None:
    if arguments.keys() - tool.parameters.keys():
        raise ToolError(f"{tool.name} takes {', '.join(tool.parameters) or 'no arguments'}")
    for name, schema in tool.parameters.items():
        if name not in arguments:
            if name not in tool.optional:
                raise ToolError(f"{name} is missing")
        elif (types := _TYPES.get(str(schema.get("type")))) and type(arguments[name]) not in types:
            raise ToolError(f"{name} must be of type {schema['type']}")
