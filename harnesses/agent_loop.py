"""A harness at work: it reads each assistant turn, runs the calls, and decides what is read next, and by whom."""

import zlib

from ninefold.core.user_code.calls import retried
from ninefold.envs.custom.methods import run_tool
from ninefold.envs.types import Call, Tool, ToolError
from ninefold.harnesses.contexts import Contexts
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.messages import ToolResult, Turn
from ninefold.harnesses.modules import INSTALLED, module_tools, rewritten
from ninefold.harnesses.prompts import system_prompt
from ninefold.harnesses.state import Agent
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.harnesses.tools.builtin_tools import DELEGATE
from ninefold.harnesses.tools.tool_context import HANDLERS, ToolContext
from ninefold.harnesses.tools.toolbox import Toolbox, toolbox
from ninefold.harnesses.tools.truncation import truncate

_RECENT_CALLS = 32


class AgentLoop:
    """Keeps no state of its own, so one can be made anew over the same state and segments at any token."""

    def __init__(self, tool_context: ToolContext, renderer: Renderer, effort: str, segments: list[Segment]) -> None:
        """`effort` is the message that tells the policy how hard to work."""
        self.tool_context, self.segments, self._renderer, self._effort = tool_context, segments, renderer, effort
        self._agents = tool_context.state.agents
        self._toolboxes: dict[tuple[tuple[Tool, ...], int], Toolbox] = {}

    @property
    def finished(self) -> bool:
        return not self._agents

    @property
    def agent(self) -> Agent:
        return self._agents[-1]

    @property
    def segment(self) -> Segment:
        """Where the next turn is written."""
        return self.segments[self.agent.segment]

    @property
    def toolbox(self) -> Toolbox:
        key = self.tool_context.env.tools, len(self._agents) - 1
        if key not in self._toolboxes:
            self._toolboxes[key] = toolbox(self.tool_context.harness, *key)
        return self._toolboxes[key]

    def begin(self, task: str) -> None:
        self._agents.append(Agent(task))
        self._contexts().begin(self.agent)

    def advance(self) -> list[ToolResult]:
        """Act on the turn that ends `segment`. Returns the results that it brought back, if any."""
        self.tool_context.state.turns += 1
        turn = self.read_turn()
        if self.agent.summarizing and turn.calls:
            self.agent.summarizing = False
            return self._run(Turn("", (ToolError("a summary was asked for, so no call was run"),)))
        if self.agent.summarizing:
            self.tool_context.state.compactions += 1
            self._contexts().compact(self.agent, turn.reply)
            return []
        if turn.calls:
            return self._run(turn)
        self._agents.pop()
        if self.finished:
            self.tool_context.env.submit(self._renderer.visible(turn.reply))
            return []
        self.agent.results.append(
            ToolResult(self.toolbox.spelt[DELEGATE.name], truncate(turn.reply, self.tool_context))
        )
        return self._run(self.read_turn())

    def read_turn(self) -> Turn:
        pieces = self._renderer.read_turn(self.segment.tokens[self.agent.turn_start :])
        return FORMATS[self.tool_context.harness.format].parse(pieces, self.toolbox.shown)

    def system_prompt(self) -> str:
        return system_prompt(self.tool_context, self.toolbox, len(self._agents) - 1, self._effort)

    def _run(self, turn: Turn) -> list[ToolResult]:
        """Run the calls that have no result yet, in order. A sub-agent holds up those after it."""
        results = self.agent.results
        for call in turn.calls[len(results) :]:
            try:
                text = self._call(call, first=not results)
            except ToolError as error:
                text = f"Error: {error}."
            self._count(call, text)
            if text is None:
                return []
            text = rewritten(self.tool_context.harness, self.tool_context.state, "result", text)
            name = call.name if isinstance(call, Call) and call.name in self.toolbox.shown else ""
            results.append(ToolResult(name, truncate(text, self.tool_context)))
        self._contexts().observe(self.agent)
        return results

    def _count(self, call: Call | ToolError, result: str | None) -> None:
        state = self.tool_context.state
        state.calls += 1
        if isinstance(call, Call):
            checksum = zlib.crc32(ascii((call.name, sorted(call.arguments.items()), result)).encode())
            state.repeated_calls += checksum in state.recent_calls
            state.recent_calls = [*state.recent_calls, checksum][-_RECENT_CALLS:]

    def _call(self, call: Call | ToolError, *, first: bool) -> str | None:
        tool_context = self.tool_context
        try:
            if isinstance(call, ToolError):
                raise call
            if not (first or tool_context.harness.tools.parallel):
                raise ToolError("only the first call of a turn is run")
            tool, arguments = self.toolbox.inward(call)
        except ToolError:
            tool_context.state.malformed_calls += 1
            raise
        if tool_context.harness.modules and (name := module_tools(tool_context.harness).get(tool)):
            return run_tool(
                INSTALLED[name].value, tool.name, tool_context.state.modules.setdefault(name, {}), arguments
            )
        if tool in HANDLERS:
            return HANDLERS[tool](tool_context, **arguments)
        if tool is not DELEGATE:
            return retried(f"the tool {tool.name}", lambda: tool_context.env.call(Call(tool.name, arguments)))
        if tool_context.state.subagents >= tool_context.harness.subagents.count:
            raise ToolError("there are no helpers left")
        tool_context.state.subagents += 1
        self.begin(arguments["brief"])
        return None

    def _contexts(self) -> Contexts:
        return Contexts(
            self.tool_context.harness, self._renderer, self.tool_context.window, self.segments, self.system_prompt
        )
